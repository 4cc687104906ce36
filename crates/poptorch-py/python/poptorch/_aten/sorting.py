"""Sorting, order statistics, and searching in what is sorted."""

import math

import torch

from .._active import tracer
from .positions import flat, gather, gather_elements, numbered, with_axis
from .table import expected, rule
from .value import Value, full, op, ops, where, with_gradient_of

#: Up to this many, comparing with every candidate is faster than a search.
_FEW = 32


@rule("sort.default")
def sort(x: Value, dim: int, descending: bool) -> tuple[Value, Value]:
    return _picked(x, dim, _order(x, dim, descending=descending))


@rule("sort.stable")
def stable_sort(x: Value, *, stable: bool | None, dim: int, descending: bool) -> tuple[Value, Value]:
    return sort(x, dim, descending)


@rule("topk")
def topk(x: Value, k: int, dim: int, largest: bool, _is_sorted: bool) -> tuple[Value, Value]:
    if x.ndim == 0:
        return x, full([], 0, torch.int64)
    values, positions = ops("top_k", x, k=k, axis=dim, descending=largest)
    return values, positions


@rule("kthvalue")
def kthvalue(x: Value, k: int, dim: int, _keep: bool) -> tuple[Value, Value]:
    return _picked(x, dim, _order(x, dim).slice(x.axis(dim), k - 1, k))


@rule("median.dim")
def median_along(x: Value, dim: int, _keep: bool) -> tuple[Value, Value]:
    order, numbers = _order(x, dim), _count_numbers(x, dim)
    size = order.shape[x.axis(dim)]
    # A NaN is sorted last, and is the result if there is one.
    return _picked(x, dim, gather_elements(order, where(numbers < size, numbers, (size - 1) // 2), x.axis(dim)))


@rule("nanmedian.dim")
def nanmedian_along(x: Value, dim: int, _keep: bool) -> tuple[Value, Value]:
    return _picked(x, dim, gather_elements(_order(x, dim), (_count_numbers(x, dim) - 1) / 2, x.axis(dim)))


@rule("median.default")
def median(x: Value) -> Value:
    return _shared(x, median_along(flat(x), 0, False)[0]) if x.numel else _nothing(x)


@rule("nanmedian.default")
def nanmedian(x: Value) -> Value:
    return _shared(x, nanmedian_along(flat(x), 0, False)[0]) if x.numel else _nothing(x)


@rule("mode")
def mode(x: Value, dim: int, _keep: bool) -> tuple[Value, Value]:
    axis, order = x.axis(dim), _order(x, dim)
    values, positions = gather_elements(with_axis(x), order, axis), numbered(order, axis)
    is_start = values.ne(gather(values, flat(positions - 1), axis))
    lengths = positions - op("cummax", where(is_start, positions, 0), axis=axis)
    return _picked(x, dim, gather_elements(order, op("argmax", lengths, axis=axis, keep=True), axis))


@rule("searchsorted")
def searchsorted(
    ordered: Value, x: Value | float, *, out_int32: bool, right: bool, side: str | None, sorter: Value | None
) -> Value:
    if sorter is not None:
        ordered = gather_elements(ordered, sorter, -1)
    return bucketize(x, ordered, out_int32=out_int32, right=right or side == "right")


@rule("bucketize")
def bucketize(x: Value | float, boundaries: Value, *, out_int32: bool, right: bool) -> Value:
    x, boundaries = _comparable(x, boundaries)
    rows = flat(x) if boundaries.ndim == 1 else x
    return _search(boundaries, rows, after_equals=right).reshape(x.shape)


@rule("isin")
def isin(x: Value | float, candidates: Value | float, *, assume_unique: bool, invert: bool) -> Value:
    x, candidates = _comparable(x, candidates)
    if candidates.numel == 0:
        return full(x.shape, invert, torch.bool)
    candidates = flat(candidates)
    if candidates.numel <= _FEW:
        found = x.unsqueeze(-1).eq(candidates).to(torch.uint8).reduce("max", [-1]).to(torch.bool)
    else:
        # A NaN would mislead the search, and equals nothing.
        keys = where(candidates.eq(candidates), candidates, math.inf) if x.dtype.is_floating_point else candidates
        order = _order(candidates, 0)
        places = _search(gather(keys, order), flat(x), after_equals=False).minimum(candidates.numel - 1)
        found = gather(gather(candidates, order), places).reshape(x.shape).eq(x)
    return ~found if invert else found


def _order(x: Value, dim: int, *, descending: bool = False) -> Value:
    return op("argsort", with_axis(x), axis=x.axis(dim), descending=descending)


def _picked(x: Value, dim: int, positions: Value) -> tuple[Value, Value]:
    """The values at `positions` along `dim`, and those, in the shape of the operator's results."""
    shape = expected()[1]
    return gather_elements(with_axis(x), positions, x.axis(dim)).reshape(shape), positions.reshape(shape)


def _count_numbers(x: Value, dim: int) -> Value:
    """How many along `dim` are not NaN."""
    return with_axis(x.eq(x)).to(torch.int64).sum([dim], keep=True)


def _shared(x: Value, chosen: Value) -> Value:
    """`chosen`, whose gradient all the elements of `x` that equal it share."""
    if not x.varies:
        return chosen
    is_equal = x.eq(chosen)
    return with_gradient_of(chosen, where(is_equal, x, 0).sum() / is_equal.to(x.dtype).sum().maximum(1))


def _nothing(x: Value) -> Value:
    return full([], math.nan if x.dtype.is_floating_point else torch.iinfo(x.dtype).min, x.dtype)


def _comparable(x: Value | float, y: Value | float) -> tuple[Value, Value]:
    """Both in the type in which PyTorch compares them."""
    with tracer().paused():
        first, second = (
            torch.empty([0] * min(each.ndim, 1), dtype=each.dtype) if isinstance(each, Value) else each
            for each in (x, y)
        )
        dtype = tracer().device_type(torch.result_type(first, second))
    x, y = (each.detach().to(dtype) if isinstance(each, Value) else full([], each, dtype) for each in (x, y))
    return x, y


def _search(ordered: Value, x: Value, *, after_equals: bool) -> Value:
    """Where each of `x` belongs along the last axis of `ordered`, by bisection."""
    size = ordered.shape[-1]
    low, high = full(x.shape, 0, torch.int64), full(x.shape, size, torch.int64)
    for _ in range(size.bit_length()):
        # A search that has ended stays where it is.
        middle = op("shift_right", low + high, low.like(1))
        found = gather_elements(ordered, middle.minimum(size - 1), -1)
        is_before = found > x if after_equals else found >= x
        low, high = where(is_before, low, (middle + 1).minimum(high)), where(is_before, middle, high)
    return low
