"""Where tensors' elements are."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .poptorch_core import Error


@contextmanager
def unobserved() -> Iterator[None]:
    """Works on tensors as they are, unseen by any mode or subclass."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def check_dense(what: str, tensor: torch.Tensor) -> None:
    if tensor.is_meta:
        raise Error(f"{what} is on the meta device, and has no values; give it some")
    if not tensor.is_cpu:
        raise Error(f"{what} is on the device {tensor.device}; move it to the CPU")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Error(f"{what} is sparse, nested or quantised; give a dense tensor")


def check_unshared(tensors: Mapping[str, torch.Tensor], changed: Collection[str], cure: str) -> None:
    """Refuses a `changed` tensor that shares elements, since the program has a separate copy of each."""
    spans = sorted((tensor.data_ptr(), end_of(tensor), name) for name, tensor in tensors.items() if tensor.numel())
    reaching: list[tuple[int, str]] = []
    for start, end, name in spans:
        tensor = tensors[name]
        if name in changed and not tensor.is_contiguous() and torch.unique(_addresses(tensor)).numel() < tensor.numel():
            raise Error(f"`{name}` is changed, but its elements share memory with each other; clone it")
        reaching = [(other_end, other) for other_end, other in reaching if other_end > start]
        for _, other in reaching:
            if (name in changed or other in changed) and _overlap(tensor, tensors[other]):
                raise Error(f"`{other}` and `{name}` share memory, and one of them is changed; {cure}")
        reaching.append((end, name))


def end_of(tensor: torch.Tensor) -> int:
    """The address after the last of its elements, of which it must have one."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """For tensors whose spans overlap. The columns of one matrix do so, and yet share nothing."""
    if a.element_size() != b.element_size() or (a.is_contiguous() and b.is_contiguous()):
        return True
    return bool(torch.isin(_addresses(a), _addresses(b)).any())


def _addresses(tensor: torch.Tensor) -> torch.Tensor:
    every = torch.arange(tensor.data_ptr(), end_of(tensor), tensor.element_size(), device="cpu")
    return every.as_strided(tensor.shape, tensor.stride())
