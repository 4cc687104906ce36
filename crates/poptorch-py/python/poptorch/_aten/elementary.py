"""Roots, exponentials, logarithms, and circular and hyperbolic functions."""

import math
from collections.abc import Callable

import torch

from .numerics import has_sign_bit, is_infinite, is_nan, with_sign_of, with_slope
from .table import rule
from .value import Value, op, where, with_gradient_of

_IN_THE_BUILDER = "acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log1p reciprocal sin sinh sqrt tan tanh"


def _unary(name: str) -> Callable[[Value], Value]:
    return lambda x: op(name, x)


for _name in _IN_THE_BUILDER.split():
    rule(_name, f"prims::{_name}", promote=1)(_unary(_name))


@rule("rsqrt", "prims::rsqrt", promote=1)
def rsqrt(x: Value) -> Value:
    return op("reciprocal", op("sqrt", x))


@rule("exp2", "prims::exp2", promote=1)
def exp2(x: Value) -> Value:
    return op("pow", x.like(2), x)


def _logarithm(x: Value, base: float) -> Value:
    """It is exact at the powers of `base`, as models round it to whole numbers."""
    y = op("log", x.to(torch.float64)) / math.log(base)
    if x.dtype != torch.float64:
        return y
    whole = op("round", y)
    return with_gradient_of(where(op("pow", x.like(base), whole).eq(x), whole, y), y)


@rule("log2", "prims::log2", promote=1)
def log2(x: Value) -> Value:
    return _logarithm(x, 2)


@rule("log10", "prims::log10", promote=1)
def log10(x: Value) -> Value:
    return _logarithm(x, 10)


def _log_of_sum(x: Value, y: Value, log_base: float) -> Value:
    # The difference of equal infinities would be NaN.
    gap = where(x.eq(y), 0, abs(x - y))
    return x.maximum(y) + op("log1p", op("exp", gap * -log_base)) * (1 / log_base)


@rule("logaddexp", promote=2)
def logaddexp(x: Value, y: Value) -> Value:
    return _log_of_sum(x, y, 1)


@rule("logaddexp2", promote=2)
def logaddexp2(x: Value, y: Value) -> Value:
    return _log_of_sum(x, y, math.log(2))


@rule("xlogy", promote=2)
def xlogy(x: Value, y: Value) -> Value:
    return x * op("log", where(x.eq(0) & ((y <= 0) | y.eq(math.inf)), 1, y))


@rule("special_xlog1py", promote=2)
def xlog1py(x: Value, y: Value) -> Value:
    return x * op("log1p", where(x.eq(0) & ((y <= -1) | y.eq(math.inf)), 0, y))


@rule("special_entr", promote=1)
def entr(x: Value) -> Value:
    fixed = x.detach()
    return with_slope(where(x < 0, -math.inf, -xlogy(fixed, fixed)), x, lambda: -1 - op("log", x))


@rule("logit", promote=1)
def logit(x: Value, eps: float | None) -> Value:
    if eps is not None and eps >= 0:
        x = where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    return op("log", x / (1 - x))


@rule("logit_backward", promote=2)
def logit_backward(dy: Value, x: Value, eps: float | None) -> Value:
    margin, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return where((x < margin) | (x > 1 - margin), outside, dy / (x * (1 - x)))


@rule("atan2", "prims::atan2", promote=2)
def atan2(y: Value, x: Value) -> Value:
    height, width = abs(y.detach()), abs(x.detach())
    acute = op("atan", where(height.eq(width), height.ne(0).to(x.dtype), height / width))
    angle = with_sign_of(where(has_sign_bit(x), math.pi - acute, acute), y)

    def over_square(side: Value) -> Value:
        square = x * x + y * y
        return where(square.eq(0), 0, side / square)

    return with_slope(with_slope(angle, y, lambda: over_square(x)), x, lambda: over_square(-y))


@rule("angle", promote=1)
def angle(x: Value) -> Value:
    return where(is_nan(x), math.nan, has_sign_bit(x).to(x.dtype) * math.pi)


@rule("hypot", "prims::hypot", promote=2)
def hypot(x: Value, y: Value) -> Value:
    # The squares themselves could overflow.
    first, second = abs(x.detach()), abs(y.detach())
    longer = first.maximum(second)
    ratio = where(longer.eq(0), 0, first.minimum(second) / longer)
    length = where(is_infinite(x) | is_infinite(y), math.inf, longer * op("sqrt", ratio * ratio + 1))
    return with_slope(with_slope(length, x, lambda: x / length), y, lambda: y / length)


@rule("sinc", promote=1)
def sinc(x: Value) -> Value:
    turned = where(x.eq(0), 1, x) * math.pi
    return where(x.eq(0), 1, op("sin", turned) / turned)
