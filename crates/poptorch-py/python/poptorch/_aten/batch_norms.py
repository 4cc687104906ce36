"""Batch and instance normalisation, which keep running statistics."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._active import tracer
from .._capture.callers import batch_counter
from .._capture.functions import intercepts
from .layer_operands import along, require, require_floats, wanted, widened
from .norms import group_norm, inverse_deviation, moments, per_channel, through_moments
from .table import decomposition, rule, tensor, value
from .value import Value, full, op, ops

Pair = Sequence[Value | None]


def _operands(*tensors: Tensor | None) -> list[Value | None]:
    return [None if x is None else tracer().operand(x) for x in tensors]


def _others(x: Value) -> list[int]:
    return [0, *range(2, x.ndim)]


def _by_running_statistics(x: Value, parameters: Pair, running: Pair, epsilon: float) -> Value:
    require(None not in running, "running_mean and running_var must be defined in evaluation mode")
    vectors = [per_channel(x, *pair) for pair in zip([*parameters, *running], [1, 0, 0, 1], strict=True)]
    if not tracer().is_training:
        return op("batch_norm", x, *vectors, epsilon=epsilon)
    # In a training session the builder's op would use the batch's statistics.
    weight, bias, mean, variance = (along(vector, 1, x.ndim) for vector in vectors)
    return ((widened(x) - mean) * (weight * inverse_deviation(variance, epsilon)) + bias).to(x.dtype)


def _normalised(
    x: Value, parameters: Pair, running: Pair, is_training: bool, momentum: float, epsilon: float
) -> tuple[Value, Pair]:
    """A batch norm's result, and what its running statistics become, if they change."""
    require_floats(x, "batch_norm")
    require(x.ndim > 1, f"batch_norm needs a batch of channels, but got input of size {list(x.shape)}")
    if not is_training:
        return _by_running_statistics(x, parameters, running, epsilon), [None, None]
    vectors = [per_channel(x, *pair) for pair in zip([*parameters, *running], [1, 0, 0, 1], strict=True)]
    counter = batch_counter() if math.isnan(momentum) else None
    y, *updated = ops("batch_norm_training", x, *vectors, epsilon=epsilon, momentum=momentum if counter is None else 1)
    if counter is not None:
        share = 1 / value(counter).to(vectors[0].dtype)
        updated = [old + (new - old) * share for old, new in zip(vectors[2:], updated, strict=True)]
    return y, updated if x.numel else [None, None]


def _store(running: Sequence[Tensor | None], updated: Pair) -> None:
    for target, new in zip(running, updated, strict=True):
        if target is not None and new is not None:
            tracer().write(target, new.detach().reshape(target.shape))


@decomposition("batch_norm", is_checked=False)
def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, variance: Tensor | None, *settings: Any
) -> Tensor:
    if not x.numel():
        return tensor(tracer().operand(x))
    y, updated = _normalised(tracer().operand(x), _operands(weight, bias), _operands(mean, variance), *settings[:3])
    _store([mean, variance], updated)
    return tensor(y)


def _saved(x: Value, others: Pair, is_training: bool, epsilon: float) -> list[Value]:
    """The statistics that the backward operator is given, of which there are none in evaluation."""
    dtype = next(each.dtype for each in (*others, x) if each is not None)
    if not is_training:
        return [full([0], 0, dtype)] * 2
    mean, variance = moments(x.detach(), _others(x))
    return [each.reshape(x.shape[1:2]).to(dtype) for each in (mean, inverse_deviation(variance, epsilon))]


def _reserve() -> Value:
    """What only cuDNN fills."""
    return full([0], 0, torch.uint8)


@decomposition("native_batch_norm", "_native_batch_norm_legit.default", is_checked=False)
def native_batch_norm(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *others, is_training, _, epsilon = arguments
    return batch_norm(x, *arguments), *map(tensor, _saved(value(x), _operands(*others), is_training, epsilon))


@decomposition("_native_batch_norm_legit.no_stats", is_checked=False)
def _without_statistics(x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> tuple[Tensor, ...]:
    return native_batch_norm(x, weight, bias, None, None, *settings)


@decomposition("_native_batch_norm_legit_no_training", is_checked=False)
def _without_training(*arguments: Any) -> tuple[Tensor, ...]:
    return native_batch_norm(*arguments[:5], False, *arguments[5:])


@decomposition("_batch_norm_no_update", is_checked=False)
def _without_update(*arguments: Any) -> tuple[Tensor, ...]:
    return *_without_training(*arguments), tensor(_reserve())


@decomposition("_batch_norm_with_update", is_checked=False)
def _with_update(*arguments: Any) -> tuple[Tensor, ...]:
    return *native_batch_norm(*arguments[:5], True, *arguments[5:]), tensor(_reserve())


@rule("_native_batch_norm_legit_functional", is_checked=False)
def _functional(x: Value, *arguments: Any) -> tuple[Value, ...]:
    *others, is_training, momentum, epsilon = arguments
    y, updated = _normalised(x, others[:2], others[2:], is_training, momentum, epsilon)
    running = [old if new is None else new.detach().to(old.dtype) for old, new in zip(others[2:], updated, strict=True)]
    return y, *_saved(x, others, is_training, epsilon), *running


@rule("_batch_norm_with_update_functional", is_checked=False)
def _functional_with_update(*arguments: Any) -> tuple[Value, ...]:
    results = _functional(*arguments[:5], True, *arguments[5:])
    return *results[:3], _reserve(), *results[3:]


@rule("native_batch_norm_backward", "batch_norm_backward", is_checked=False)
def _backward(seed: Value, x: Value, weight: Value | None, *arguments: Any) -> tuple[Value | None, ...]:
    is_training, epsilon, mask = arguments[4:7]
    statistics = arguments[2:4] if is_training else arguments[:2]
    gain, mean, scale = (along(per_channel(x, each, 1), 1, x.ndim) for each in (weight, *statistics))
    seed, axes, scale = widened(seed), _others(x), scale if is_training else inverse_deviation(scale, epsilon)
    normal = (widened(x) - mean) * scale
    of_x = through_moments(seed, normal, scale * gain, axes) if is_training else seed * (scale * gain)
    of_parameters = [each.sum(axes).to((x if weight is None else weight).dtype) for each in (seed * normal, seed)]
    return wanted([of_x.to(x.dtype), *of_parameters], mask)


@decomposition("instance_norm", is_checked=False)
def instance_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, variance: Tensor | None, *settings: Any
) -> Tensor:
    uses_input, momentum, epsilon, _ = settings
    if not uses_input:
        return batch_norm(x, weight, bias, mean, variance, *settings)
    batch, (scale, shift, *running) = tracer().operand(x), _operands(weight, bias, mean, variance)
    require(batch.ndim > 2, f"instance_norm needs a batch of channels of positions, but got {list(batch.shape)}")
    y = group_norm(batch, max(batch.shape[1], 1), scale, shift, epsilon)
    if batch.numel and (mean is not None or variance is not None):
        area = math.prod(batch.shape[2:])
        means, variances = (each.mean(_others(batch)) for each in moments(batch, range(2, batch.ndim)))
        pairs = zip(running, [means, variances * (area / max(area - 1, 1))], strict=True)
        _store([mean, variance], [per_channel(batch, old, 0) * (1 - momentum) + new * momentum for old, new in pairs])
    return tensor(y)


@intercepts(Tensor.__float__, Tensor.item)
def _read_number(func: Any, x: Tensor) -> Any:
    if x is batch_counter():
        return math.nan
    elements = tracer().elements_of(value(x))
    with tracer().paused():
        return func(elements)
