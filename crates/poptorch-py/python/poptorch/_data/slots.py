"""How an item crosses between processes: its tensors in a slot of shared memory, and the rest as a pickle."""

import io
import mmap
import os
import pickle
import tempfile
from typing import Any, BinaryIO

import torch

#: Tensors start on a cache line.
_ALIGNMENT = 64


def anonymous_file() -> BinaryIO:
    """A file with no name, so that nothing is left of it however its processes end."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("poptorch-data"), "w+b")
    return tempfile.TemporaryFile()


class Packed(pickle.Pickler):
    """An item, taken apart."""

    def __init__(self, item: object) -> None:
        stream = io.BytesIO()
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._tensors: list[tuple[int, torch.Tensor]] = []
        #: The bytes of shared memory that it needs.
        self.size = 0
        self.dump(item)
        self.skeleton = stream.getvalue()

    def persistent_id(self, obj: Any) -> object:
        if type(obj) is not torch.Tensor or obj.layout is not torch.strided or obj.is_nested or obj.is_quantized:
            return None
        if not obj.is_cpu or obj.numel() == 0:
            return None
        offset = self.size
        self._tensors.append((offset, obj))
        self.size += -(-obj.nbytes // _ALIGNMENT) * _ALIGNMENT
        return offset, obj.dtype, obj.shape, obj.requires_grad

    def write(self, memory: mmap.mmap) -> None:
        for offset, tensor in self._tensors:
            _view(memory, offset, tensor.dtype, tensor.shape).copy_(tensor.detach())


class Unpacker(pickle.Unpickler):
    """Puts an item together. Its tensors are views that keep `memory` alive, or else copies."""

    def __init__(self, skeleton: bytes, memory: memoryview, *, copies: bool) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._memory, self._copies = memory, copies

    def persistent_load(self, pid: Any) -> torch.Tensor:
        offset, dtype, shape, requires_grad = pid
        view = _view(self._memory, offset, dtype, shape)
        return (view.clone() if self._copies else view).requires_grad_(requires_grad)


def _view(memory: mmap.mmap | memoryview, offset: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype, count=shape.numel(), offset=offset).view(shape)
