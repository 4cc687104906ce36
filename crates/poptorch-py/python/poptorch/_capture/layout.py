"""The types and strides of results, from PyTorch's own kernels, which also check the arguments.

An operator is rehearsed on zeros where it can be. Its meta kernel is often Python that imports SymPy and Dynamo, which
takes seconds, and is less strict.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

#: Beyond this many elements, a rehearsal may cost more than the imports that it saves.
_REHEARSED_ELEMENTS = 1 << 25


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

    def unwritten(self) -> torch.Tensor:
        return torch.empty(self.extent, dtype=self.dtype, device="cpu").as_strided(*self[1:])

    def zeros(self) -> torch.Tensor:
        return torch.zeros(self.extent, dtype=self.dtype, device="cpu").as_strided(*self[1:])


class _Number(NamedTuple):
    """Keeps 1, 1.0 and True apart in the cache."""

    kind: type
    value: object


def results_of(
    func: OpOverload,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    layout_of: Callable[[torch.Tensor], Layout],
    may_rehearse: bool,
) -> tuple[Layout | None, ...]:
    """The layout of each result, or PyTorch's own error for these arguments."""

    def freeze(arg: Any) -> Any:
        if isinstance(arg, torch.Tensor):
            return layout_of(arg)
        if isinstance(arg, list | tuple):
            return tuple(map(freeze, arg))
        return _Number(type(arg), arg) if isinstance(arg, int | float) else arg

    frozen = freeze(args), tuple((key, freeze(arg)) for key, arg in kwargs.items())
    # A draw would advance the user's generator.
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    if may_rehearse and not is_random and (func.is_view or 0 < _extent(frozen) <= _REHEARSED_ELEMENTS):
        try:
            return _run(func, *frozen, Layout.unwritten if func.is_view else Layout.zeros)
        except RuntimeError as error:
            # The zeros are at fault, or the CPU lacks a kernel for this type.
            if not isinstance(error, NotImplementedError) and "ZeroDivisionError" not in str(error):
                raise
    return _run(func, *frozen, Layout.on_meta_device)


# A model repeats its layers.
@lru_cache(maxsize=4096)
def _run(
    func: OpOverload, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...], make: Callable[[Layout], torch.Tensor]
) -> tuple[Layout | None, ...]:
    settings = {key: _thaw(arg, make) for key, arg in kwargs}
    if any(each.name == "device" and each.kwarg_only for each in func._schema.arguments):
        settings["device"] = torch.device("meta" if make is Layout.on_meta_device else "cpu")
    if "pin_memory" in settings:
        settings["pin_memory"] = None
    results = func(*_thaw(args, make), **settings)
    results = results if isinstance(results, list | tuple) else [results]
    return tuple(Layout.of(result) if isinstance(result, torch.Tensor) else None for result in results)


def _extent(arg: Any) -> int:
    if isinstance(arg, Layout):
        return max(arg.extent, math.prod(arg.shape), 1)
    return sum(map(_extent, arg)) if isinstance(arg, tuple) else 0


def _thaw(arg: Any, make: Callable[[Layout], torch.Tensor]) -> Any:
    if isinstance(arg, Layout):
        return make(arg)
    if isinstance(arg, _Number):
        return arg.value
    return [_thaw(each, make) for each in arg] if isinstance(arg, tuple) else arg
