"""Special functions. They are series in `float64`, whose derivatives are given by formulas of their own."""

import math
from collections.abc import Callable

import torch

from .arithmetic import raised
from .numerics import is_infinite, polynomial, with_sign_of, with_slope
from .table import Unsupported, rule
from .value import Value, op, where

_ROOT_OF_PI, _ROOT_OF_2 = math.sqrt(math.pi), math.sqrt(2)
#: Bernoulli's numbers, by their indices.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6, 16: -3617 / 510}
#: From here on the asymptotic series of the gamma function and its kin are exact to rounding.
_GAMMA_SHIFT = 9
#: From here on `1 - erf(x)` would lose too many digits, and a continued fraction of so many terms is better.
_ERF_TAIL, _ERF_TERMS = 2.5, 24
#: From here on the modified Bessel functions take their asymptotic series.
_BESSEL_TAIL = 18


def _define(*names: str, value: Callable[[Value], Value], slope: Callable[[Value, Value], Value]) -> None:
    """`slope` is given the operand and the result."""
    rule(*names)(lambda x: _applied(x, value, slope))


def _applied(x: Value, value: Callable[[Value], Value], slope: Callable[[Value, Value], Value]) -> Value:
    x = x.to(torch.float64)
    y = value(x.detach())
    return with_slope(y, x, lambda: slope(x.detach(), y))


def _exp(x: Value) -> Value:
    return op("exp", x)


def _log(x: Value) -> Value:
    return op("log", x)


def _erfcx_tail(x: Value) -> Value:
    """Laplace's continued fraction."""
    fraction = x
    for count in range(_ERF_TERMS, 0, -1):
        fraction = x + count / 2 / fraction
    return 1 / _ROOT_OF_PI / fraction


def _erfc(x: Value) -> Value:
    return where(x < _ERF_TAIL, 1 - op("erf", x), _exp(-x * x) * _erfcx_tail(x))


def _erfcx(x: Value) -> Value:
    return where(x < _ERF_TAIL, _exp(x * x) * (1 - op("erf", x)), _erfcx_tail(x))


def _log_ndtr(x: Value) -> Value:
    z = abs(x) / _ROOT_OF_2
    half = _erfcx(z) / 2
    return where(x < 0, _log(half) - z * z, op("log1p", -half * _exp(-z * z)))


def _inverse_erf(size: Value, rest: Value) -> Value:
    """`rest` is `1 - size`, which the caller may know more exactly. Halley's method improves on Hastings' guess."""
    t = op("sqrt", _log(rest / 2) * -2)
    quantile = t - polynomial(t, [2.515517, 0.802853, 0.010328]) / polynomial(t, [1, 1.432788, 0.189269, 0.001308])
    y = where(size < 0.1, size * (_ROOT_OF_PI / 2), quantile / _ROOT_OF_2)
    for _ in range(2):
        step = where(size < 0.5, op("erf", y) - size, rest - _erfc(y)) * _exp(y * y) * (_ROOT_OF_PI / 2)
        y = y - step / (1 + y * step)
    return where(rest.eq(0), math.inf, y)


_define("erfc", "prims::erfc", value=_erfc, slope=lambda x, _: _exp(-x * x) * (-2 / _ROOT_OF_PI))
_define("special_erfcx", "prims::erfcx", value=_erfcx, slope=lambda x, y: 2 * x * y - 2 / _ROOT_OF_PI)
_define("special_log_ndtr", value=_log_ndtr, slope=lambda x, _: _ROOT_OF_2 / _ROOT_OF_PI / _erfcx(-x / _ROOT_OF_2))
_define(
    "erfinv",
    "prims::erf_inv",
    value=lambda x: with_sign_of(_inverse_erf(abs(x), 1 - abs(x)), x),
    slope=lambda _, y: _exp(y * y) * (_ROOT_OF_PI / 2),
)
_define(
    "special_ndtri",
    "prims::ndtri",
    value=lambda p: with_sign_of(_inverse_erf(abs(2 * p - 1), 2 * p.minimum(1 - p)), p - 0.5) * _ROOT_OF_2,
    slope=lambda _, y: _exp(y * y / 2) * (_ROOT_OF_2 * _ROOT_OF_PI),
)


def _is_pole(x: Value) -> Value:
    return (x <= 0) & op("floor", x).eq(x)


def _turned(x: Value) -> Value:
    """Pi times the way from the nearest whole number, which is exact where pi times `x` is not."""
    return (x - op("round", x)) * math.pi


def _lgamma(x: Value) -> Value:
    positive = where(x < 0, 1 - x, x)
    rising = positive
    for count in range(1, _GAMMA_SHIFT):
        rising = rising * (positive + count)
    is_small = positive < _GAMMA_SHIFT
    z = where(is_small, positive + _GAMMA_SHIFT, positive)
    series = polynomial(1 / (z * z), [number / (at * (at - 1)) for at, number in _BERNOULLI.items()]) / z
    y = (z - 0.5) * _log(z) - z + math.log(2 * math.pi) / 2 + series - where(is_small, _log(rising), 0)
    y = where(x < 0, _log(math.pi / abs(op("sin", _turned(x)))) - y, y)
    return where(is_infinite(x) | x.eq(0), math.inf, where(x.eq(1) | x.eq(2), 0, y))


