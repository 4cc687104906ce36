"""Operators that read and write by one tensor of indices, or by a mask."""

import math
from typing import Any

import torch

from .positions import (
    Scatter,
    check_integers,
    flat,
    from_start,
    gather,
    gather_elements,
    resized,
    to_elements,
    to_slices,
    with_axis,
)
from .table import decomposition, expected, rule
from .value import Value, concat, full, op, where

_COMBINATIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


@rule("index_select")
def index_select(x: Value, dim: int, index: Value) -> Value:
    table, axis = with_axis(x), x.axis(dim)
    return gather(table, from_start(_vector(index), table.shape[axis]), axis).reshape(expected()[1])


@rule("gather")
def gather_(x: Value, dim: int, index: Value, *, sparse_grad: bool) -> Value:
    if index.numel == 0:
        return full(index.shape, 0, x.dtype)
    table, axis = with_axis(x), x.axis(dim)
    return gather_elements(table, from_start(with_axis(index), table.shape[axis]), axis).reshape(index.shape)


@decomposition("take_along_dim", is_checked=False)
def take_along_dim(x: torch.Tensor, index: torch.Tensor, dim: int | None) -> Any:
    """PyTorch's own, which alone insists on `int64`."""
    return torch.ops.aten.take_along_dim.default.decompose(
        x, index.long() if index.dtype == torch.int32 else index, dim
    )


@rule("take")
def take(x: Value, index: Value) -> Value:
    return gather(flat(x), index)


@rule("put")
def put(x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    return to_slices(flat(index), 0)(flat(x), flat(source), "add" if accumulate else "replace").reshape(x.shape)


@rule("scatter")
def scatter(x: Value, dim: int, index: Value, source: Value | float, *, reduce: str | None = None) -> Value:
    reduction = {None: "replace", "add": "sum", "multiply": "prod"}[reduce]
    return scatter_reduce(x, dim, index, source, reduction, include_self=True)


@rule("scatter_add")
def scatter_add(x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter_reduce(x, dim, index, source, "sum", include_self=True)


@rule("scatter_reduce")
def scatter_reduce(x: Value, dim: int, index: Value, source: Value | float, how: str, *, include_self: bool) -> Value:
    if index.numel == 0:
        return x
    table, axis, index = with_axis(x), x.axis(dim), with_axis(index)
    updates = with_axis(source) if isinstance(source, Value) else full(index.shape, source, x.dtype)
    for at, size in enumerate(index.shape):
        updates = updates.slice(at, 0, size)
    places = to_elements(from_start(index, table.shape[axis]), axis)
    return reduced(places, table, updates, how, include_self=include_self).reshape(x.shape)


@rule("index_add")
def index_add(x: Value, dim: int, index: Value, source: Value, *, alpha: float) -> Value:
    if x.dtype == torch.bool:
        return index_reduce(x, dim, index, source, "sum", include_self=True) if alpha else x
    return index_reduce(x, dim, index, source * alpha, "sum", include_self=True)


@rule("index_copy")
def index_copy(x: Value, dim: int, index: Value, source: Value) -> Value:
    return index_reduce(x, dim, index, source, "replace", include_self=True)


@rule("index_reduce")
def index_reduce(x: Value, dim: int, index: Value, source: Value, how: str, *, include_self: bool) -> Value:
    table, axis = with_axis(x), x.axis(dim)
    shape = resized(table.shape, axis, index.numel)
    if with_axis(source).shape != shape or source.dtype != x.dtype:
        raise RuntimeError(
            f"{index.numel} indices need a source of {x.dtype} and shape {list(shape)}, "
            f"not one of {source.dtype} and shape {list(source.shape)}"
        )
    places = to_slices(from_start(_vector(index), table.shape[axis]), axis)
    return reduced(places, table, with_axis(source), how, include_self=include_self).reshape(x.shape)


@rule("index_fill")
def index_fill(x: Value, dim: int, index: Value, filling: Value | float) -> Value:
    table, axis = with_axis(x), x.axis(dim)
    size = table.shape[axis]
    marks = to_slices(flat(index), 0)(full([size], False, torch.bool), full([index.numel], True, torch.bool), "replace")
    marks = marks.reshape(resized((1,) * table.ndim, axis, size))
    return where(marks, x.like(filling).to(x.dtype), table).reshape(x.shape)


@rule("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    mask = mask.expand(x.shape)
    ranks = op("cumsum", flat(mask).to(torch.int64), axis=0).reshape(mask.shape)
    # The places that keep their elements read a spare one, as the source may be empty.
    return where(mask, gather(concat([full([1], 0, x.dtype), flat(source)], 0), where(mask, ranks, 0)), x)


def reduced(places: Scatter, x: Value, updates: Value, how: str, *, include_self: bool) -> Value:
    """`x` with `updates` made by `replace`, or by a reduction as `scatter_reduce` names it."""
    if how == "replace":
        return places(x, updates, how)
    if how not in _COMBINATIONS:
        raise RuntimeError(f"reduce argument must be either sum, prod, mean, amax or amin, got {how}")
    combine = _COMBINATIONS[how]
    if not include_self:
        x = places(x, full(updates.shape, neutral(combine, x.dtype), x.dtype), "replace")
    total = places(x, updates, combine)
    return mean_of(places, total, updates.shape, int(include_self)) if how == "mean" else total


def mean_of(places: Scatter, total: Value, shape: tuple[int, ...], others: int) -> Value:
    """`total` divided by the number of its terms: those of the updates of `shape` that reach it, and `others`."""
    # The narrow types cannot count far.
    wide = torch.promote_types(total.dtype, torch.float32 if total.dtype.is_floating_point else torch.int64)
    count = places(full(total.shape, others, wide), full(shape, 1, wide), "add").maximum(1)
    mean = total.to(wide) / count
    return (mean if wide.is_floating_point else where(mean * count > total.to(wide), mean - 1, mean)).to(total.dtype)


def neutral(combine: str, dtype: torch.dtype) -> float:
    """The number that leaves any other as it is."""
    if combine in ("add", "mul"):
        return int(combine == "mul")
    if dtype.is_floating_point:
        return math.inf if combine == "min" else -math.inf
    if dtype == torch.bool:
        return combine == "min"
    return torch.iinfo(dtype).max if combine == "min" else torch.iinfo(dtype).min


def _vector(index: Value) -> Value:
    check_integers(index, "the index")
    if index.ndim > 1:
        raise IndexError(f"Index is supposed to be a vector, but has shape {list(index.shape)}")
    return flat(index)
