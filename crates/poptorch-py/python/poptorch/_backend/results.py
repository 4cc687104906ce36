"""How each of a graph's results is made from the program's outputs and the graph's arguments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._capture.layout import Layout


class Fixed(NamedTuple):
    """A result that is no tensor, such as a size."""

    value: Any

    def make(self, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> Any:
        return self.value


class Computed(NamedTuple):
    """One of the program's outputs, perhaps with its axes in another order."""

    output: int
    order: tuple[int, ...] | None

    def make(self, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return outputs[self.output] if self.order is None else outputs[self.output].permute(self.order)


class Shared(NamedTuple):
    """An argument, given by its position, or a tensor that several results share; or a view of either."""

    base: Computed | int
    layout: Layout | None
    varies: bool

    def make(self, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        base: torch.Tensor = args[self.base] if isinstance(self.base, int) else self.base.make(args, outputs)
        if base.requires_grad and not self.varies:
            base = base.detach()
        if self.layout is None:
            return base
        dtype, shape, strides, offset = self.layout
        base = base if base.dtype == dtype else base.view(dtype)
        return base.as_strided(shape, strides, base.storage_offset() + offset)


Result = Fixed | Computed | Shared
