"""Tables of rows that are looked up by number."""

import math

import torch

from .._active import tracer
from .positions import check_integers, counts, flat, from_start, gather, gather_elements, numbered, to_slices
from .table import known, rule
from .value import Value, concat, full, op, where, with_gradient_of

_SUM, _MEAN, _MAX = range(3)


@rule("embedding", is_checked=False)
def embedding(weight: Value, index: Value, padding: int, scales_by_frequency: bool, *_: bool) -> Value:
    if weight.ndim != 2:
        raise RuntimeError("'weight' must be 2-D")
    check_integers(index, "the indices of an embedding")
    rows = gather(weight, from_start(index, weight.shape[0]))
    if rows.varies and scales_by_frequency:
        frequencies = gather(counts(index, weight.shape[0]), index)
        rows = with_gradient_of(rows, rows / frequencies.to(rows.dtype).unsqueeze(-1))
    if rows.varies and padding >= 0:
        rows = where(index.eq(padding).unsqueeze(-1), rows.detach(), rows)
    return rows


@rule("embedding_dense_backward", is_checked=False)
def embedding_backward(slope: Value, index: Value, size: int, padding: int, scales_by_frequency: bool) -> Value:
    if scales_by_frequency:
        slope = slope / gather(counts(index, size), index).to(slope.dtype).unsqueeze(-1)
    if padding >= 0:
        slope = where(index.eq(padding).unsqueeze(-1), 0, slope)
    return to_slices(from_start(index, size), 0)(full([size, slope.shape[-1]], 0, slope.dtype), slope, "add")


@rule("embedding_renorm", is_checked=False)
def embedding_renorm(weight: Value, index: Value, limit: float, order: float) -> Value:
    check_integers(index, "the indices of an embedding")
    rows = gather(weight.detach(), flat(index))
    if order == math.inf:
        norms = abs(rows).reduce("max", [1], keep=True)
    else:
        norms = op("pow", op("pow", abs(rows), rows.like(order)).sum([1], keep=True), rows.like(1 / order))
    rows = where(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    return to_slices(flat(index), 0)(weight, rows, "replace")


@rule("one_hot", is_checked=False)
def one_hot(index: Value, classes: int) -> Value:
    check_integers(index, "the indices of `one_hot`")
    if classes == -1:
        elements = known(index, "`num_classes`, or else the indices,")
        with tracer().paused():
            classes = int(elements.max()) + 1
    if classes < 1:
        raise RuntimeError("Class values must be smaller than num_classes.")
    # Looking each index up checks it.
    checked = gather(op("iota", dtype=index.dtype, count=classes), from_start(index, classes))
    return op("one_hot", checked, classes=classes).to(torch.int64)


@rule("_embedding_bag", "_embedding_bag_forward_only", is_checked=False)
def embedding_bag(
    weight: Value,
    index: Value,
    offsets: Value,
    scales_by_frequency: bool,
    mode: int,
    _: bool,
    factors: Value | None,
    has_last_offset: bool,
    padding: int,
) -> tuple[Value, Value, Value, Value]:
    check_integers(offsets, "the offsets of an embedding bag")
    if index.ndim != 1 or offsets.ndim != 1 or offsets.numel < has_last_offset:
        raise RuntimeError("an embedding bag takes a vector of indices and one of offsets")
    if factors is not None and (mode != _SUM or factors.shape != index.shape or factors.dtype != weight.dtype):
        raise RuntimeError("per_sample_weights need mode='sum', the shape of the indices and the type of the weight")
    bags = _Bags(index, offsets, offsets.numel - has_last_offset, padding)
    rows, sizes = embedding(weight, index, -1, scales_by_frequency), bags.sizes()
    if mode == _MAX:
        winners = bags.winners(rows)
        result = gather_elements(_with_zeros(rows), winners, 0)
        sources = gather(_with_zeros(index), winners)
    else:
        result, sources = bags.pooled(rows, mode, factors), sizes
    return result, bags.owners.to(index.dtype), sizes.to(index.dtype), sources.to(index.dtype)


class _Bags:
    """The runs of `index` that start at `offsets`. What belongs to none of the first `count` goes to a spare one."""

    def __init__(self, index: Value, offsets: Value, count: int, padding: int) -> None:
        length, self.count = index.numel, count
        starts = counts(from_start(offsets, length + 1), length + 1).slice(0, 0, length)
        #: The bag of each index. There is none before the first offset, which is an error.
        self.owners = from_start(op("cumsum", starts, axis=0) - 1, count + 1).minimum(count)
        if count == 0:
            self.owners = full([length], 0, torch.int64)
        self.is_padding = index.eq(padding) if padding >= 0 else None
        self.targets = self.owners if self.is_padding is None else where(self.is_padding, count, self.owners)
        self.is_even = _are_even(offsets, count, length)

    def sizes(self) -> Value:
        return counts(self.targets, self.count + 1).slice(0, 0, self.count)

    def pooled(self, rows: Value, mode: int, factors: Value | None) -> Value:
        """The sum or the mean of each bag's rows."""
        rows = rows if factors is None else rows * factors.unsqueeze(1)
        if self.is_even:
            rows = rows if self.is_padding is None else where(self.is_padding.unsqueeze(1), 0, rows)
            total = rows.reshape([self.count, rows.shape[0] // self.count, rows.shape[1]]).sum([1])
        else:
            total = self._combined(rows, 0, "add").slice(0, 0, self.count)
        return total if mode == _SUM else total / self.sizes().maximum(1).to(rows.dtype).unsqueeze(1)

    def winners(self, rows: Value) -> Value:
        """For each bag and column, the first of the greatest rows; for an empty bag, the number of rows."""
        rows, length = rows.detach(), rows.shape[0]
        is_greatest = rows.eq(gather(self._combined(rows, -math.inf, "max"), self.targets)) | rows.ne(rows)
        return self._combined(where(is_greatest, numbered(rows, 0), length), length, "min").slice(0, 0, self.count)

    def _combined(self, rows: Value, start: float, combine: str) -> Value:
        return to_slices(self.targets, 0)(full([self.count + 1, rows.shape[1]], start, rows.dtype), rows, combine)


def _are_even(offsets: Value, count: int, length: int) -> bool:
    """Whether the bags are known to be equally long, as the rows of a matrix of indices are."""
    elements = offsets.known()
    if elements is None or count == 0 or length % count:
        return False
    with tracer().paused():
        return elements.tolist() == [at * (length // count) for at in range(offsets.numel)]


def _with_zeros(x: Value) -> Value:
    return concat([x, full([1, *x.shape[1:]], 0, x.dtype)], 0)
