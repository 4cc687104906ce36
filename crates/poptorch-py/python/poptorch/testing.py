"""Help with comparing a compiled model's results with eager PyTorch's."""

from collections.abc import Mapping

import torch

__all__ = ["allclose"]


def allclose(ref: object, other: object) -> bool:
    """Whether two results agree, through nested tuples, lists and dicts.

    Tensors are compared by `torch.allclose` in their common type, since the device narrows 64-bit types. Anything else
    must be equal.
    """
    if isinstance(ref, torch.Tensor):
        return isinstance(other, torch.Tensor) and _tensors_agree(ref, other)
    if isinstance(ref, Mapping):
        has_same_keys = isinstance(other, Mapping) and ref.keys() == other.keys()
        return has_same_keys and isinstance(other, Mapping) and all(allclose(ref[key], other[key]) for key in ref)
    if isinstance(ref, tuple | list):
        kind = tuple if isinstance(ref, tuple) else list
        return isinstance(other, kind) and len(ref) == len(other) and all(map(allclose, ref, other))
    return not isinstance(other, torch.Tensor) and bool(ref == other)


def _tensors_agree(ref: torch.Tensor, other: torch.Tensor) -> bool:
    sizes = zip(reversed(ref.shape), reversed(other.shape), strict=False)
    can_broadcast = all(a == b or 1 in (a, b) for a, b in sizes)
    dtype = torch.promote_types(ref.dtype, other.dtype)
    return can_broadcast and torch.allclose(other.to(dtype), ref.to(dtype))
