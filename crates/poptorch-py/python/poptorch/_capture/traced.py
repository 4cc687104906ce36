"""The tensors that a model sees while it is captured."""

import math
from typing import Any

import torch
from torch.utils._mode_utils import no_dispatch

from .._active import tracer
from .alias import Alias
from .callers import batch_counter

_CPU = torch.device("cpu")


class Traced(torch.Tensor):
    """A tensor with a type and a shape but no elements."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    alias: Alias
    #: What identifies the capture that made it.
    capture: object

    @staticmethod
    def __new__(cls, alias: Alias, capture: object) -> "Traced":
        dtype, shape, strides, offset = alias.layout
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=_CPU)
        tensor.alias, tensor.capture = alias, capture
        return tensor

    def __init__(self, *_: object) -> None:
        """Python also calls this on the result of `torch.Tensor(x)`."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return tracer().dispatcher.dispatch(func, args, kwargs or {})

    def become(self, alias: Alias) -> None:
        """Takes another shape, and perhaps another storage and type, as `unsqueeze_`, `out=` and `.data =` need."""
        was_of_type, self.alias = self.alias.layout.dtype == alias.layout.dtype, alias
        if not was_of_type:
            with torch._C.DisableTorchFunction(), no_dispatch():
                self.data = Traced(alias, self.capture)
            return
        was_meta = torch._C._meta_in_tls_dispatch_include()
        with no_dispatch():
            torch._C._set_meta_in_tls_dispatch_include(True)
            try:
                self.as_strided_([0], [1], 0).resize_(alias.layout.extent).as_strided_(*alias.layout[1:])
            finally:
                torch._C._set_meta_in_tls_dispatch_include(was_meta)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"tensor(..., device='ipu:0', size={self.alias.layout.shape}, dtype={self.alias.layout.dtype})"

    # PyTorch calls the rest with its dispatcher switched off, and would read memory that is not there.

    def _elements(self) -> torch.Tensor:
        return tracer().elements_of(tracer().read(self))

    def _converted(self, convert: Any) -> Any:
        elements = self._elements()
        with tracer().paused():
            return convert(elements)

    def __float__(self) -> float:
        return math.nan if self is batch_counter() else float(self._converted(float))

    def __int__(self) -> int:
        return int(self._converted(int))

    def __index__(self) -> int:
        return int(self._converted(torch.Tensor.__index__))

    def __bool__(self) -> bool:
        return bool(self._converted(bool))

    def tolist(self) -> Any:
        return self._converted(torch.Tensor.tolist)

    def numpy(self, *, force: bool = False) -> Any:
        return read_only(self._converted(torch.Tensor.numpy))

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._converted(lambda elements: elements.__reduce_ex__(protocol))


def read_only(array: Any) -> Any:
    """A NumPy array of a tensor's elements is a copy here, so a write to it would be lost."""
    array.flags.writeable = False
    return array
