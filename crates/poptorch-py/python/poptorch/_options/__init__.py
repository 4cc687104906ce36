"""The parts of `poptorch.Options`: its state, its groups of setters, and the way from there to the compiler."""
