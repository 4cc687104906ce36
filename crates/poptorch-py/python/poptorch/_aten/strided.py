"""Operators that see a tensor's memory, and not only its elements."""

from collections.abc import Sequence

import torch

from .._active import tracer
from .._capture.layout import Layout
from .table import Unsupported, decomposition


@decomposition("as_strided", "prims::as_strided", is_checked=False)
def as_strided(x: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> torch.Tensor:
    return tracer().alias_of(x).strided(size, stride, offset)


@decomposition("as_strided_copy", is_checked=False)
def as_strided_copy(x: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> torch.Tensor:
    return as_strided(x, size, stride, offset).clone(memory_format=torch.contiguous_format)


@decomposition("as_strided_scatter", "prims::as_strided_scatter", is_checked=False)
def as_strided_scatter(
    x: torch.Tensor, new: torch.Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None
) -> torch.Tensor:
    if new.shape != tuple(size):
        raise RuntimeError(f"expected src to have a size equal to the slice of self: {list(new.shape)}, {list(size)}")
    if tracer().operand(x).varies:
        raise Unsupported("has a wrong gradient in PyTorch itself; assign to a slice or a view of a clone")
    # The offset counts from the start of the memory, so all of that is copied.
    alias = tracer().alias_of(x)
    whole = alias.storage.layout
    memory = tracer().wrap(tracer().operand(alias.strided(whole.shape, whole.strides, whole.offset)), whole)
    as_strided(memory, size, stride, alias.layout.offset if offset is None else offset).copy_(new)
    return as_strided(memory, *alias.layout[1:])


@decomposition("resize_", "resize_as_", is_checked=False)
def resize_(x: torch.Tensor, size: Sequence[int] | torch.Tensor) -> torch.Tensor:
    """Reads the same memory in a new shape. What it must grow by is zeros."""
    shape = tuple(size.shape if isinstance(size, torch.Tensor) else size)
    if min(shape, default=0) < 0:
        raise RuntimeError(f"Trying to create tensor with negative dimension: {list(shape)}")
    if shape == x.shape:
        return x
    # The module of the traced tensors imports this table.
    from .._capture.traced import Traced

    if not isinstance(x, Traced):
        raise Unsupported("cannot reshape a parameter or a buffer in place; assign a new tensor to a name")
    wanted, alias = Layout.dense(x.dtype, shape), tracer().alias_of(x)
    room = max(alias.storage.layout.extent - alias.layout.offset, 0)
    if wanted.extent <= room:
        resized = as_strided(x, shape, wanted.strides, None)
    else:
        resized = torch.cat([as_strided(x, [room], [1], None), x.new_zeros(wanted.extent - room)]).view(shape)
    x.become(tracer().alias_of(resized))
    return x


@decomposition("resize", "resize_as", is_checked=False)
def resize(x: torch.Tensor, size: Sequence[int] | torch.Tensor) -> torch.Tensor:
    return resize_(x.clone(), size)
