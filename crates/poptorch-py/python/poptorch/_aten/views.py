"""Operators whose result shares its operand's memory, and copies."""

from collections.abc import Sequence
from typing import Any

import torch

from .._active import tracer
from .table import decomposition, expected, inverse, known, rule, value
from .value import Value, concat, iota, op, with_gradient_of

_RESHAPING_PRIMS = "prims::collapse_view", "prims::split_dim", "prims::squeeze", "prims::view_of"


@rule("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", *_RESHAPING_PRIMS)
@rule("view_copy.default", "_reshape_copy", "_reshape_alias_copy", "squeeze_copy", "unsqueeze_copy", "alias_copy")
@rule("prims::reshape", "prims::collapse")
def view(x: Value, *_: object) -> Value:
    return x.reshape(expected()[1])


@inverse("view.default", "_reshape_alias", "squeeze", "unsqueeze", "alias", *_RESHAPING_PRIMS)
def unview(new: Value, base: Value, *_: object) -> Value:
    return new.reshape(base.shape)


@rule("view.dtype", "view_copy.dtype")
def view_as_type(x: Value, _: torch.dtype) -> Value:
    dtype = expected()[0]
    return x.detach() if dtype == x.dtype else op("bit_cast", x.detach(), dtype=dtype)


@inverse("view.dtype")
def unview_as_type(new: Value, base: Value, _: torch.dtype) -> Value:
    return with_gradient_of(new if new.dtype == base.dtype else op("bit_cast", new.detach(), dtype=base.dtype), base)


@decomposition("detach", is_checked=False)
def detach(x: torch.Tensor) -> torch.Tensor:
    alias = tracer().alias_of(x)
    return tracer().tensor_for(alias.viewed(tracer().detached, alias.layout))


@rule("detach_copy")
def detach_copy(x: Value) -> Value:
    return x.detach()


@rule("expand", "expand_copy")
def expand(x: Value, _: Sequence[int], *, implicit: bool) -> Value:
    return x.expand(expected()[1])


@rule("prims::broadcast_in_dim")
def broadcast_in_dim(x: Value, shape: Sequence[int], dims: Sequence[int]) -> Value:
    sizes = dict(zip(dims, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]).expand(shape)


@rule("permute", "permute_copy", "prims::transpose")
def permute(x: Value, dims: Sequence[int]) -> Value:
    return x.permute(dims)


@inverse("permute", "prims::transpose")
def unpermute(new: Value, base: Value, dims: Sequence[int]) -> Value:
    return new.permute(sorted(range(base.ndim), key=lambda axis: base.axis(dims[axis])))


@rule("transpose.int", "t", "transpose_copy", "t_copy")
def transpose(x: Value, first: int = 0, second: int = -1) -> Value:
    swapped = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return x.permute([swapped.get(axis, axis) for axis in range(x.ndim)])


@inverse("transpose.int", "t")
def untranspose(new: Value, _: Value, *dims: int) -> Value:
    return transpose(new, *dims)


