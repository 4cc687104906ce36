"""Stages, phases and execution strategies: which blocks run where, and in what order."""

from collections.abc import Sequence
from typing import Self

from ..enums import AutoStage, Liveness


def require(holds: bool, message: str) -> None:
    """An assertion that `python -O` keeps, as scripts catch these."""
    if not holds:
        raise AssertionError(message)


def check_ipu(ipu: object) -> None:
    require(isinstance(ipu, int) and ipu >= 0, f"an IPU's id must be an int from 0 up, not {ipu!r}")


class Stage:
    """Blocks that run together on one IPU."""

    def __init__(self, *block_ids: str) -> None:
        require(all(isinstance(each, str) for each in block_ids), f"Block IDs must be strings, not {block_ids}")
        self._blocks = block_ids
        self._ipu: int | None = None

    @property
    def blocks(self) -> tuple[str, ...]:
        """The ids of its blocks."""
        return self._blocks

    def ipu(self, ipu: int) -> Self:
        """Puts the stage on this IPU, whatever its blocks say."""
        check_ipu(ipu)
        self._ipu = ipu
        return self

    def __repr__(self) -> str:
        return f"Stage({', '.join(map(repr, self._blocks))})" + ("" if self._ipu is None else f".ipu({self._ipu})")


class Phase:
    """Stages that run side by side. Block ids, given in their place, form one stage."""

    def __init__(self, *stages_or_block_ids: Stage | str) -> None:
        stages = tuple(each for each in stages_or_block_ids if isinstance(each, Stage))
        ids = [each for each in stages_or_block_ids if isinstance(each, str)]
        is_uniform = len(stages_or_block_ids) in (len(stages), len(ids))
        require(is_uniform, f"a Phase takes either Stages or block IDs, not {stages_or_block_ids}")
        self.stages = (Stage(*ids),) if ids else stages

    def stage(self, idx: int) -> Stage:
        """Its stage number `idx`."""
        return self.stages[idx]

    def ipus(self, *ipus: int) -> Self:
        """Gives each of its stages an IPU."""
        require(len(ipus) == len(self.stages), f"the Phase has {len(self.stages)} stages but got {len(ipus)} IPUs")
        for stage, ipu in zip(self.stages, ipus, strict=True):
            stage.ipu(ipu)
        return self

    def __repr__(self) -> str:
        return f"Phase({', '.join(map(repr, self.stages))})"


class ExecutionStrategy:
    """What `Options.setExecutionStrategy` takes."""

    def __init__(self) -> None:
        #: How stages are numbered, if none is listed.
        self._auto_stage: AutoStage | None = None
        #: For each block: its stage, that stage's number, and its phase's.
        self._places: dict[str, tuple[Stage, int, int | None]] = {}

    def stage(self, block_id: str) -> Stage:
        """The stage that a block was listed in."""
        require(block_id in self._places, f"Unknown Block {block_id!r}; the strategy lists {list(self._places)}")
        return self._places[block_id][0]

    def _settings(self) -> dict[str, object]:
        """The compiler's options that stand for it."""
        return {}

    def _add(self, stage: Stage, number: int, phase: int | None = None) -> None:
        for block in stage.blocks:
            require(block not in self._places, f"block {block!r} is associated with more than one stage")
            self._places[block] = stage, number, phase


class PipelinedExecution(ExecutionStrategy):
    """Stages work on different micro-batches at once.

    It takes one `AutoStage`, or the stages in order, each a `Stage`, a block id or a list of those.
    """

    def __init__(self, *args: AutoStage | Stage | str | Sequence[str]) -> None:
        super().__init__()
        if not args:
            self._auto_stage = AutoStage.SameAsIpu
        for number, arg in enumerate(args):
            if isinstance(arg, AutoStage) and len(args) == 1:
                self._auto_stage = arg
            elif isinstance(arg, Stage):
                self._add(arg, number)
            else:
                self._add(Stage(*_as_list(arg)), number)

    def _settings(self) -> dict[str, object]:
        return {"execution_mode": "Pipelined"}

    def __repr__(self) -> str:
        stages = {number: repr(stage) for stage, number, _ in self._places.values()}.values()
        listed = ", ".join(stages) if self._auto_stage is None else f"AutoStage.{self._auto_stage.name}"
        return f"{type(self).__name__}({listed})"


class ShardedExecution(PipelinedExecution):
    """One stage runs at a time. It takes what `PipelinedExecution` does."""

    def _settings(self) -> dict[str, object]:
        return {"execution_mode": "Sharded"}


class PhasedExecution(ExecutionStrategy):
    """Phases take turns on the IPUs, and their tensors wait in other memory."""

    def __init__(self, *phases: Phase | Stage | str | Sequence[Stage] | Sequence[str]) -> None:
        super().__init__()
        self._phases = [each if isinstance(each, Phase) else Phase(*_as_list(each)) for each in phases]
        self._has_separate_backward_phase = False
        self._liveness = Liveness.AlwaysLive
        for number, phase in enumerate(self._phases):
            for position, stage in enumerate(phase.stages):
                self._add(stage, self._stage_number(number, position), number)

    def phase(self, phase: int) -> Phase:
        """Its phase of this number."""
        is_known = isinstance(phase, int) and 0 <= phase < len(self._phases)
        require(is_known, f"there is no phase {phase!r}, as the strategy has {len(self._phases)}")
        return self._phases[phase]

    def useSeparateBackwardPhase(self, use: bool = True) -> Self:
        """Starts the backward pass in a phase of its own, not in the forward pass's last."""
        require(isinstance(use, bool), f"`use` must be a bool, not {use!r}")
        self._has_separate_backward_phase = use
        return self

    def _settings(self) -> dict[str, object]:
        return {
            "execution_mode": "Phased",
            "serial_phases_execution": not isinstance(self, ParallelPhasedExecution),
            "separate_backward_phase": self._has_separate_backward_phase,
            "tensors_liveness": self._liveness.name,
        }

    def _stage_number(self, phase: int, position: int) -> int:
        return position

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._phases))})"


class SerialPhasedExecution(PhasedExecution):
    """All phases run on one group of IPUs."""

    def setTensorsLiveness(self, liveness: Liveness) -> Self:
        """Says when tensors leave the chip."""
        require(isinstance(liveness, Liveness), f"`liveness` must be a poptorch.Liveness, not {liveness!r}")
        self._liveness = liveness
        return self


class ParallelPhasedExecution(PhasedExecution):
    """Even phases run on even IPUs and odd ones on odd, so one group loads while the other computes."""

    def sendTensorsOffChipAfterFwd(self, off_chip: bool = True) -> Self:
        """Moves the forward pass's tensors off the chip before the backward pass."""
        require(isinstance(off_chip, bool), f"`off_chip` must be a bool, not {off_chip!r}")
        self._liveness = Liveness.OffChipAfterFwd if off_chip else Liveness.AlwaysLive
        return self

    def _stage_number(self, phase: int, position: int) -> int:
        return 2 * position + phase % 2


def _as_list(arg: object) -> list:  # type: ignore[type-arg]
    return list(arg) if isinstance(arg, list | tuple) else [arg]
