"""Hints for convolutions that may run side by side."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch

from .. import _core
from .._active import ACTIVE
from .._placement.strategies import require
from ..enums import MultiConvPlanType
from ..poptorch_core import Error
from .common import note, noted

_ATTRIBUTE = "multi_conv"


class MultiConv:
    """A context manager for independent convolutions. Its hints are kept with its ops, and change no result."""

    def __init__(self) -> None:
        self._hints: dict[str, object] = {"plan": "parallel"}
        #: The hints that were given for each convolution, by the setter's name.
        self._counts: dict[str, int] = {}
        self._stack, self._first_node = ExitStack(), 0

    def availableMemoryProportions(self, value: float | Sequence[float]) -> Self:
        """The share of a tile's memory that the convolutions, or each one, may use."""
        if not all(map(_is_share, _listed(value))):
            raise ValueError(f"Invalid available memory proportions {value!r}: each must be a number from 0 to 1")
        return self._for_each("availableMemoryProportions", "memory_proportion", value)

    def partialsTypes(self, value: torch.dtype | Sequence[torch.dtype]) -> Self:
        """The narrowest type that the partial sums of the convolutions, or of each one, may have."""
        if not all(each in (torch.float32, torch.float16) for each in _listed(value)):
            raise ValueError(f"Invalid partials types {value!r}: each must be torch.float or torch.half")
        return self._for_each("partialsTypes", "partials", value)

    def enableConvDithering(self, value: bool | Sequence[bool]) -> Self:
        """Lets the convolutions, or each one, start on another tile than the first."""
        if not all(isinstance(each, bool) for each in _listed(value)):
            raise ValueError(f"Invalid enableConvDithering value {value!r}: each must be a bool")
        return self._for_each("enableConvDithering", "dithering", value)

    def planType(self, value: MultiConvPlanType | None) -> Self:
        """Whether they share the tiles or take turns."""
        is_known = value is None or isinstance(value, MultiConvPlanType)
        require(is_known, f"Invalid plan type {value!r}: give a poptorch.MultiConvPlanType")
        self._hints["plan"] = "serial" if value == MultiConvPlanType.Serial else "parallel"
        return self

    def perConvReservedTiles(self, value: int) -> Self:
        """The tiles that are set aside for each."""
        require(isinstance(value, int) and value >= 0, f"the reserved tiles must be an int from 0 up, not {value!r}")
        self._hints["reserved_tiles"] = value
        return self

    def cycleBackOff(self, value: float) -> Self:
        """The share of its speed that each may give up, to leave tiles for the others."""
        require(_is_share(value), f"the cycle back-off must be a number from 0 to 1, not {value!r}")
        self._hints["cycle_back_off"] = value
        return self

    def _for_each(self, setter: str, key: str, value: object) -> Self:
        self._hints[key] = ", ".join(map(str, _listed(value)))
        self._counts.pop(setter, None)
        if isinstance(value, list | tuple):
            self._counts[setter] = len(value)
        return self

    def __enter__(self) -> None:
        if active := ACTIVE.get():
            if note(_ATTRIBUTE, "plan") is not None:
                raise Error("Nested poptorch.MultiConv is not supported; put all the convolutions into one")
            self._first_node = _core.node_count(active.builder)
            self._stack.enter_context(noted({_ATTRIBUTE: self._hints}))

    def __exit__(self, kind: object, *_: object) -> None:
        self._stack.close()
        active = ACTIVE.get()
        if active is None or kind is not None:
            return
        names = [name for name, _ in _core.ops_from(active.builder, self._first_node)]
        count = names.count("conv") + names.count("conv_transpose")
        for setter, given in self._counts.items():
            if given != count:
                raise Error(
                    f"MultiConv.{setter} has {given} values for {count} convolutions; give one, or one for each"
                )


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_share(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value <= 1
