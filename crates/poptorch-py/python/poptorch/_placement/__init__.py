"""Blocks, stages and strategies. They are recorded in the graph and checked, and change no result."""

from .blocks import describe as describe
from .recorder import capturing as capturing
from .strategies import ExecutionStrategy as ExecutionStrategy
from .strategies import PipelinedExecution as PipelinedExecution
