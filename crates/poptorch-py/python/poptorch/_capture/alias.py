"""Tensors that share memory and change in place, over a graph whose values never change."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from .._active import tracer
from .._aten.table import Unsupported
from .._aten.value import Value, iota, op, scalar, with_gradient_of
from ..poptorch_core import Error
from .layout import Layout
from .region import Region


class Storage:
    """What a tensor and all its views hold at this point of the capture."""

    def __init__(self, value: Value, layout: Layout, refusal: str | None = None) -> None:
        self.value = self.first_value = value
        self.layout = layout
        #: Why it may not be written, if it may not.
        self.refusal = refusal
        self.region = tracer().region

    def read(self) -> Value:
        value = self.value
        for region in tracer().region.within(self.region):
            value = region.seen(self, value)
        return value

    def write(self, new: Value) -> None:
        for region in tracer().region.within(self.region):
            new = region.kept(self, new)
        self.value = new


@dataclass(frozen=True)
class View:
    """One step from a tensor to a view of it."""

    read: Callable[[Value], Value]
    #: Gives the base's new value from the view's new one and the base's old one.
    write: Callable[[Value, Value], Value] | None = None
    #: Whether its layout says where in the storage its elements are, which it cannot if that depends on the data.
    has_strides: bool = True
    #: Whether it shares no gradient with its base, so that what is written to it keeps its own.
    is_detached: bool = False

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
        self.region = tracer().region
        self._has_strides: bool = parent is None or (parent[0]._has_strides and parent[1].has_strides)
        self._seen: tuple[Value, Value, Region] | None = None
        #: For a detached view, what was last written to it.
        self._history: Storage | None = None

    def read(self) -> Value:
        if self._parent is None:
            return self.storage.read()
        region = tracer().region
        if self._seen is None or self._seen[0] is not self.storage.value or self._seen[2] is not region:
            base, view = self._parent
            value = view.read(base.read())
            if self._history is not None and self._history.value.varies:
                value = with_gradient_of(value, self._history.read())
            self._seen = self.storage.value, value, region
        return self._seen[1]

    def write(self, new: Value) -> None:
        if self.storage.refusal is not None:
            raise Error(self.storage.refusal)
        if self._parent is None:
            self.storage.write(new)
        else:
            base, view = self._parent
            base.write(view.written(new, base.read()))
            if self._history is not None:
                self._history.write(new)
                self._seen = None

    def viewed(self, view: View, layout: Layout) -> "Alias":
        alias = Alias(self.storage, layout, (self, view))
        # Now, so that its ops get this line of source and any error is raised here.
        value = alias.read()
        if view.is_detached:
            alias._history = Storage(value, layout)
        return alias

    def frozen(self) -> "Alias":
        """The same tensor, while no gradient flows to it."""
        return Alias(self.storage, self.layout, (self, tracer().detached))

    def with_history(self, old: Value) -> "Alias":
        """A tensor in the same memory, whose gradient flows as if it were `old`."""
        alias = self.viewed(tracer().detached, self.layout)
        if old.varies:
            alias._history, alias._seen = Storage(old.to(self.layout.dtype), self.layout), None
        return alias

    @property
    def is_view(self) -> bool:
        return self._parent is not None

    def has_memory_of(self, other: "Alias") -> bool:
        is_same = self.storage is other.storage and self.layout == other.layout
        return is_same and self._has_strides and other._has_strides

    def strided(self, shape: Sequence[int], strides: Sequence[int], offset: int | None) -> torch.Tensor:
        """`as_strided`, which sees the whole storage in the order of its strides."""
        whole = self.storage.layout
        layout = Layout(whole.dtype, tuple(shape), tuple(strides), self.layout.offset if offset is None else offset)
        own = self.layout
        # Where it can, it views this tensor, whose gradient may not be that of the storage.
        is_within = (
            own.offset <= layout.offset and layout.extent <= own.extent and own[:3] == Layout.dense(*own[:2])[:3]
        )
        if is_within:
            whole, layout = own, layout._replace(dtype=own.dtype)
        order = sorted(range(len(whole.shape)), key=lambda axis: -whole.strides[axis])
        count = math.prod(whole.shape)
        if whole.extent - whole.offset != count or self.layout.dtype != whole.dtype or not self._has_strides:
            raise Unsupported("takes only a tensor whose memory has no gaps or overlaps; call `contiguous` first")
        is_outside = layout.offset < whole.offset or layout.extent > whole.extent or min(strides, default=0) < 0
        if all(shape) and is_outside:
            raise RuntimeError(
                f"as_strided: sizes {shape}, strides {strides} and offset {layout.offset} are out of bounds for the "
                "storage; of an argument that is a slice, only its own elements are there, so pass the whole tensor"
            )

        def read(base: Value) -> Value:
            positions = scalar(layout.offset - whole.offset, torch.int64)
            for size, stride in zip(shape, strides, strict=True):
                positions = positions.unsqueeze(-1) + iota(size) * stride
            return op("gather", base.permute(order).reshape([count]), positions, axis=0)

        root = self if is_within else Alias(self.storage, whole)
        if root.read().varies and not (self.read().varies and torch.is_grad_enabled()):
            root = root.viewed(tracer().detached, whole)
        return tracer().tensor_for(root.viewed(View(read), layout))
