"""The wrappers and their executor. Start at `runner.py`, which compiles and runs."""

from . import replica_groups

replica_groups.install()
