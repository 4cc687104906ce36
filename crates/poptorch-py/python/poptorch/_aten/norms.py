"""Layer, RMS, group and weight normalisation."""

import math
from collections.abc import Sequence

import torch

from .layer_operands import require, require_floats, wanted, widened
from .numerics import working_type
from .table import rule
from .value import Value, full, op

Ints = Sequence[int]


def moments(x: Value, axes: Ints) -> tuple[Value, Value]:
    """The mean and the biased variance, with their axes kept, in `float32` at least."""
    wide = widened(x)
    mean = wide.mean(axes, keep=True)
    centred = wide - mean
    return mean, (centred * centred).mean(axes, keep=True)


def inverse_deviation(variance: Value, epsilon: float) -> Value:
    return 1 / op("sqrt", variance + epsilon)


def per_channel(x: Value, vector: Value | None, default: float) -> Value:
    """A parameter or a statistic for the channels of `x`, in the type that the norm is computed in."""
    channels, dtype = x.shape[1], working_type(x.dtype)
    if vector is None:
        return full([channels], default, dtype)
    problem = f"a norm of input {list(x.shape)} needs {channels} elements in each parameter, not {list(vector.shape)}"
    require(vector.numel == channels, problem)
    return vector.reshape([channels]).to(dtype)


def through_moments(slope: Value, normal: Value, scale: Value, axes: Ints) -> Value:
    """The gradient of a norm's input, given that of `normal`, which is the centred input times `scale`.

    The backward operators are told the statistics but not epsilon, so they cannot differentiate the forward ones.
    """
    return (slope - slope.mean(axes, keep=True) - normal * (slope * normal).mean(axes, keep=True)) * scale


def _last_axes(x: Value, shape: Ints, *parameters: Value | None) -> range:
    require_floats(x, "a norm")
    given = f"Given normalized_shape={list(shape)}, expected"
    require(shape and x.shape[-len(shape) :] == tuple(shape), f"{given} input to end so, but got {list(x.shape)}")
    require(all(each is None or each.shape == tuple(shape) for each in parameters), f"{given} parameters of that shape")
    return range(x.ndim - len(shape), x.ndim)


def _saved(statistic: Value, x: Value, *parameters: Value | None) -> Value:
    """A statistic in the type that PyTorch returns it in, which is that of the parameters."""
    return statistic.to(next(each.dtype for each in (*parameters, x) if each is not None))


@rule("layer_norm", is_checked=False)
def layer_norm(x: Value, shape: Ints, weight: Value | None, bias: Value | None, epsilon: float, *_: bool) -> Value:
    _last_axes(x, shape, weight, bias)
    if weight is None and bias is not None:
        weight = full(shape, 1, bias.dtype)
    return op("layer_norm", x, weight, bias, axis=-len(shape), epsilon=epsilon).to(x.dtype)


@rule("native_layer_norm", is_checked=False)
def native_layer_norm(
    x: Value, shape: Ints, weight: Value | None, bias: Value | None, epsilon: float
) -> tuple[Value, ...]:
    y = layer_norm(x, shape, weight, bias, epsilon)
    mean, variance = moments(x.detach(), _last_axes(x, shape))
    mean = mean if math.prod(shape) else full(mean.shape, 0, mean.dtype)
    return y, *(_saved(each, x, weight, bias) for each in (mean, inverse_deviation(variance, epsilon)))


@rule("native_layer_norm_backward", is_checked=False)
def native_layer_norm_backward(
    seed: Value,
    x: Value,
    shape: Ints,
    mean: Value,
    scale: Value,
    weight: Value | None,
    bias: Value | None,
    mask: Sequence[bool],
) -> tuple[Value | None, ...]:
    axes = _last_axes(x, shape, weight, bias)
    seed, outer, kept = widened(seed), range(axes.start), [*x.shape[: axes.start], *[1] * len(axes)]
    mean, scale = (each.reshape(kept).to(seed.dtype) for each in (mean, scale))
    normal = (widened(x) - mean) * scale
    of_x = through_moments(seed if weight is None else seed * weight.to(seed.dtype), normal, scale, axes)
    of_parameters = [_saved(each.sum(outer), x, weight, bias) for each in (seed * normal, seed)]
    return wanted([of_x.to(x.dtype), *of_parameters], mask)


@rule("rms_norm", is_checked=False)
def rms_norm(x: Value, shape: Ints, weight: Value | None, epsilon: float | None) -> Value:
    _last_axes(x, shape, weight)
    epsilon = torch.finfo(working_type(x.dtype)).eps if epsilon is None else epsilon
    return op("rms_norm", x, weight, axis=-len(shape), epsilon=epsilon).to(x.dtype)


@rule("group_norm", is_checked=False)
def group_norm(x: Value, groups: int, weight: Value | None, bias: Value | None, epsilon: float, *_: bool) -> Value:
    require_floats(x, "a norm")
    fits = x.ndim > 1 and groups > 0 and x.shape[1] % groups == 0
    require(fits, f"Expected the channels of input {list(x.shape)} to be divisible by num_groups={groups}")
    return op("group_norm", x, per_channel(x, weight, 1), per_channel(x, bias, 0), groups=groups, epsilon=epsilon)


@rule("native_group_norm", is_checked=False)
def native_group_norm(
    x: Value, weight: Value | None, bias: Value | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Value, ...]:
    y = group_norm(x.reshape([batch, channels, area]), groups, weight, bias, eps).reshape(x.shape)
    mean, variance = moments(x.reshape([batch, groups, channels // groups * area]), [2])
    return y, *(_saved(each.squeeze(2), x, weight, bias) for each in (mean, inverse_deviation(variance, eps)))


@rule("native_group_norm_backward", is_checked=False)
def native_group_norm_backward(
    seed: Value,
    x: Value,
    mean: Value,
    scale: Value,
    weight: Value | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    mask: Sequence[bool],
) -> tuple[Value | None, ...]:
    grouped = [batch, groups, channels // groups, area]
    seed = widened(seed).reshape(grouped)
    mean, scale = (each.reshape([batch, groups, 1, 1]).to(seed.dtype) for each in (mean, scale))
    normal = (widened(x).reshape(grouped) - mean) * scale
    of_x = through_moments(seed * per_channel(x, weight, 1).reshape([*grouped[1:3], 1]), normal, scale, [2, 3])
    of_parameters = [_saved(each.sum([0, 3]).reshape([channels]), x, weight) for each in (seed * normal, seed)]
    return wanted([of_x.reshape(x.shape).to(x.dtype), *of_parameters], mask)


@rule("_weight_norm_interface", is_checked=False)
def weight_norm_interface(direction: Value, length: Value, dim: int) -> tuple[Value, Value]:
    wide, others = widened(direction), [axis for axis in range(direction.ndim) if axis != direction.axis(dim)]
    norm = op("sqrt", (wide * wide).sum(others, keep=True))
    weight = wide * (length.to(wide.dtype).reshape(norm.shape) / norm)
    return weight.to(direction.dtype), norm.detach().reshape(length.shape)
