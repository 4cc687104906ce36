"""Tensors that share memory and change in place, over a graph whose values never change."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from .._active import tracer
from .._aten.table import Unsupported
from .._aten.value import Value, iota, op, scalar
from ..poptorch_core import Error
from .layout import Layout


class Storage:
    """What a tensor and all its views hold at this point of the capture."""

    def __init__(self, value: Value, layout: Layout, refusal: str | None = None) -> None:
        self.value = self.first_value = value
        self.layout = layout
        #: Why it may not be written, if it may not.
        self.refusal = refusal


@dataclass(frozen=True)
class View:
    """One step from a tensor to a view of it."""

    read: Callable[[Value], Value]
    #: Gives the base's new value from the view's new one and the base's old one.
    write: Callable[[Value, Value], Value] | None = None

    def written(self, new: Value, base: Value) -> Value:
        if self.write is not None:
            return self.write(new, base)
        positions = self.read(iota(base.numel).reshape(base.shape)).reshape([new.numel])
        flat = op("scatter", base.reshape([base.numel]), positions, new.reshape([new.numel]), axis=0, combine="replace")
        return flat.reshape(base.shape)


class Alias:
    """One tensor's way into a storage: directly, or as a view of another's."""

    def __init__(self, storage: Storage, layout: Layout, parent: "tuple[Alias, View] | None" = None) -> None:
        self.storage, self.layout, self._parent = storage, layout, parent
        self._seen: tuple[Value, Value] | None = None

    def read(self) -> Value:
        if self._parent is None:
            return self.storage.value
        if self._seen is None or self._seen[0] is not self.storage.value:
            base, view = self._parent
            self._seen = self.storage.value, view.read(base.read())
        return self._seen[1]

    def write(self, new: Value) -> None:
        if self.storage.refusal is not None:
            raise Error(self.storage.refusal)
        if self._parent is None:
            self.storage.value = new
        else:
            base, view = self._parent
            base.write(view.written(new, base.read()))

    def viewed(self, view: View, layout: Layout) -> "Alias":
        alias = Alias(self.storage, layout, (self, view))
        # Now, so that its ops get this line of source and any error is raised here.
        alias.read()
        return alias

    def strided(self, shape: Sequence[int], strides: Sequence[int], offset: int | None) -> torch.Tensor:
        """`as_strided`, which sees the whole storage in the order of its strides."""
        whole = self.storage.layout
        layout = Layout(whole.dtype, tuple(shape), tuple(strides), self.layout.offset if offset is None else offset)
        order = sorted(range(len(whole.shape)), key=lambda axis: -whole.strides[axis])
        count = self.storage.value.numel
        if whole.extent - whole.offset != count or self.layout.dtype != whole.dtype:
            raise Unsupported("takes only a tensor whose memory has no gaps or overlaps; call `contiguous` first")
        is_outside = layout.offset < whole.offset or layout.extent > whole.extent or min(strides, default=0) < 0
        if all(shape) and is_outside:
            raise RuntimeError(f"as_strided: sizes {shape} and strides {strides} are out of bounds for the storage")

        def read(base: Value) -> Value:
            positions = scalar(layout.offset - whole.offset, torch.int64)
            for size, stride in zip(shape, strides, strict=True):
                positions = positions.unsqueeze(-1) + iota(size) * stride
            return op("gather", base.permute(order).reshape([count]), positions, axis=0)

        root = Alias(self.storage, whole)
        if self.storage.value.varies and not (self.read().varies and torch.is_grad_enabled()):
            root = root.viewed(tracer().detached, whole)
        return tracer().tensor_for(root.viewed(View(read), layout))
