"""Operators whose result shares its operand's memory, and copies."""

from collections.abc import Sequence
from typing import Any

import torch

from .._active import tracer
from .table import decomposition, expected, inverse, rule
from .value import Value, concat, iota, op, with_gradient_of


@rule("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias")
def view(x: Value, *_: object) -> Value:
    return x.reshape(expected()[1])


@inverse("view.default", "_reshape_alias", "squeeze", "unsqueeze", "alias")
def unview(new: Value, base: Value, *_: object) -> Value:
    return new.reshape(base.shape)


@rule("view.dtype")
def view_as_type(x: Value, _: torch.dtype) -> Value:
    dtype = expected()[0]
    return x if dtype == x.dtype else op("bit_cast", x.detach(), dtype=dtype)


@inverse("view.dtype")
def unview_as_type(new: Value, base: Value, _: torch.dtype) -> Value:
    return new if new.dtype == base.dtype else op("bit_cast", new.detach(), dtype=base.dtype)


@rule("detach")
def detach(x: Value) -> Value:
    return x.detach()


@inverse("detach")
def write_unseen(new: Value, base: Value) -> Value:
    return with_gradient_of(new, base)


@rule("expand")
def expand(x: Value, _: Sequence[int], *, implicit: bool) -> Value:
    return x.expand(expected()[1])


@rule("permute")
def permute(x: Value, dims: Sequence[int]) -> Value:
    return x.permute(dims)


@inverse("permute")
def unpermute(new: Value, base: Value, dims: Sequence[int]) -> Value:
    return new.permute(sorted(range(base.ndim), key=lambda axis: base.axis(dims[axis])))


@rule("transpose.int", "t")
def transpose(x: Value, first: int = 0, second: int = -1) -> Value:
    swapped = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return x.permute([swapped.get(axis, axis) for axis in range(x.ndim)])


@inverse("transpose.int", "t")
def untranspose(new: Value, _: Value, *dims: int) -> Value:
    return transpose(new, *dims)


@rule("slice.Tensor")
def slice_(x: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    return x.slice(dim, start, end, step)


@inverse("slice.Tensor")
def unslice(new: Value, base: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    start, end, step = slice(start, end, step).indices(base.shape[dim])
    if step != 1:
        return op("scatter", base, iota(new.shape[dim]) * step + start, new, axis=dim, combine="replace")
    parts = [base.slice(dim, None, start), new, base.slice(dim, max(start, end))]
    return concat([part for part in parts if part.shape[dim]] or [base], dim)


@rule("select.int")
def select(x: Value, dim: int, index: int) -> Value:
    return x.select(dim, index)


@inverse("select.int")
def unselect(new: Value, base: Value, dim: int, index: int) -> Value:
    at = index % base.shape[dim]
    return unslice(new.unsqueeze(base.axis(dim)), base, dim, at, at + 1, 1)


@decomposition("split_with_sizes", "unsafe_split_with_sizes")
def split_with_sizes(x: torch.Tensor, sizes: Sequence[int], dim: int) -> list[torch.Tensor]:
    return [x.narrow(dim, sum(sizes[:at]), size) for at, size in enumerate(sizes)]


@decomposition("split.Tensor", "unsafe_split.Tensor")
def split(x: torch.Tensor, size: int, dim: int) -> list[torch.Tensor]:
    length = x.shape[dim]
    return [x.narrow(dim, start, min(size, length - start)) for start in range(0, max(length, 1), max(size, 1))]


@decomposition("unbind.int")
def unbind(x: torch.Tensor, dim: int) -> list[torch.Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@decomposition("as_strided", is_checked=False)
def as_strided(x: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> torch.Tensor:
    return tracer().alias_of(x).strided(size, stride, offset)


@rule("clone", "_to_copy", "lift_fresh_copy", "prims::convert_element_type")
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


@rule("cat")
def cat(parts: Sequence[Value], dim: int) -> Value:
    dtype, shape = expected()
    # An empty vector goes with tensors of any rank.
    return concat([part.to(dtype) for part in parts if part.ndim == len(shape)], dim)


@rule("stack")
def stack(parts: Sequence[Value], dim: int) -> Value:
    return concat([part.to(expected()[0]).unsqueeze(dim) for part in parts], dim)
