"""The types and strides of results, from PyTorch's own meta kernels, which also check the arguments."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from .._aten.table import REHEARSED

#: Beyond this many elements, a rehearsal may cost more than the imports that it saves.
_REHEARSED_ELEMENTS = 1 << 24


class Layout(NamedTuple):
    """What a tensor says of itself. Strides decide only which operators give views."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @classmethod
    def dense(cls, dtype: torch.dtype, shape: Sequence[int]) -> "Layout":
        sizes = [max(size, 1) for size in shape]
        return cls(dtype, tuple(shape), tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))))

    @property
    def extent(self) -> int:
        """How many elements its storage must have."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + (last + 1 if all(self.shape) else 0)

    def on_meta_device(self) -> torch.Tensor:
        storage = torch.empty(self.extent, dtype=self.dtype, device="meta")
        return storage.as_strided(self.shape, self.strides, self.offset)

    def zeros(self) -> torch.Tensor:
        return torch.zeros(self.extent, dtype=self.dtype, device="cpu").as_strided(*self[1:])


class _Number(NamedTuple):
    """Keeps 1, 1.0 and True apart in the cache."""

    kind: type
    value: object


def results_of(
    func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], layout_of: Callable[[torch.Tensor], Layout]
) -> tuple[Layout | None, ...]:
    """The layout of each result, or PyTorch's own error for these arguments."""

    def freeze(arg: Any) -> Any:
        if isinstance(arg, torch.Tensor):
            return layout_of(arg)
        if isinstance(arg, list | tuple):
            return tuple(map(freeze, arg))
        return _Number(type(arg), arg) if isinstance(arg, int | float) else arg

    return _run(func, freeze(args), tuple((key, freeze(arg)) for key, arg in kwargs.items()))


# A model repeats its layers, and many meta kernels are slow Python.
@lru_cache(maxsize=4096)
def _run(func: OpOverload, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> tuple[Layout | None, ...]:
    is_rehearsed = func._schema.name.removeprefix("aten::") in REHEARSED and _extent(args) <= _REHEARSED_ELEMENTS
    make = Layout.zeros if is_rehearsed else Layout.on_meta_device
    settings = {key: _thaw(arg, make) for key, arg in kwargs}
    if any(each.name == "device" and each.kwarg_only for each in func._schema.arguments):
        settings["device"] = torch.device("meta")
    if "pin_memory" in settings:
        settings["pin_memory"] = None
    results = func(*_thaw(args, make), **settings)
    results = results if isinstance(results, list | tuple) else [results]
    return tuple(Layout.of(result) if isinstance(result, torch.Tensor) else None for result in results)


def _extent(arg: Any) -> int:
    if isinstance(arg, Layout):
        return max(arg.extent, math.prod(arg.shape))
    return sum(map(_extent, arg)) if isinstance(arg, tuple) else 0


def _thaw(arg: Any, make: Callable[[Layout], torch.Tensor]) -> Any:
    if isinstance(arg, Layout):
        return make(arg)
    if isinstance(arg, _Number):
        return arg.value
    return [_thaw(each, make) for each in arg] if isinstance(arg, tuple) else arg