def _digamma(x: Value) -> Value:
    positive = where(x < 0, 1 - x, x)
    z = positive + _GAMMA_SHIFT
    y = _log(z) - 0.5 / z - polynomial(1 / (z * z), [0, *(number / at for at, number in _BERNOULLI.items())])
    for count in range(_GAMMA_SHIFT):
        y = y - 1 / (positive + count if count else positive)
    return where(x < 0, where(_is_pole(x), math.nan, y - math.pi / op("tan", _turned(x))), y)


def _zeta_of_positive(power: Value, x: Value) -> Value:
    """The sum of `(x + k) ** -power` over whole `k` from 0, by Euler's and Maclaurin's formula."""
    z = x + _GAMMA_SHIFT
    last = op("pow", z, -power)
    total, term = op("pow", z, 1 - power) / (power - 1) + last / 2, last * power / z
    for at, number in _BERNOULLI.items():
        total = total + term * (number / math.factorial(at))
        term = term * (power + (at - 1)) * (power + at) / (z * z)
    for count in range(_GAMMA_SHIFT):
        total = total + op("pow", x + count, -power)
    return total


def _zeta(power: Value, x: Value) -> Value:
    fraction = x - op("floor", x)
    # The terms below zero are the difference of two sums over positive numbers.
    below = op("pow", x.like(-1), power) * (_zeta_of_positive(power, 1 - fraction) - _zeta_of_positive(power, 1 - x))
    y = _zeta_of_positive(power, where(x < 0, fraction, x)) + where(x < 0, below, 0)
    return where(power.eq(1), math.inf, where(power < 1, math.nan, where(_is_pole(x), math.inf, y)))


def _polygamma(order: int, x: Value) -> Value:
    return _zeta(x.like(order + 1), x) * ((-1) ** (order + 1) * math.gamma(order + 1)) if order else _digamma(x)


@rule("lgamma", "prims::lgamma")
def lgamma(x: Value) -> Value:
    return _applied(x, _lgamma, lambda x, _: _digamma(x))


@rule("mvlgamma")
def mvlgamma(x: Value, count: int) -> Value:
    terms = [lgamma(x.to(torch.float64) - at / 2) for at in range(count)]
    return sum(terms[1:], terms[0]) + count * (count - 1) * math.log(math.pi) / 4


@rule("polygamma")
def polygamma(order: int, x: Value) -> Value:
    return _applied(x, lambda x: _polygamma(order, x), lambda x, _: _polygamma(order + 1, x))


@rule("polygamma_")
def polygamma_in_place(x: Value, order: int) -> Value:
    return polygamma(order, x)


@rule("digamma", "prims::digamma")
def digamma(x: Value) -> Value:
    return polygamma(0, x)


@rule("special_zeta", "prims::zeta", promote=2)
def zeta(power: Value, x: Value) -> Value:
    if power.varies:
        raise Unsupported("has no gradient for its first argument, as in PyTorch; detach that")
    power = power.to(torch.float64)
    return _applied(x, lambda x: _zeta(power, x), lambda x, _: -power * _zeta(power + 1, x))


def _scaled_bessel(order: int, x: Value) -> Value:
    """The modified Bessel function of the first kind, of order 0 or 1, times `exp(-abs(x))`."""
    size = abs(x)
    rising = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(36)]
    falling = [math.prod(((2 * j + 1) ** 2 - 4 * order) / (8 * j + 8) for j in range(k)) for k in range(18)]
    near = polynomial(size * size / 4, rising) * raised(size / 2, order) * _exp(-size)
    y = where(size < _BESSEL_TAIL, near, polynomial(1 / size, falling) / op("sqrt", size * (2 * math.pi)))
    return with_sign_of(y, x) if order else y


def _bessel(order: int, x: Value) -> Value:
    return _scaled_bessel(order, x) * _exp(abs(x))


_define(
    "i0",
    "special_modified_bessel_i0",
    "prims::bessel_i0",
    value=lambda x: _bessel(0, x),
    slope=lambda x, _: _bessel(1, x),
)
_define(
    "special_i1",
    "special_modified_bessel_i1",
    "prims::bessel_i1",
    value=lambda x: _bessel(1, x),
    slope=lambda x, y: where(x.eq(0), 0.5, _bessel(0, x) - y / x),
)
_define(
    "special_i0e",
    "prims::bessel_i0e",
    value=lambda x: _scaled_bessel(0, x),
    slope=lambda x, y: _scaled_bessel(1, x) - op("sign", x) * y,
)
_define(
    "special_i1e",
    "prims::bessel_i1e",
    value=lambda x: _scaled_bessel(1, x),
    slope=lambda x, y: where(x.eq(0), 0.5, _scaled_bessel(0, x) - y * (op("sign", x) + 1 / x)),
)
