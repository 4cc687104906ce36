"""Reading and writing by tensors in square brackets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .._active import tracer
from .positions import first_true, flat, gather, required, resized, to_slices
from .table import Unsupported, borrow, rule
from .value import Value, constant, iota, where

Indices = Sequence[Value | None]

_MASKS = (torch.bool, torch.uint8)

borrow("_unsafe_masked_index", "_unsafe_masked_index_put_accumulate")


# PyTorch's meta kernels cannot take a mask, so the arguments are checked here.
@rule("index.Tensor", "_unsafe_index", is_checked=False)
def index(x: Value, indices: Indices) -> Value:
    places = _Places.of(x, _by_axis(x, indices))
    return gather(places.table, places.rows, places.axis)


@rule("index_put", "_unsafe_index_put", "_index_put_impl", is_checked=False)
def index_put(x: Value, indices: Indices, values: Value, accumulate: bool, *_: bool) -> Value:
    if values.dtype != x.dtype and values.ndim and not tracer().has_poptorch_types:
        raise RuntimeError(f"Index put requires the source and destination dtypes match, got {values.dtype}, {x.dtype}")
    values, given = values.to(x.dtype), _by_axis(x, indices)
    (axis, mask), *others = given.items()
    if mask.dtype == torch.bool and not others:
        return _put_masked(x, axis, mask, values, accumulate)
    return _Places.of(x, given).put(values, accumulate)


@dataclass(frozen=True)
class _Places:
    """The places that some indices name, as `rows` along one `axis` of a `table`."""

    #: The tensor with its indexed axes side by side, and the order of axes that makes it so.
    permuted: Value
    order: list[int]
    table: Value
    axis: int
    rows: Value

    @classmethod
    def of(cls, x: Value, given: dict[int, Value]) -> "_Places":
        indices = {first + at: each for first, index in given.items() for at, each in enumerate(_as_integers(index))}
        axes, order = list(indices), list(range(x.ndim))
        if axes[-1] - axes[0] >= len(axes):
            order = axes + [axis for axis in order if axis not in indices]
        permuted, first = x.permute(order), order.index(axes[0])
        sizes = [x.shape[axis] for axis in axes]
        table = permuted.reshape([*permuted.shape[:first], math.prod(sizes), *permuted.shape[first + len(axes) :]])
        return cls(permuted, order, table, first, _rows(list(indices.values()), sizes))

    def put(self, values: Value, accumulate: bool) -> Value:
        shape = resized(self.table.shape, self.axis, *self.rows.shape)
        updates = _aligned(values, shape).expand(shape)
        table = to_slices(self.rows, self.axis)(self.table, updates, "add" if accumulate else "replace")
        return table.reshape(self.permuted.shape).permute(sorted(range(len(self.order)), key=self.order.__getitem__))


def _by_axis(x: Value, indices: Indices) -> dict[int, Value]:
    """Each index and mask, by the first axis that it applies to."""
    given, axis = {}, 0
    for each in indices:
        if each is not None and each.dtype in _MASKS:
            if each.shape != x.shape[axis : axis + each.ndim]:
                raise IndexError(
                    f"The shape of the mask {list(each.shape)} does not match the shape of the indexed tensor "
                    f"{list(x.shape)} at index {axis}"
                )
            if each.ndim == 0:
                raise Unsupported("cannot take a mask with no axes; use `torch.where`")
            given[axis] = each.to(torch.bool)
            axis += each.ndim - 1
        elif each is not None:
            if each.dtype not in (torch.int32, torch.int64):
                raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
            given[axis] = each
        axis += 1
    if axis > x.ndim:
        raise IndexError(f"too many indices for tensor of dimension {x.ndim} (got {axis})")
    if not given:
        raise IndexError("at least one index must be provided")
    return given


def _as_integers(index: Value) -> list[Value]:
    if index.dtype != torch.bool:
        return [index]
    mask = index.known()
    if mask is None:
        raise Unsupported(
            "cannot select by a boolean mask that depends on the data, as shapes are static; "
            "keep the shape with `torch.where` or `masked_fill`"
        )
    with tracer().paused():
        return [constant(positions) for positions in mask.nonzero(as_tuple=True)]


def _rows(indices: list[Value], sizes: list[int]) -> Value:
    """One index into the axes of `sizes` when they are merged."""
    if len(indices) == 1:
        return indices[0]
    for at in range(1, max(index.ndim for index in indices) + 1):
        if len({index.shape[-at] for index in indices if index.ndim >= at} - {1}) > 1:
            shapes = ", ".join(str(list(index.shape)) for index in indices)
            raise IndexError(f"shape mismatch: indexing tensors could not be broadcast together with shapes {shapes}")
    # Looking each index up checks it against its own axis, so none can reach into another row.
    starts = [gather(iota(sizes[at]) * math.prod(sizes[at + 1 :]), index) for at, index in enumerate(indices)]
    return sum(starts[1:], starts[0])


def _aligned(values: Value, shape: tuple[int, ...]) -> Value:
    """`values` with the rank of `shape`, to which they must broadcast."""
    sizes = ((1,) * len(shape) + values.shape)[values.ndim :]
    if math.prod(sizes) != values.numel or any(size not in (1, goal) for size, goal in zip(sizes, shape, strict=True)):
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to indexing result of "
            f"shape {list(shape)}"
        )
    return values.reshape(sizes)


def _put_masked(x: Value, axis: int, mask: Value, values: Value, accumulate: bool) -> Value:
    """`x[mask] = values`. Either all places take the same, or the shape of `values` says how many there are."""
    before, after = x.shape[:axis], x.shape[axis + mask.ndim :]
    count = values.shape[-len(after) - 1] if values.ndim > len(after) else 1
    values = _aligned(values, (*before, count, *after))
    if count == 1:
        values = values.reshape(resized(values.shape, axis, *[1] * mask.ndim))
        if accumulate:
            values = x | values if x.dtype == torch.bool else x + values
        return where(mask.reshape(mask.shape + (1,) * len(after)), values, x)
    if count > mask.numel:
        raise RuntimeError(f"shape mismatch: {count} values cannot be assigned through a mask of {mask.numel} elements")
    table, is_matched = x.reshape([*before, mask.numel, *after]), mask.to(torch.int64).sum().eq(count)
    if count == 0:
        # There is no update whose index could stop the step.
        return gather(x.unsqueeze(0), required(is_matched, constant(0), 1))
    rows = required(is_matched, first_true(flat(mask), count), mask.numel)
    return _Places(x, list(range(x.ndim)), table, axis, rows).put(values, accumulate)
