"""Follows the blocks of one capture, tags their ops, and checks them against the strategy."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count, groupby
from typing import TYPE_CHECKING, NamedTuple

from .. import _core
from .._active import ACTIVE
from ..enums import AutoStage
from ..poptorch_core import Error
from .strategies import ParallelPhasedExecution, PipelinedExecution, ShardedExecution, require

if TYPE_CHECKING:
    from .._capture.tracer import Tracer
    from ..options import Options

#: The attribute under which an op keeps its `Place`.
_ATTRIBUTE = "placement"
_MOST_IPUS = 64

_RECORDER: ContextVar["Recorder | None"] = ContextVar("recorder", default=None)


class Place(NamedTuple):
    block: str | None
    stage: int
    ipu: int
    phase: int | None


#: Where the ops in front of the first block go.
_START = Place(None, 0, 0, None)


@contextmanager
def capturing(tracer: "Tracer", options: "Options") -> Iterator[None]:
    """Records the blocks that the model enters, and checks them at the end."""
    recorder = Recorder(tracer, options)
    token = _RECORDER.set(recorder)
    try:
        yield
    finally:
        _RECORDER.reset(token)
    recorder.finish()


def recorder() -> "Recorder | None":
    """That of the capture which is under way, if any."""
    found = _RECORDER.get()
    return found if found is not None and found.tracer is ACTIVE.get() else None


class Recorder:
    def __init__(self, tracer: "Tracer", options: "Options") -> None:
        self.tracer, self._options, self._strategy = tracer, options, options._strategy
        #: The places of the `with` blocks that are open.
        self._scopes: list[Place] = []
        self._current: Place | None = _START
        self._first_node = _core.node_count(tracer.builder)
        #: Each place that has had ops, in order.
        self._used: list[Place] = []
        self._known: dict[str, Place] = {}
        self._auto_ids = count()
        self._ids_of_owners: dict[object, str] = {}

    def restart_ids(self) -> None:
        self._auto_ids = count()

    def id_of(self, owner: object) -> str:
        """An automatic id, which stays the same however often `owner` is called."""
        if owner not in self._ids_of_owners:
            self._ids_of_owners[owner] = str(next(self._auto_ids))
        return self._ids_of_owners[owner]

    def begin(self, user_id: str | None, ipu_id: int | None) -> Place:
        """Starts a block that lasts until the next does."""
        self._end_run()
        place = self._place(str(next(self._auto_ids)) if user_id is None else user_id, ipu_id)
        self._move_to(place)
        return place

    def open(self, user_id: str | None, ipu_id: int | None) -> None:
        self._scopes.append(self.begin(user_id, ipu_id))

    def close(self) -> None:
        self._end_run()
        self._scopes.pop()
        self._move_to(self._scopes[-1] if self._scopes else None)

    def _end_run(self) -> None:
        """Accounts for the ops that were added since the last change of place."""
        self.tracer.region.require_inline("it holds a Block")
        ops = _core.ops_from(self.tracer.builder, self._first_node)
        self._first_node = _core.node_count(self.tracer.builder)
        if ops and self._current is None:
            where = ops[0][1]
            raise Error(f"No active Block for the op at {where}; once one is used, put every op in one", location=where)
        if ops and self._current is not None:
            self._used.append(self._current)

    def _place(self, block: str, ipu_id: int | None) -> Place:
        strategy = self._strategy
        if strategy._auto_stage is None:
            given = strategy.stage(block)._ipu
            ipu_id = ipu_id if given is None else given
            _, stage, phase = strategy._places[block]
        elif block in self._known:
            stage, phase = self._known[block].stage, None
        elif strategy._auto_stage == AutoStage.SameAsIpu:
            cure = "give it an `ipu_id`, or choose another strategy"
            require(ipu_id is not None, f"under AutoStage.SameAsIpu no IPU was specified for block {block!r}; {cure}")
            stage, phase = ipu_id or 0, None
        else:
            stage, phase = len(self._known) + (_START in self._used), None
        if ipu_id is None:
            ipu_id = self._known[block].ipu if block in self._known else stage
        if isinstance(strategy, ParallelPhasedExecution) and ipu_id % 2 != (phase or 0) % 2:
            raise Error(
                f"block {block!r} of phase {phase} is on IPU {ipu_id}, but under ParallelPhasedExecution "
                "even phases must run on even IPUs and odd phases on odd IPUs"
            )
        self._known[block] = Place(block, stage, ipu_id, phase)
        return self._known[block]

    def _move_to(self, place: Place | None) -> None:
        for key in _notes(self._current):
            self.tracer.builder.clear_attribute(_ATTRIBUTE, key)
        for key, note in _notes(place).items():
            self.tracer.builder.set_attribute(_ATTRIBUTE, key, note)
        self._current = place

    def finish(self) -> None:
        if not self._known:
            return
        self._end_run()
        self._move_to(None)
        ipus = 1 + max((place.ipu for place in self._used), default=0)
        if ipus == 1:
            return
        if isinstance(self._strategy, PipelinedExecution) and not isinstance(self._strategy, ShardedExecution):
            self._check_depth(len(list(groupby(place.ipu for place in self._used))))
        self._check_count(ipus * self._options.replication_factor)

    def _check_depth(self, stages: int) -> None:
        if self.tracer.is_training:
            name, given = "Training.gradientAccumulation", self._options.Training.gradient_accumulation
            needed, note = 2 * stages - 1, f", which is {stages} forward and {stages - 1} more backward,"
        else:
            name, given, needed, note = "deviceIterations", self._options.device_iterations, stages, ""
        if given < needed:
            raise Error(
                f"poptorch.Options().{name} must be greater than or equal to the number of pipeline stages ({needed})"
                f"{note} but is {given}; raise it, or use poptorch.ShardedExecution"
            )

    def _check_count(self, ipus: int) -> None:
        if ipus > _MOST_IPUS:
            raise Error(f"Too many IPUs requested ({ipus}); a process may have {_MOST_IPUS}")
        reserved = 1 << (ipus - 1).bit_length()
        if reserved != ipus and not self._options.auto_round_num_ipus:
            raise Error(
                f"the model uses {ipus} IPUs, but must reserve a minimum of {reserved}, as they come in powers of two; "
                "use that many, or call options.autoRoundNumIPUs(True)"
            )


def _notes(place: Place | None) -> dict[str, str]:
    if place is None or place is _START:
        return {}
    return {key: str(value) for key, value in place._asdict().items() if value is not None}
