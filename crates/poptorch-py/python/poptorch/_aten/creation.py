"""Operators that make a tensor from numbers."""

import torch

from .table import expected, rule
from .value import Value, full, iota


def filled(number: float) -> Value:
    dtype, shape = expected()
    return full(shape, number, dtype)


@rule("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")
@rule("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
def zeros(*_: object) -> Value:
    return filled(0)


@rule("ones", "ones_like", "new_ones")
def ones(*_: object) -> Value:
    return filled(1)


@rule("full", "full_like", "new_full", "scalar_tensor", "fill")
def fill(*arguments: Value | float) -> Value:
    number = arguments[-1]
    return number.expand(expected()[1]) if isinstance(number, Value) else filled(number)


@rule("arange")
def arange(*bounds: float) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    dtype, (count,) = expected()
    return iota(count, torch.float64 if dtype.is_floating_point else torch.int64) * step + start
