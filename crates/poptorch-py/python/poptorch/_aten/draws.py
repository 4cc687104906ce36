"""Random tensors and dropout. They are drawn anew in every step, from the session's seed."""

import math
from collections.abc import Sequence

import torch

from .._active import tracer
from .layer_operands import require
from .numerics import promoted, typed, working_type
from .table import Unsupported, decomposition, expected, rule, tensor
from .value import Operand, Value, full, op, ops, where

#: The builder's uniform numbers are multiples of two to the minus this.
_BITS = 24


def _unit(shape: Sequence[int]) -> Value:
    """From 0 up to, but without, 1."""
    return op("random_uniform", dtype=torch.float32, shape=shape, low=0.0, high=1.0)


def _open_unit(shape: Sequence[int]) -> Value:
    """Never 0, for functions that have a pole there."""
    return _unit(shape).maximum(2.0 ** -(_BITS + 1))


def _waiting_times(shape: Sequence[int]) -> Value:
    return -op("log1p", -_open_unit(shape))


def _bits(shape: Sequence[int], count: int) -> Value:
    """Integers of which the lowest `count` bits, or more, are random."""
    span = 1 << _BITS
    lowest = (_unit(shape) * span).to(torch.uint64)
    return lowest if count <= _BITS else _bits(shape, min(count, 64) - _BITS) * span + lowest


