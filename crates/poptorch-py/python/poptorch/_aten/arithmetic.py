"""Arithmetic on each element."""

import math

import torch

from .numerics import bits_of, is_nan, promoted, require_float, with_sign_of, with_slope
from .table import expected, rule
from .value import Operand, Value, full, op, scalar, where


@rule("add", "prims::add", promote=2)
def add(x: Value, y: Value, alpha: float = 1) -> Value:
    if x.dtype == torch.bool:
        return x | (y & y.like(alpha))
    return x + y * alpha


@rule("sub", "prims::sub", promote=2)
def sub(x: Value, y: Value, alpha: float = 1) -> Value:
    return x - y * alpha


@rule("rsub", promote=2)
def rsub(x: Value, y: Value, alpha: float = 1) -> Value:
    return y - x * alpha


@rule("mul", "prims::mul", promote=2)
def mul(x: Value, y: Value) -> Value:
    return x & y if x.dtype == torch.bool else x * y


@rule("div", "prims::div", promote=2)
def div(x: Value, y: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(x, y)
    if rounding_mode is None:
        return x / y
    # PyTorch rounds a quotient of 16-bit tensors before it truncates it, unless the divisor is a single number.
    return trunc(x / y if y.numel == 1 else (x / y).to(expected()[0]))


@rule("floor_divide", promote=2)
def floor_divide(x: Value, y: Value) -> Value:
    x, y = x.detach(), y.detach()
    rest = fmod(x, y)
    excess = (rest.ne(0) & (rest < 0).ne(y < 0)).to(x.dtype)
    if not x.dtype.is_floating_point:
        return x / y - excess
    # Rounding can carry `x / y` up to a whole number that the true quotient is below.
    whole = op("round", (x - rest) / y - excess)
    return where(y.eq(0), x / y, with_sign_of(abs(whole), x / y))


@rule("fmod", "prims::fmod", promote=2)
def fmod(x: Value, y: Value) -> Value:
    return op("remainder", x, y)


@rule("remainder", "prims::remainder", promote=2)
def remainder(x: Value, y: Value) -> Value:
    return op("modulo", x, y)


@rule("pow", "prims::pow")
def power(base: Operand, exponent: Operand) -> Value:
    x = promoted(base)
    if x.dtype == torch.bool:
        return x | ~promoted(exponent)
    if isinstance(exponent, Value):
        return op("pow", x, promoted(exponent))
    if exponent < 0 and not x.dtype.is_floating_point:
        raise RuntimeError("Integers to negative integer powers are not allowed.")
    return raised(x, exponent)


def raised(x: Value, exponent: float) -> Value:
    """The general function is slow, so the common exponents do without it, as the builder's 2 and 3 do."""
    if exponent == 0:
        return full(x.shape, 1, x.dtype)
    if exponent == 1:
        return x
    if exponent == 0.5:
        return op("sqrt", x)
    if exponent == -0.5:
        return op("reciprocal", op("sqrt", x))
    if exponent in (-1, -2):
        return raised(op("reciprocal", x), -exponent)
    return op("pow", x, x.like(exponent))


@rule("addcmul", promote=3)
def addcmul(x: Value, first: Value, second: Value, *, value: float) -> Value:
    return x + first * value * second


@rule("addcdiv", promote=3)
def addcdiv(x: Value, first: Value, second: Value, *, value: float) -> Value:
    return x + first * value / second


@rule("lerp", promote=3)
def lerp(start: Value, end: Value, weight: Value) -> Value:
    require_float(start, "lerp")
    # Going from the nearer end gives both ends exactly.
    is_near_start = abs(weight) < 0.5
    return where(is_near_start, start, end) + where(is_near_start, weight, weight - 1) * (end - start)


@rule("neg", "prims::neg")
def neg(x: Value) -> Value:
    return -x


@rule("abs", "prims::abs")
def absolute(x: Value) -> Value:
    return abs(x) if x.dtype.is_signed else x


@rule("sign", "sgn", "prims::sign")
def sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.dtype.is_signed else x.ne(0)


@rule("copysign", promote=2)
def copysign(x: Value, y: Value) -> Value:
    return with_sign_of(abs(x), y)


def _rounded(name: str, x: Value) -> Value:
    return op(name, x.detach()) if x.dtype.is_floating_point else x


@rule("floor", "prims::floor")
def floor(x: Value) -> Value:
    return _rounded("floor", x)


@rule("ceil", "prims::ceil")
def ceil(x: Value) -> Value:
    return _rounded("ceil", x)


@rule("trunc", "prims::trunc")
def trunc(x: Value) -> Value:
    return where(x < 0, ceil(x), floor(x)) if x.dtype.is_floating_point else x


@rule("round", "prims::round", promote=1)
def round_(x: Value, decimals: int = 0) -> Value:
    if decimals == 0:
        return _rounded("round", x)
    require_float(x, "rounding to decimals")
    scale = 10.0 ** abs(decimals)
    return _rounded("round", x * scale) / scale if decimals > 0 else _rounded("round", x / scale) * scale


@rule("frac")
def frac(x: Value) -> Value:
    return x - trunc(x)


@rule("deg2rad", promote=1)
def deg2rad(x: Value) -> Value:
    return x * (math.pi / 180)


@rule("rad2deg", promote=1)
def rad2deg(x: Value) -> Value:
    return x * (180 / math.pi)


@rule("ldexp")
def ldexp(x: Value, exponent: Value) -> Value:
    # The power alone may be out of range where the product is not.
    wide, steps = x.to(torch.float64), exponent.to(torch.float64)
    return wide * op("pow", wide.like(2), steps)


@rule("frexp", "prims::frexp")
def frexp(x: Value) -> tuple[Value, Value]:
    limits, wide = torch.finfo(x.dtype), x.detach().to(torch.float64)
    # Arithmetic may take a subnormal number for zero, so it is read as a count of the least number.
    count = op("bitwise_and", bits_of(x).to(torch.int64), scalar(2 ** (limits.bits - 1) - 1, torch.int64))
    is_subnormal = count < round(1 / limits.eps)
    size = where(is_subnormal, count.to(torch.float64), abs(wide))
    field = bits_of(size) / 2**52
    is_plain = (field > 0) & (field < 2047)
    least = round(math.log2(limits.tiny) + math.log2(limits.eps))
    exponent = where(is_plain, field - 1022 + is_subnormal.to(torch.int64) * least, 0)
    mantissa = op("bit_cast", bits_of(size) - (field - 1022) * 2**52, dtype=torch.float64)
    mantissa = with_slope(with_sign_of(mantissa, x).to(x.dtype), x, lambda: op("pow", x.like(2), -exponent.to(x.dtype)))
    return where(is_plain, mantissa, x), exponent


@rule("nextafter", "prims::nextafter")
def nextafter(x: Value, target: Value) -> Value:
    x, target = x.to(expected()[0]), target.detach().to(expected()[0])
    require_float(x, "nextafter")
    start, bits = x.detach(), bits_of(x)
    least = op("bit_cast", bits.like(1), dtype=x.dtype)
    moved = op("bit_cast", where((start < target).eq(start > 0), bits + 1, bits - 1), dtype=x.dtype)
    result = where(start.eq(target), target, where(start.eq(0), with_sign_of(least, target), moved))
    result = where(is_nan(start) | is_nan(target), math.nan, result)
    return with_slope(result, x, lambda: start.ne(target).to(x.dtype))


@rule("gcd", "prims::gcd", promote=2)
def gcd(x: Value, y: Value) -> Value:
    x, y = absolute(x), absolute(y)
    # Euclid's algorithm is slowest on Fibonacci's numbers, which take 1.45 steps for each bit.
    for _ in range(12 * x.dtype.itemsize + 2):
        is_done = y.eq(0)
        x, y = where(is_done, x, y), fmod(x, where(is_done, 1, y))
    return x


@rule("lcm", promote=2)
def lcm(x: Value, y: Value) -> Value:
    divisor = gcd(x, y)
    return absolute(x / where(divisor.eq(0), 1, divisor) * y)


@rule("prims::fma", promote=3)
def fused_multiply_add(a: Value, b: Value, c: Value) -> Value:
    """Dynamo writes `add_` and `addcmul_` so when their factor is a tensor, as in optimizers."""
    return a * b + c
