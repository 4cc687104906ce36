"""Operators by which PyTorch validates elements. Constants are checked; what is known only in a run is trusted."""

import torch

from .._active import tracer
from .table import rule
from .value import Value, scalar


def _may_hold(condition: Value) -> bool:
    elements = condition.known()
    with tracer().paused():
        return elements is None or bool(elements.all())


@rule("_is_all_true", is_checked=False)
def is_all_true(condition: Value) -> Value:
    """`torch.distributions` reads it in Python, to validate arguments."""
    return scalar(_may_hold(condition), torch.bool)


@rule("_assert_async", is_checked=False)
def assert_async(condition: Value, message: str = "Expected Tensor with single nonzero value, but got zero") -> None:
    if not _may_hold(condition):
        raise RuntimeError(message)