@rule("uniform", "prims::uniform")
def uniform(_: object, low: float, high: float, **__: object) -> Value:
    dtype, shape = expected()
    require(low <= high, f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    return op("random_uniform", dtype=dtype, shape=shape, low=low, high=high)


@rule("rand", "rand_like")
def rand(_: object) -> Value:
    return uniform(_, 0, 1)


@rule("randn", "randn_like")
def randn(*_: object) -> Value:
    dtype, shape = expected()
    require(dtype.is_floating_point, f"normal numbers are floats, but {dtype} is asked for")
    return op("random_normal", dtype=working_type(dtype), shape=shape)


@rule("normal")
def normal(mean: Operand, deviation: Operand, *_: object) -> Value:
    require(isinstance(deviation, Value) or deviation >= 0, f"normal expects std >= 0.0, but found std {deviation}")
    return (randn() * promoted(deviation) + promoted(mean)).detach()


@rule("normal_functional", "prims::normal")
def normal_like(_: object, mean: float, std: float) -> Value:
    return normal(mean, std)


@rule("log_normal")
def log_normal(_: Value, mean: float, deviation: float) -> Value:
    return op("exp", normal(mean, deviation))


@rule("exponential")
def exponential(x: Value, rate: float) -> Value:
    require(rate > 0, f"exponential_ expects lambda > 0.0, but found lambda={rate}")
    return promoted(_waiting_times(x.shape)) / rate


@rule("cauchy")
def cauchy(x: Value, median: float, scale: float) -> Value:
    return op("tan", (_open_unit(x.shape).to(torch.float64) - 0.5) * math.pi) * scale + median


@rule("geometric")
def geometric(x: Value, chance: float) -> Value:
    require(0 < chance < 1, f"geometric_ expects p to be in (0, 1), but got p={chance}")
    return op("ceil", _waiting_times(x.shape) / -math.log1p(-chance))


@rule("bernoulli")
def bernoulli(x: Value, chance: Value | float | None = None) -> Value:
    chance = x if chance is None else chance
    require(isinstance(chance, Value) or 0 <= chance <= 1, f"bernoulli_ expects p to be in [0, 1], but got p={chance}")
    return _unit(x.shape) < typed(chance, torch.float32)


def _integers(low: int, high: int) -> Value:
    dtype, shape = expected()
    require(low < high, f"random_ expects 'from' to be less than 'to', but got from={low} >= to={high}")
    if not dtype.is_floating_point:
        least = 0 if dtype == torch.bool else torch.iinfo(dtype).min
        require(least <= low and high <= _end_of(dtype), f"the range from {low} to {high} is out of bounds for {dtype}")
    # The spare bits make every remainder as good as equally likely.
    bits = _bits(shape, (high - low).bit_length() + 20)
    offsets = bits if high - low == 2**64 else op("remainder", bits, bits.like(high - low))
    return offsets.to(torch.int64) + low


def _end_of(dtype: torch.dtype) -> int:
    """The first whole number beyond the unbroken run of them that `dtype` holds."""
    if dtype.is_floating_point:
        return round(2 / torch.finfo(dtype).eps) + 1
    return 2 if dtype == torch.bool else torch.iinfo(dtype).max + 1


@rule("randint")
def randint(*arguments: int) -> Value:
    """The last argument is the shape."""
    return _integers(arguments[0] if len(arguments) > 2 else 0, arguments[-2])


@rule("randint_like", "random")
def randint_like(_: Value, *bounds: int | Value | None) -> Value:
    low, high = bounds[0] if len(bounds) > 1 else 0, bounds[-1] if bounds else None
    if isinstance(low, Value) or isinstance(high, Value):
        raise Unsupported("needs its bounds when the model is compiled; give numbers")
    return _integers(low or 0, _end_of(expected()[0]) if high is None else high)


@rule("randperm")
def randperm(count: int) -> Value:
    # Equal keys would keep their order, so there are bits enough to make them rare.
    return op("argsort", _bits([count], 2 * count.bit_length() + 16), axis=0)


@rule("multinomial")
def multinomial(weights: Value, count: int, replacement: bool) -> Value:
    weights, classes = weights.detach().to(torch.float64), weights.shape[-1]
    require(count > 0, "cannot sample n_sample <= 0 samples")
    if not replacement:
        require(count <= classes, "cannot sample n_sample > prob_dist.size(-1) samples without replacement")
        speeds = weights / _waiting_times(weights.shape).to(torch.float64)
        return ops("top_k", speeds, k=count, axis=-1, descending=True)[1]
    totals, shape = op("cumsum", weights, axis=-1), expected()[1]
    marks = _bits(shape, 2 * _BITS).to(torch.float64) * 2.0 ** (-2 * _BITS) * totals.slice(-1, -1)
    # A binary search for the first total that is above each mark.
    found = full(shape, 0, torch.int64)
    for bit in reversed(range((classes - 1).bit_length())):
        further = (found + 2**bit).minimum(classes - 1)
        found = where(op("gather_elements", totals, further - 1, axis=-1) <= marks, further, found)
    return found


def _check_ratio(ratio: float) -> None:
    require(0 <= ratio <= 1, f"dropout probability has to be between 0 and 1, but got {ratio}")


@decomposition("dropout", is_checked=False)
def dropout(x: torch.Tensor, ratio: float, is_training: bool) -> torch.Tensor:
    """When it drops nothing it gives its very operand, as PyTorch's does."""
    _check_ratio(ratio)
    return tensor(op("dropout", tracer().operand(x), ratio=ratio)) if is_training and ratio else x


@rule("native_dropout")
def native_dropout(x: Value, ratio: float, is_training: bool | None) -> tuple[Value, Value]:
    if is_training is False:
        return x, full(x.shape, True, torch.bool)
    _check_ratio(ratio)
    is_kept = op("dropout", full(x.shape, 1, torch.float32), ratio=ratio).ne(0)
    return native_dropout_backward(promoted(x), is_kept, 0 if ratio == 1 else 1 / (1 - ratio)), is_kept


@rule("native_dropout_backward", promote=1)
def native_dropout_backward(dy: Value, is_kept: Value, scale: float) -> Value:
    return where(is_kept.to(torch.bool), dy * scale, 0)


@decomposition("feature_dropout", is_checked=False)
def feature_dropout(x: torch.Tensor, ratio: float, is_training: bool) -> torch.Tensor:
    _check_ratio(ratio)
    if not (is_training and ratio):
        return x
    require(x.ndim >= 2, "Feature dropout requires at least 2 dimensions in the input")
    return x * dropout(x.new_ones([*x.shape[:2], *[1] * (x.ndim - 2)]), ratio, is_training)


@rule("rrelu_with_noise_functional", is_checked=False)
def rrelu(x: Value, noise: Value, low: float, high: float, is_training: bool, generator: object) -> tuple[Value, Value]:
    if generator is not None:
        raise Unsupported("cannot draw from a `torch.Generator`; leave it out, and set `Options.randomSeed`")
    require(low <= high, f"Lower bound should be less than or equal to the upper bound, but got {low} and {high}")
    if not is_training:
        return op("leaky_relu", x, slope=(low + high) / 2), noise
    slopes = where(x <= 0, op("random_uniform", dtype=x.dtype, shape=x.shape, low=low, high=high), 1)
    return x * slopes, slopes


@decomposition("rrelu_with_noise", is_checked=False)
def rrelu_in_noise(x: torch.Tensor, noise: torch.Tensor, *settings: object) -> torch.Tensor:
    y, slopes = torch.ops.aten.rrelu_with_noise_functional(x, noise, *settings)
    noise.copy_(slopes)
    return y  # type: ignore[no-any-return]


@decomposition("rrelu_with_noise_", is_checked=False)
def rrelu_in_place(x: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
    return x.copy_(rrelu_in_noise(x, *rest))


@rule("rrelu_with_noise_backward", promote=3)
def rrelu_backward(dy: Value, x: Value, noise: Value, low: float, high: float, is_training: bool, _: bool) -> Value:
    return dy * noise if is_training else where(x > 0, dy, dy * ((low + high) / 2))
