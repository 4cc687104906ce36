"""Hints that an input or an output may be copied while the IPU computes."""

from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.utils._pytree import tree_map

from .. import _core
from .._active import ACTIVE
from .._aten.value import Value
from .._placement.strategies import PipelinedExecution, ShardedExecution, require
from ..enums import OutputMode, OverlapMode
from ..poptorch_core import Error
from .common import check_tensors, marked

if TYPE_CHECKING:
    from .._capture.tracer import Tracer
    from ..options import Options


class _Hint(NamedTuple):
    side: str
    mode: OverlapMode
    operand: Value
    result: Value


_HINTS: "WeakKeyDictionary[Tracer, list[_Hint]]" = WeakKeyDictionary()


def set_overlap_for_input(input_tensors: Any, mode: OverlapMode) -> Any:
    """Marks inputs of the model, in any nesting. Only what it returns may be used."""
    return _mark("input", input_tensors, mode)


def set_overlap_for_output(output_tensors: Any, mode: OverlapMode) -> Any:
    """Marks outputs of the model, in any nesting. What it returns must be returned as it is."""
    return _mark("output", output_tensors, mode)


def _mark(side: str, tensors: Any, mode: OverlapMode) -> Any:
    require(isinstance(mode, OverlapMode), f"`mode` must be a poptorch.OverlapMode, not {mode!r}")

    def mark(x: torch.Tensor) -> torch.Tensor:
        check_tensors(f"set_overlap_for_{side}", **{f"{side}_tensors": x})
        result = marked(x, "overlap", **{side: mode.value})
        if active := ACTIVE.get():
            active.region.require_inline("it marks an overlap")
            _HINTS.setdefault(active, []).append(_Hint(side, mode, active.read(x), active.read(result)))
        return result

    return tree_map(mark, tensors)


def check_overlap(tracer: "Tracer", options: "Options", inputs: list[Value], outputs: list[Value]) -> None:
    """Checks the hints of a model that took `inputs` and returned `outputs`."""
    hints, returned = _HINTS.pop(tracer, []), [each.id for each in outputs]
    for side, mode, operand, result in hints:
        function = f"poptorch.set_overlap_for_{side}"
        if side == "input":
            if operand.id not in [each.id for each in inputs]:
                raise Error(f"{function} was given something that is not a tensor input to the model; call it first")
            if _core.read_count(tracer.builder, operand.id) > 1 or operand.id in returned:
                raise Error(f"{function} must be the only op applied to an input; use only what it returns")
        elif result.id not in returned:
            raise Error(f"{function} gave something that is not a tensor output of the model; call it last")
        elif sum(id in (operand.id, result.id) for id in returned) > 1 or _is_marked_twice(operand, hints):
            raise Error(f"{function} cannot be used with a tensor that is returned twice; return it once")
        if mode != OverlapMode.NoOverlap:
            _check_options(function, side, options, tracer.is_training)


def _is_marked_twice(operand: Value, hints: list[_Hint]) -> bool:
    return sum(hint.side == "output" and hint.operand.id == operand.id for hint in hints) > 1


def _check_options(function: str, side: str, options: "Options", is_training: bool) -> None:
    if isinstance(options._strategy, PipelinedExecution) and not isinstance(options._strategy, ShardedExecution):
        raise Error(
            "Overlapped IO is not supported with poptorch.PipelinedExecution, which is the default; "
            "call options.setExecutionStrategy(poptorch.ShardedExecution())"
        )
    if not options._io_tiles:
        raise Error(f"No IO tiles allocated for {function}; call options.TensorLocations.numIOTiles(32)")
    mode = options.output_mode
    if mode == OutputMode.Default:
        mode = OutputMode.Final if is_training else OutputMode.All
    if side == "output" and mode not in (OutputMode.All, OutputMode.Sum):
        raise Error(f"Unsupported output mode for {function}: it is {mode.name}, but must be All or Sum")
