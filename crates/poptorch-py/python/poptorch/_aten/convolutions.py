"""Convolutions, plain and transposed."""

from collections.abc import Sequence
from typing import Any

from .layer_operands import batched, batched_as, cast, common_type, per_axis, require, wanted
from .table import rule
from .value import Value, full, op, pull_back

Ints = Sequence[int]


@rule("convolution", "_convolution", is_checked=False)
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    is_transposed: bool,
    output_padding: Ints,
    groups: int,
    *_: bool,
) -> Value:
    dtype, rank = common_type(x, weight, bias), weight.ndim - 2
    _check_channels(x, weight, bias, is_transposed, groups)
    strides, dilations = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    spans = [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], dilations, strict=True)]
    pairs = _padding(padding, spans, strides)
    operands = x.to(dtype), weight.to(dtype), cast(bias, dtype)
    settings = {"strides": strides, "dilations": dilations, "padding": pairs, "groups": groups}
    if is_transposed:
        extras = per_axis(output_padding, rank, "output_padding", least=0)
        is_small = all(extra < max(steps) for extra, *steps in zip(extras, strides, dilations, strict=True))
        require(is_small, f"output padding must be smaller than either stride or dilation, but got {extras}")
        return op("conv_transpose", *operands, output_padding=extras, **settings)
    padded = [size + sum(pair) for size, pair in zip(x.shape[2:], pairs, strict=True)]
    fits = all(span <= size for span, size in zip(spans, padded, strict=True))
    require(fits, f"Kernel size {spans} can't be greater than actual input size {padded}")
    return op("conv", *operands, **settings)


def _check_channels(x: Value, weight: Value, bias: Value | None, is_transposed: bool, groups: int) -> None:
    given = f"Given groups={groups}, weight of size {list(weight.shape)}"
    require(x.ndim == weight.ndim > 2, f"{given}, expected as many dimensions in input{list(x.shape)}, and at least 3")
    require(groups > 0 and weight.shape[0] % groups == 0, f"{given}, expected groups to divide its dimension 0")
    outputs, inputs = (weight.shape[0], weight.shape[1] * groups)[:: -1 if is_transposed else 1]
    problem = f"expected input{list(x.shape)} to have {inputs} channels, but got {x.shape[1]} channels instead"
    require(x.shape[1] == inputs, f"{given}, {problem}")
    require(bias is None or bias.shape == (outputs,), f"{given}, expected bias to have {outputs} elements")


def _padding(padding: Ints | str, spans: Ints, strides: Ints) -> list[tuple[int, int]]:
    if not isinstance(padding, str):
        return [(amount, amount) for amount in per_axis(padding, len(spans), "padding", least=0)]
    if padding == "valid":
        return [(0, 0)] * len(spans)
    require(padding == "same", f"Invalid padding string: '{padding}'")
    require(max(strides) == 1, "padding='same' is not supported for strided convolutions")
    return [((span - 1) // 2, span // 2) for span in spans]


@rule("_convolution_mode", is_checked=False)
def _plain(
    x: Value, weight: Value, bias: Value | None, stride: Ints, padding: Ints | str, dilation: Ints, groups: int
) -> Value:
    return convolution(x, weight, bias, stride, padding, dilation, False, [0], groups)


def _transposed(
    x: Value, weight: Value, bias: Value | None, stride: Ints, padding: Ints, extra: Ints, groups: int, dilation: Ints
) -> Value:
    return convolution(x, weight, bias, stride, padding, dilation, True, extra, groups)


def _define(rank: int) -> None:
    @rule(f"conv{rank}d", is_checked=False)
    def conv(x: Value, *rest: Any) -> Value:
        return batched_as(_plain(batched(x, rank), *rest), x)

    @rule(f"conv_transpose{rank}d", is_checked=False)
    def conv_transpose(x: Value, *rest: Any) -> Value:
        return batched_as(_transposed(batched(x, rank), *rest), x)


for _rank in (1, 2, 3):
    _define(_rank)


@rule("conv_tbc", is_checked=False)
def conv_tbc(x: Value, weight: Value, bias: Value, padding: int) -> Value:
    require(x.ndim == weight.ndim == 3, "conv_tbc takes an input and a weight of 3 dimensions")
    return _plain(x.movedim(0, 2), weight.permute([2, 1, 0]), bias, [1], [padding], [1], 1).movedim(2, 0)


@rule("convolution_backward", is_checked=False)
def convolution_backward(seed: Value, x: Value, weight: Value, _: object, *rest: Any) -> tuple[Value | None, ...]:
    *settings, mask = rest
    bias = full(seed.shape[1:2], 0, seed.dtype)
    return wanted(pull_back(lambda x, w, b: convolution(x, w, b, *settings), [x, weight, bias], seed), mask)