@rule("slice.Tensor", "slice_copy")
def slice_(x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    return x.slice(dim, start, end, step)


@inverse("slice.Tensor")
def unslice(new: Value, base: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    start, end, step = slice(start, end, step).indices(base.shape[dim])
    if step != 1:
        return op("scatter", base, iota(new.shape[dim]) * step + start, new, axis=dim, combine="replace")
    parts = [base.slice(dim, None, start), new, base.slice(dim, max(start, end))]
    return concat([part for part in parts if part.shape[dim]] or [base], dim)


@rule("slice_scatter")
def slice_scatter(x: Value, new: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    return unslice(_fitted(new, x.slice(dim, start, end, step)), x, dim, start, end, step)


@rule("select.int", "select_copy")
def select(x: Value, dim: int, index: int) -> Value:
    return x.select(dim, index)


@inverse("select.int")
def unselect(new: Value, base: Value, dim: int, index: int) -> Value:
    at = index % base.shape[dim]
    return unslice(new.unsqueeze(base.axis(dim)), base, dim, at, at + 1, 1)


@rule("select_scatter")
def select_scatter(x: Value, new: Value, dim: int, index: int) -> Value:
    if not -x.shape[dim] <= index < x.shape[dim]:
        raise IndexError(f"index {index} out of range for tensor of size {list(x.shape)} at dimension {dim}")
    return unselect(_fitted(new, x.select(dim, index)), x, dim, index)


@rule("diagonal.default", "diagonal_copy")
def diagonal(x: Value, offset: int, first: int, second: int) -> Value:
    matrices, _, span = _diagonal_of(x, offset, first, second)
    return _merged(matrices).slice(-1, *span)


@inverse("diagonal.default")
def undiagonal(new: Value, base: Value, offset: int, first: int, second: int) -> Value:
    matrices, order, span = _diagonal_of(base, offset, first, second)
    return unpermute(unslice(new, _merged(matrices), -1, *span).reshape(matrices.shape), base, order)


@rule("diagonal_scatter")
def diagonal_scatter(x: Value, new: Value, offset: int, first: int, second: int) -> Value:
    return undiagonal(_fitted(new, diagonal(x, offset, first, second)), x, offset, first, second)


@rule("unfold", "unfold_copy")
def unfold(x: Value, dim: int, size: int, step: int) -> Value:
    if size == 0 or x.ndim == 0:
        return x.reshape([x.numel]).slice(0, 0, size).reshape(expected()[1])
    return op("unfold", x, axis=dim, size=size, step=step)


@decomposition("narrow_copy")
def narrow_copy(x: torch.Tensor, dim: int, start: int, length: int) -> torch.Tensor:
    return x.narrow(dim, start, length)


@decomposition("split_with_sizes", "unsafe_split_with_sizes", "split_with_sizes_copy")
def split_with_sizes(x: torch.Tensor, sizes: Sequence[int], dim: int) -> list[torch.Tensor]:
    return [x.narrow(dim, sum(sizes[:at]), size) for at, size in enumerate(sizes)]


@decomposition("split.Tensor", "unsafe_split.Tensor", "split_copy")
def split(x: torch.Tensor, size: int, dim: int) -> list[torch.Tensor]:
    length = x.shape[dim]
    return [x.narrow(dim, start, min(size, length - start)) for start in range(0, max(length, 1), max(size, 1))]


@decomposition("tensor_split.tensor_indices_or_sections", is_checked=False)
def tensor_split(x: torch.Tensor, cuts: torch.Tensor, dim: int) -> list[torch.Tensor]:
    elements = known(value(cuts), "the places to split at")
    with tracer().paused():
        numbers = elements.tolist()
    return list(x.tensor_split(numbers, dim))


@decomposition("unbind.int", "unbind_copy")
def unbind(x: torch.Tensor, dim: int) -> list[torch.Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@decomposition("prims::copy_to", is_checked=False)
def copy_to(x: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return x.copy_(source)


@rule("clone", "_to_copy", "lift_fresh_copy", "_lazy_clone")
@rule("prims::clone", "prims::convert_element_type", "prims::copy_strided")
def clone(x: Value, *_: Any) -> Value:
    return x


@decomposition("lift_fresh", is_checked=False)
def lift_fresh(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@rule("copy")
def copy(x: Value, source: Value | float, *_: bool) -> Value:
    source = x.like(source)
    # An assignment may have more axes than its target, if they are of size 1.
    return source.reshape(source.shape[max(source.ndim - x.ndim, 0) :]).to(x.dtype).expand(x.shape)


@rule("cat", "prims::cat")
def cat(parts: Sequence[Value], dim: int) -> Value:
    dtype, shape = expected()
    # An empty vector goes with tensors of any rank.
    return concat([part.to(dtype) for part in parts if part.ndim == len(shape)], dim)


@rule("stack")
def stack(parts: Sequence[Value], dim: int) -> Value:
    return concat([part.to(expected()[0]).unsqueeze(dim) for part in parts], dim)


def _fitted(new: Value, part: Value) -> Value:
    """`new`, which is to take the place of `part`."""
    if new.shape != part.shape:
        raise RuntimeError(
            f"expected src to have a size equal to the slice of self. src size = {list(new.shape)}, "
            f"slice size = {list(part.shape)}"
        )
    return new.to(part.dtype)


def _diagonal_of(x: Value, offset: int, first: int, second: int) -> tuple[Value, list[int], tuple[int, int, int]]:
    """`x` with two axes moved last, the order that does so, and a diagonal as a slice of those two merged."""
    last = [x.axis(first), x.axis(second)]
    order = [axis for axis in range(x.ndim) if axis not in last] + last
    rows, columns = x.shape[first], x.shape[second]
    start, count = max(offset, -offset * columns), max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    return x.permute(order), order, (start, start + count * (columns + 1), columns + 1)


def _merged(matrices: Value) -> Value:
    return matrices.reshape([*matrices.shape[:-2], matrices.shape[-2] * matrices.shape[-1]])
