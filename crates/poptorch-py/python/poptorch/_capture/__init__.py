"""Records what a function does to its tensors, as a graph. Start at `tracer.Tracer`."""
