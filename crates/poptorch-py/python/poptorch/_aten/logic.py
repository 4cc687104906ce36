"""Comparisons, logic, bits, and choices between elements."""

import math
from collections.abc import Callable

import torch

from .numerics import has_sign_bit, is_finite, is_infinite, is_nan, typed
from .table import decomposition, expected, rule
from .value import Operand, Value, full, op, where

_COMPARISONS = {
    "eq": Value.eq,
    "ne": Value.ne,
    "lt": Value.__lt__,
    "le": Value.__le__,
    "gt": Value.__gt__,
    "ge": Value.__ge__,
}
for _name, _comparison in _COMPARISONS.items():
    rule(_name, f"prims::{_name}", promote=2)(_comparison)


def _test_of_floats(test: Callable[[Value], Value], *, otherwise: bool) -> Callable[[Value], Value]:
    return lambda x: test(x) if x.dtype.is_floating_point else full(x.shape, otherwise, torch.bool)


rule("isnan")(_test_of_floats(is_nan, otherwise=False))
rule("isinf")(_test_of_floats(is_infinite, otherwise=False))
rule("isposinf")(_test_of_floats(lambda x: x.eq(math.inf), otherwise=False))
rule("isneginf")(_test_of_floats(lambda x: x.eq(-math.inf), otherwise=False))
rule("isfinite", "prims::isfinite")(_test_of_floats(is_finite, otherwise=True))
rule("signbit", "prims::signbit")(has_sign_bit)


@rule("logical_and")
def logical_and(x: Value, y: Value) -> Value:
    return x.to(torch.bool) & y.to(torch.bool)


@rule("logical_or")
def logical_or(x: Value, y: Value) -> Value:
    return x.to(torch.bool) | y.to(torch.bool)


@rule("logical_xor")
def logical_xor(x: Value, y: Value) -> Value:
    return x.to(torch.bool).ne(y.to(torch.bool))


@rule("logical_not")
def logical_not(x: Value) -> Value:
    return ~x.to(torch.bool)


@rule("bitwise_and", "prims::bitwise_and", promote=2)
def bitwise_and(x: Value, y: Value) -> Value:
    return x & y if x.dtype == torch.bool else op("bitwise_and", x, y)


@rule("bitwise_or", "prims::bitwise_or", promote=2)
def bitwise_or(x: Value, y: Value) -> Value:
    return x | y if x.dtype == torch.bool else op("bitwise_or", x, y)


@rule("bitwise_xor", "prims::bitwise_xor", promote=2)
def bitwise_xor(x: Value, y: Value) -> Value:
    return x.ne(y) if x.dtype == torch.bool else op("bitwise_xor", x, y)


@rule("bitwise_not", "prims::bitwise_not")
def bitwise_not(x: Value) -> Value:
    return ~x if x.dtype == torch.bool else op("bitwise_not", x)


@rule("bitwise_left_shift", "__lshift__", "prims::shift_left", promote=2)
def shift_left(x: Value, bits: Value) -> Value:
    return op("shift_left", x, bits)


@rule("bitwise_right_shift", "__rshift__", "prims::shift_right_arithmetic", promote=2)
def shift_right(x: Value, bits: Value) -> Value:
    return op("shift_right", x, bits)


@decomposition("__ilshift__", is_checked=False)
def shift_left_in_place(x: torch.Tensor, bits: torch.Tensor) -> torch.Tensor:
    return x.bitwise_left_shift_(bits)


@decomposition("__irshift__", is_checked=False)
def shift_right_in_place(x: torch.Tensor, bits: torch.Tensor) -> torch.Tensor:
    return x.bitwise_right_shift_(bits)


@rule("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar", "prims::where")
def choose(condition: Value, then: Operand, otherwise: Operand) -> Value:
    dtype = expected()[0]
    return where(condition.to(torch.bool), typed(then, dtype), typed(otherwise, dtype))


@rule("masked_fill")
def masked_fill(x: Value, mask: Value, filling: Operand) -> Value:
    return choose(mask, filling, x)


@rule("maximum", "prims::maximum", promote=2)
def maximum(x: Value, y: Value) -> Value:
    return x.maximum(y)


@rule("minimum", "prims::minimum", promote=2)
def minimum(x: Value, y: Value) -> Value:
    return x.minimum(y)


@rule("fmax", "prims::fmax", promote=2)
def fmax(x: Value, y: Value) -> Value:
    return where(is_nan(y), x, where(is_nan(x), y, x.maximum(y)))


@rule("fmin", "prims::fmin", promote=2)
def fmin(x: Value, y: Value) -> Value:
    return where(is_nan(y), x, where(is_nan(x), y, x.minimum(y)))


@rule("clamp.default", "hardtanh", promote=3)
def clamp(x: Value, low: Value | None, high: Value | None) -> Value:
    """At a bound that is a number there is no gradient."""
    if low is not None and high is not None:
        return op("clip", x, low, high)
    if low is not None:
        return where(x > low, x, x.detach().maximum(low)) if x.varies else x.maximum(low)
    assert high is not None
    return where(x < high, x, x.detach().minimum(high)) if x.varies else x.minimum(high)


@rule("clamp_min.default", promote=2)
def clamp_min(x: Value, low: Value) -> Value:
    return clamp(x, low, None)


@rule("clamp_max.default", promote=2)
def clamp_max(x: Value, high: Value) -> Value:
    return clamp(x, None, high)


@rule("clamp.Tensor", promote=3)
def clamp_by_tensors(x: Value, low: Value | None, high: Value | None) -> Value:
    """A bound that is a tensor shares the gradient on a tie."""
    y = x if low is None else x.maximum(low)
    y = y if high is None else y.minimum(high)
    if low is None or high is None or not y.varies:
        return y
    # Equal bounds do not share it.
    return where(low.eq(high) & (x <= low), where(x < low, low, x), y)


rule("clamp_min.Tensor", promote=2)(maximum)
rule("clamp_max.Tensor", promote=2)(minimum)


@rule("nan_to_num")
def nan_to_num(x: Value, nan: float | None, posinf: float | None, neginf: float | None) -> Value:
    if not x.dtype.is_floating_point:
        return x
    limits = torch.finfo(x.dtype)
    high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    return where(is_finite(x), x, where(is_nan(x), 0 if nan is None else nan, where(x > 0, high, x.like(low))))


@rule("heaviside")
def heaviside(x: Value, at_zero: Value) -> Value:
    return where(x.eq(0), at_zero.detach(), (x > 0).to(x.dtype))
