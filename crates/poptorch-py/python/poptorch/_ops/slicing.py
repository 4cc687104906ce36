"""Slices of a fixed size whose start is a tensor."""

import torch

from .._active import ACTIVE
from .._capture.subscript import position, window
from ..poptorch_core import Error
from .common import check_integers, check_tensors


def dynamic_slice(tensor: torch.Tensor, dim: int, start: torch.Tensor, size: int, step: int) -> torch.Tensor:
    """A copy of every `step`th of the `size` elements from `start` along `dim`. They must all be there."""
    check_tensors("dynamic_slice", tensor=tensor, start=start)
    check_integers("dynamic_slice", dim=dim, size=size, step=step)
    if step <= 0 or size < 0:
        raise Error(f"poptorch.dynamic_slice needs a step above 0 and a size from 0 up, not {step} and {size}")
    return _window(tensor, dim, start, size, step).clone()


def dynamic_update(input: torch.Tensor, src: torch.Tensor, dim: int, start: torch.Tensor, size: int) -> torch.Tensor:
    """A copy of `input` with `src` in place of the `size` elements from `start` along `dim`."""
    check_tensors("dynamic_update", input=input, src=src, start=start)
    check_integers("dynamic_update", dim=dim, size=size)
    if input.ndim != src.ndim:
        raise Error(f"`input` and `src` must have the same dimensionality, not {input.ndim} and {src.ndim}")
    if input.dtype != src.dtype:
        raise Error(f"`input` and `src` must have the same dtype, not {input.dtype} and {src.dtype}")
    updated = input.clone()
    target = _window(updated, dim, start, size, 1)
    if target.shape != src.shape:
        raise Error(f"`src` has shape {list(src.shape)}, but must have that of the slice, {list(target.shape)}")
    target.copy_(src)
    return updated


def _window(x: torch.Tensor, dim: int, start: torch.Tensor, size: int, step: int) -> torch.Tensor:
    if active := ACTIVE.get():
        active.begin_operator()
        return window(x, dim, position(start), size, step)
    span = x.narrow(dim, start.__index__(), size and (size - 1) // step * step + 1)
    return span[(slice(None),) * (dim % x.ndim) + (slice(None, None, step),)]
