"""What the rules for arithmetic, reductions and special functions have in common."""

import math
from collections.abc import Callable, Sequence

import torch

from .table import expected
from .value import Operand, Value, op, scalar, where

INTEGERS_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def working_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which results of `dtype` are computed."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def typed(x: Operand, dtype: torch.dtype) -> Value:
    return x.to(dtype) if isinstance(x, Value) else scalar(x, dtype)


def promoted(x: Operand) -> Value:
    """`x` in the type in which the running rule's first result is computed."""
    return typed(x, working_type(expected()[0]))


def require_float(x: Value, operator: str) -> None:
    """For operators whose meta kernels let integers through, which their arithmetic would round to nonsense."""
    if not x.dtype.is_floating_point:
        raise RuntimeError(f"{operator} supports only floating point types, but got {x.dtype}")


def is_nan(x: Value) -> Value:
    return x.ne(x)


def is_infinite(x: Value) -> Value:
    return abs(x).eq(math.inf)


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def bits_of(x: Value) -> Value:
    return op("bit_cast", x.detach(), dtype=INTEGERS_BY_SIZE[x.dtype.itemsize])


def has_sign_bit(x: Value) -> Value:
    return bits_of(x) < 0 if x.dtype.is_floating_point else x.to(torch.int64) < 0


def with_sign_of(size: Value, signed: Value) -> Value:
    return where(has_sign_bit(signed), -size, size)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def flat_at_zero(function: Callable[[Value], Value], x: Value) -> Value:
    """`function(x)`, with a gradient of zero where `x` is zero, however steep it is there."""
    if not x.varies:
        return function(x)
    is_zero = x.eq(0)
    return where(is_zero, function(x.like(0)), function(where(is_zero, 1, x)))


def with_slope(y: Value, x: Value, slope: Callable[[], Value]) -> Value:
    """`y`, whose derivative by `x` gains `slope()`. It is for a `y` that was computed from `x.detach()`."""
    if not x.varies:
        return y
    steepness, greatest = slope().detach(), torch.finfo(x.dtype).max
    zero = where(is_finite(x), x.detach() - x, 0)
    # Zero times infinity is NaN, so an infinite slope is two finite factors whose product overflows.
    term = zero * steepness.minimum(greatest).maximum(-greatest) * where(is_infinite(steepness), greatest, x.like(1))
    return y - where(is_nan(steepness), 0, term)
