"""The tensors that `Options.anchorTensor` asks for."""

from collections.abc import Sequence

import torch

from .._capture.tracer import poptorch_type
from .._core import Session
from .._memory import unobserved
from ..enums import OutputMode
from ..poptorch_core import Error
from .batching import Batching
from .capture import Recipe

_UPDATED = "UpdatedVar___"


class Anchors:
    """Most are outputs of the session.

    With accumulation or replicas the update is a program of its own, so new values are read from the state instead.
    """

    def __init__(self, recipe: Recipe, changed_state: set[str]) -> None:
        options, batching = recipe.options, Batching.of(recipe.options)
        micro_batches = batching.accumulation * batching.replicas * options.Distributed.numProcesses
        is_update_apart = recipe.trained is not None and micro_batches > 1
        #: Those that are outputs, as the session takes them.
        self.native: list[tuple[str, str, tuple[str, int] | None]] = []
        self._outputs: list[str] = []
        self._updated: dict[str, tuple[str, torch.dtype, torch.Size]] = {}
        self._replicas = batching.replicas
        for short, (long, mode, period) in options._anchors.items():
            if is_update_apart and long.startswith(_UPDATED):
                name = long.removeprefix(_UPDATED)
                self._check(recipe, changed_state, name, options.output_mode if mode is None else mode)
                tensor = recipe.model.state()[name]
                self._updated[short] = name, poptorch_type(tensor.dtype), tensor.shape
            else:
                self.native.append((f"anchor {short}", long, None if mode is None else (mode.name, period)))
                self._outputs.append(short)

    def collect(self, outputs: Sequence[torch.Tensor], session: Session) -> dict[str, torch.Tensor]:
        """All of them by their short names, after a run that gave `outputs` for those in `native`."""
        found = dict(zip(self._outputs, outputs, strict=True))
        for short, (name, dtype, shape) in self._updated.items():
            with unobserved():
                new = torch.empty(shape, dtype=dtype, device="cpu")
                session.read_weights({name: new})
                # As any output, it is there once for each replica, and has no 64-bit integers.
                new = torch.cat([new.reshape(shape or [1])] * self._replicas) if self._replicas > 1 else new
                found[short] = _narrowed(name, new) if dtype == torch.int64 else new
        return found

    def _check(self, recipe: Recipe, changed_state: set[str], name: str, mode: OutputMode) -> None:
        anchor = f"`{_UPDATED}{name}`"
        if name not in changed_state:
            raise Error(f"{anchor} names nothing that a call updates; choose from `getTensorNames()`")
        if mode not in (OutputMode.Default, OutputMode.Final):
            raise Error(
                f"with gradient accumulation or replicas, {anchor} is known only at the end of a call, and not for "
                f"OutputMode.{mode.name}; give `anchorTensor` OutputMode.Final"
            )
        if self._replicas > 1 and name not in (recipe.trained or ()):
            raise Error(f"{anchor} cannot be anchored, as each replica has its own; return a clone from `forward`")


def _narrowed(name: str, wide: torch.Tensor) -> torch.Tensor:
    if not torch.equal(wide.int(), wide):
        raise Error(f"`{_UPDATED}{name}` has a value that does not fit in int32; read the buffer from the module")
    return wide.int()
