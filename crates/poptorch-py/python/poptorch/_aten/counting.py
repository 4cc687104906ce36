"""Operators whose result's shape depends on the data. They need constants, or to be told that shape."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .._active import tracer
from .positions import check_integers, counts, first_true, flat, from_start, gather, required, to_slices
from .table import Unsupported, decomposition, rule
from .value import Value, concat, constant, full, op, where

_KEEP_THE_SHAPE = "keep the shape with `torch.where` or `masked_fill`"


@rule("nonzero", is_checked=False)
def nonzero(x: Value) -> Value:
    return _folded(torch.nonzero, x, f"use `torch.nonzero_static`, or {_KEEP_THE_SHAPE}")[0]


@rule("nonzero_static")
def nonzero_static(x: Value, *, size: int, fill_value: int) -> Value:
    if x.numel == 0 or x.ndim == 0:
        return full([size, x.ndim], fill_value, torch.int64)
    marks = concat([flat(x.to(torch.bool)), full([max(size - x.numel, 0)], False, torch.bool)], 0)
    positions = first_true(marks, size).unsqueeze(1)
    pitches = constant([math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)])
    return where(gather(marks, positions), op("remainder", positions / pitches, constant(x.shape)), fill_value)


@decomposition("masked_select", is_checked=False)
def masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)  # type: ignore[no-untyped-call]
    return x.reshape(x.numel())[mask.reshape(x.numel())]


def _define_unique(name: str) -> None:
    @rule(name, is_checked=False)
    def unique(x: Value, *settings: Any) -> tuple[Value, ...]:
        operator = getattr(torch.ops.aten, name)
        return _folded(lambda elements: operator(elements, *settings), x, "use `torch.sort`, or `torch.bincount`")


for _name in ("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"):
    _define_unique(_name)


@rule("bincount", is_checked=False)
def bincount(x: Value, weights: Value | None, length: int) -> Value:
    if x.ndim != 1 or x.dtype.is_floating_point or x.dtype == torch.bool or length < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs, and a minlength of 0 or more")
    if weights is not None and weights.shape != x.shape:
        raise RuntimeError("weights should be 1-d and have the same length as input")
    if x.numel == 0:
        return full([length], 0, torch.int64)
    elements = x.known()
    if elements is not None:
        with tracer().paused():
            length = max(length, int(elements.max()) + 1)
    elif length == 0:
        raise Unsupported("needs `minlength`, as shapes are static; give one that is greater than every element")
    index = from_start(x.to(torch.int64), length)
    if weights is None:
        return counts(index, length)
    dtype = torch.float32 if weights.dtype == torch.float32 else tracer().device_type(torch.float64)
    return to_slices(index, 0)(full([length], 0, dtype), weights.to(dtype), "add")


@rule("histc", is_checked=False)
def histc(x: Value, bins: int, least: float, greatest: float) -> Value:
    if bins < 1 or x.dtype == torch.bool or not -math.inf < least <= greatest < math.inf:
        raise RuntimeError("histc takes numbers, one bin or more, and a finite range whose max is above its min")
    dtype, x = x.dtype, flat(x.detach())
    if not dtype.is_floating_point:
        # PyTorch counts integers on every device but the CPU, and models that see an IPU rely on it.
        x, least, greatest = x.to(torch.int64), int(least), int(greatest)
    low, high = x.like(least), x.like(greatest)
    if least == greatest and x.numel:
        low, high = x.reduce("min"), x.reduce("max")
    low, high = where(low.eq(high), low - 1, low), where(low.eq(high), high + 1, high)
    index = ((x - low) * bins / (high - low)).to(torch.int64).minimum(bins - 1)
    return counts(where((x >= low) & (x <= high), index, bins), bins + 1).slice(0, 0, bins).to(dtype)


@rule("repeat_interleave.Tensor", is_checked=False)
def repeat_interleave(repeats: Value, *, output_size: int | None) -> Value:
    check_integers(repeats, "`repeats`")
    if repeats.ndim != 1:
        raise RuntimeError("repeat_interleave only accept 1D vector as repeat")
    if output_size is None or repeats.numel == 0:
        return _folded(torch.repeat_interleave, repeats, "give `output_size`")[0]
    ends = op("cumsum", repeats.to(torch.int64), axis=0)
    is_valid = ends.select(0, -1).eq(output_size) & (repeats.reduce("min") >= 0)
    passed = counts(required(is_valid, ends, output_size + 1), output_size + 1)
    return op("cumsum", passed.slice(0, 0, output_size), axis=0).to(repeats.dtype)


def _folded(function: Callable[[torch.Tensor], Any], x: Value, cure: str) -> tuple[Value, ...]:
    """The results for a constant, as constants."""
    elements = x.known()
    if elements is None:
        raise Unsupported(f"gives a shape that depends on the data, but shapes are static; {cure}")
    with tracer().paused():
        results = function(elements)
    return tuple(map(constant, results if isinstance(results, tuple) else [results]))
