"""Matrix products by groups of rows whose sizes depend on the data, as in a mixture of experts."""

import torch

from .layer_operands import common_type, require
from .positions import check_integers, gather, required, to_slices
from .products import bmm, matmul
from .table import rule
from .value import Value, concat, full, iota, op, where


@rule("_grouped_mm", "transformers::grouped_mm_fallback", is_checked=False)
def grouped_mm(
    a: Value, b: Value, ends: Value | None, bias: Value | None = None, out_dtype: torch.dtype | None = None
) -> Value:
    """`ends` cuts the rows of a 2D `a`, the columns of a 2D `b`, or if both are 2D the axis that they share."""
    shapes = f"{list(a.shape)} and {list(b.shape)}"
    require({a.ndim, b.ndim} <= {2, 3} and a.shape[-1] == b.shape[-2], f"grouped_mm cannot multiply {shapes}")
    require((ends is None) == (a.ndim == b.ndim == 3), "grouped_mm takes offsets if, and only if, an operand is 2D")
    require(bias is None, "grouped_mm takes no bias; add it to the result")
    dtype = common_type(a, b)
    if ends is None:
        return bmm(a, b).to(out_dtype or dtype)
    check_integers(ends, "the offsets")
    fits = ends.ndim == 1 and all(x.shape[0] == ends.numel for x in (a, b) if x.ndim == 3)
    require(fits and ends.numel, f"grouped_mm needs an offset for each group of {shapes}, but got {list(ends.shape)}")
    if b.ndim == 3:
        product = _by_rows(a, b, ends)
    elif a.ndim == 3:
        product = _by_rows(_turned(b), _turned(a), ends).permute([1, 0])
    else:
        blocks = _Blocks(ends, b.shape[0])
        parts = matmul(_turned(blocks.split(_turned(a))), blocks.split(b))
        product = to_slices(blocks.groups, 0)(full([ends.numel, *parts.shape[1:]], 0, dtype), parts, "add")
    return product.to(out_dtype or dtype)


def _by_rows(rows: Value, matrices: Value, ends: Value) -> Value:
    blocks = _Blocks(ends, rows.shape[0])
    return blocks.join(matmul(blocks.split(rows), gather(matrices, blocks.groups)))


class _Blocks:
    """Pads each group to whole blocks of the mean group's size, so that fewer than two blocks a group always do."""

    def __init__(self, ends: Value, rows: int) -> None:
        self._rows, self._ends = rows, ends.to(torch.int64)
        self._size = max(-(-rows // ends.numel), 1)
        starts = concat([full([1], 0, torch.int64), self._ends], 0).slice(0, 0, -1)
        lengths = self._ends - starts
        self._is_valid = (lengths.reduce("min") >= 0) & (self._ends.select(0, -1) <= rows)
        needed = (lengths + (self._size - 1)) / self._size
        block_ends = op("cumsum", needed, axis=0)
        #: How far the padding moves each group's rows.
        self._shifts = (block_ends - needed) * self._size - starts
        count = max((rows + ends.numel * (self._size - 1)) // self._size, 1)
        #: The group of each block.
        self.groups = _groups_of(count, block_ends)

    def split(self, x: Value) -> Value:
        """From `[rows, width]` to `[blocks, size, width]`."""
        places = iota(self.groups.numel * self._size).reshape([self.groups.numel, self._size])
        rows = places - gather(self._shifts, self.groups).unsqueeze(1)
        rows = where(rows < gather(self._ends, self.groups).unsqueeze(1), rows, self._rows)
        return gather(_with_zero_row(x), required(self._is_valid, rows, self._rows + 1))

    def join(self, blocks: Value) -> Value:
        """Undoes `split`. Rows after the last group are zeros."""
        count, rows = self.groups.numel * self._size, iota(self._rows)
        places = rows + gather(self._shifts, _groups_of(self._rows, self._ends))
        padded = _with_zero_row(blocks.reshape([count, blocks.shape[2]]))
        return gather(padded, where(rows < self._ends.select(0, -1), places, count))


def _groups_of(count: int, ends: Value) -> Value:
    """The group of each of `count` positions, and the last group for those beyond it."""
    return (ends <= iota(count).unsqueeze(1)).to(torch.int64).sum([1]).minimum(ends.numel - 1)


def _with_zero_row(x: Value) -> Value:
    return concat([x, full([1, x.shape[1]], 0, x.dtype)], 0)


def _turned(x: Value) -> Value:
    return x.movedim(-1, -2)
