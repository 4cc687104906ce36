"""Compiles a model when it is first called, and runs it."""

import threading
import time
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _core, _optim
from .._active import ACTIVE
from .._optim.custody import custody_of
from .._options.groups import MEAN_STRATEGY
from ..options import Options
from ..poptorch_core import Error
from ..profiling import Channel
from . import ranks, watch
from .arguments import Arguments, Call
from .capture import Recipe
from .hooks import around_compilation
from .model import Model
from .program import Program
from .structure import Mismatch
from .weights import Weights, fetch_all

#: How many programs `recompileForNewShapes` keeps.
_KEPT = 16
_NESTED = "an executor cannot be used by a model that is being compiled; call its `model` instead"


@dataclass
class Compiled:
    """All that lasts from compiling until `destroy`."""

    recipe: Recipe
    native_options: _core.Options
    #: The optimizer as the device has it.
    description: _optim.Description | None
    weights: Weights
    #: The one that has the state.
    program: Program
    seconds: float
    is_offline: bool
    #: Whether the user has detached it.
    is_detached: bool = False
    #: The latest is last.
    idle: list[Program] = field(default_factory=list)


class Runner:
    """One thread at a time has its `lock`; the others wait."""

    def __init__(self, model: Model, options: Options, optimizer: torch.optim.Optimizer | None) -> None:
        self.model, self.options, self.optimizer = model, options, optimizer
        self.lock = threading.RLock()
        self.compiled: Compiled | None = None

    def __del__(self) -> None:
        # The module and the optimizer may keep the session for its state, but must not keep its IPUs.
        if self.compiled is not None and self.compiled.program.session.is_attached():
            self.compiled.program.session.detach()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if ACTIVE.get() is not None:
            raise Error(_NESTED)
        compiled = self.compiled
        if compiled is not None:
            if compiled.is_detached:
                self._attach_if_detached(compiled)
            if compiled.weights.stale:
                compiled.weights.catch_up()
            with self.lock:
                program = compiled.program
                inputs = program.shortcut.inputs(args, kwargs) if program.shortcut else None
                if inputs is not None and compiled is self.compiled:
                    outputs = self._run(compiled, inputs)
                    if outputs is not None:
                        return program.finish(outputs, inputs)
        return self._call_with_any_arguments(self.model.signature.bind(args, kwargs))

    def compile(self, call: Call, executable: str | None = None, modes: dict[str, bool] | None = None) -> Compiled:
        """Makes the first program. After an error it is still not compiled."""
        if ACTIVE.get() is not None:
            raise Error(_NESTED)
        with self.lock, around_compilation():
            start, optimizer, departures = time.perf_counter(), self.optimizer, Weights.departures
            fetch_all(None)
            self.model.check_state()
            options, description = self.options._native(optimizer is not None), None
            if optimizer is not None:
                self.model.check_backward_hooks()
                description = _optim.describe(optimizer, self.model.names(), self.options)
                if description.accumulates_in_half and not options.is_set(MEAN_STRATEGY):
                    options.set(MEAN_STRATEGY, "Running")
            trained = None if description is None else description.trained
            is_alone = optimizer is None or options.device() == "offline-ipu"
            group = None if is_alone else ranks.connect(self.options)
            recipe = Recipe(self.model, self.options, trained, modes or self.model.modes(), group)
            arguments = Arguments(self.model.signature, call)
            native = None if description is None else description.native
            program = Program(recipe, arguments, options, native, executable, is_first=True)
            weights = Weights(self.model, program.session, self.lock, departures)
            weights.changed |= program.changed_state
            if group is not None:
                program.session.join_ranks(ranks.facts(self.options))
                weights.to_host()
            seconds, is_offline = time.perf_counter() - start, program.session.is_offline()
            compiled = self.compiled = Compiled(recipe, options, description, weights, program, seconds, is_offline)
            self._link(compiled)
        return compiled

    def destroy(self) -> None:
        with self.lock:
            compiled, self.compiled = self.compiled, None
            if compiled is None:
                return
            try:
                compiled.weights.fetch()
            finally:
                self._unlink(compiled)
                if compiled.program.session.is_attached():
                    compiled.program.session.detach()

    def set_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """After an error in its settings, the device has the old one."""
        with self.lock:
            compiled = self.compiled
            if compiled is None:
                _optim.describe(optimizer, self.model.names(), self.options)
                self.optimizer = optimizer
                return
            self._upload_settings(compiled, optimizer)
            if optimizer is not self.optimizer:
                self._unlink(compiled)
                self.optimizer = optimizer
                self._link(compiled)
            self._upload_state(compiled, optimizer)

    def detach(self, compiled: Compiled) -> None:
        with self.lock:
            if not compiled.program.session.is_attached():
                raise Error("the device is not attached; call `attachToDevice`, or the model, first")
            compiled.weights.will_be_detached(is_trained=self.optimizer is not None)
            compiled.program.session.detach()
            compiled.is_detached = True

    def attach(self, compiled: Compiled) -> None:
        with self.lock:
            _check_online(compiled)
            if compiled.program.session.is_attached():
                raise Error("the device is already attached")
            compiled.weights.was_attached()
            compiled.program.session.attach()
            compiled.is_detached = False
            if self.optimizer is not None:
                self._upload_state(compiled, self.optimizer)

    def _attach_if_detached(self, compiled: Compiled) -> None:
        with self.lock:
            if compiled.is_detached:
                self.attach(compiled)

    def _call_with_any_arguments(self, call: Call) -> Any:
        with self.lock:
            compiled = self.compiled or self.compile(call)
            tensors = self._choose_program(compiled, call)
            if any(map(watch.is_watched, tensors)):
                # Reading such an input may need another executor's lock.
                compiled.weights.fetch()
            outputs = self._run(compiled, compiled.program.prepare(tensors))
            if outputs is None:
                raise Error("an input has no memory of its own, or has changed during the call; give plain tensors")
            return compiled.program.finish(outputs, tensors)

    def _run(self, compiled: Compiled, inputs: tuple[Any, ...]) -> list[torch.Tensor] | None:
        _check_online(compiled)
        if self.optimizer is None:
            return compiled.program.session.run(inputs)
        self._upload_state(compiled, self.optimizer)
        weights = compiled.weights
        if not weights.places.are_unchanged():
            weights.follow_module(copies_buffers=True)
        # Beforehand, since a run that fails or is interrupted may still have trained.
        if not weights.is_ahead:
            weights.will_be_trained()
        outputs = compiled.program.session.run(inputs)
        # A signal's handler may have fetched the weights just before the run.
        if not weights.is_ahead:
            weights.will_be_trained()
        return outputs

    def _choose_program(self, compiled: Compiled, call: Call) -> list[torch.Tensor]:
        """Gives the state to the program for `call`, and returns the call's tensors."""
        try:
            return compiled.program.arguments.collect(call)
        except Mismatch as mismatch:
            if not self.options._recompiles:
                raise Error(
                    f"{mismatch}. The model is compiled for the arguments of its first call; keep to those, call "
                    "`destroy()` first, or set `Options.recompileForNewShapes()`"
                ) from None
        # The next program may need the same IPUs. A run attaches by itself.
        if compiled.program.session.is_attached():
            compiled.program.session.detach()
        for program in reversed(compiled.idle):
            try:
                tensors = program.arguments.collect(call)
            except Mismatch:
                continue
            self._switch(compiled, program)
            return tensors
        with around_compilation():
            fetch_all(compiled.weights)
            arguments = Arguments(self.model.signature, call)
            optimizer = None if compiled.description is None else compiled.description.native
            program = Program(compiled.recipe, arguments, compiled.native_options, optimizer, is_first=False)
            self._switch(compiled, program)
        return arguments.collect(call)

    def _switch(self, compiled: Compiled, program: Program) -> None:
        old, weights = compiled.program, compiled.weights
        if not program.changed_state <= weights.changed:
            # Or the module's tensors that only this program changes would not be watched.
            weights.fetch()
            weights.changed |= program.changed_state
        idle = [*(each for each in compiled.idle if each is not program), old][1 - _KEPT :]
        try:
            program.session.take_over_from(old.session)
        except KeyboardInterrupt:
            # Python raises it only once the state has moved.
            compiled.program, weights.session, compiled.idle = program, program.session, idle
            raise
        compiled.program, weights.session, compiled.idle = program, program.session, idle

    def _link(self, compiled: Compiled) -> None:
        if self.optimizer is not None:
            # An executor that was dropped without `destroy` may still have its state.
            _optim.link(self.optimizer, None)
            _optim.link(self.optimizer, compiled.weights.optimizer_state)

    def _unlink(self, compiled: Compiled) -> None:
        if self.optimizer is not None and custody_of(self.optimizer).fetch == compiled.weights.optimizer_state:
            _optim.link(self.optimizer, None)

    def _upload_settings(self, compiled: Compiled, optimizer: torch.optim.Optimizer) -> None:
        assert compiled.description is not None
        description = _optim.describe(optimizer, compiled.description.names, self.options, compiled.description)
        compiled.program.session.set_optimizer(description.native)
        compiled.description = description

    def _upload_state(self, compiled: Compiled, optimizer: torch.optim.Optimizer) -> None:
        state = _optim.take_loaded_state(optimizer)
        if state is not None:
            compiled.program.session.set_optimizer_state(state)
            self._upload_settings(compiled, optimizer)


Channel("poptorch").instrument(Runner, "compile", "call")


def _check_online(compiled: Compiled) -> None:
    if compiled.is_offline:
        raise AssertionError(
            "Trying to run a model on an offline device, which can only compile; use `compile` or `compileAndExport`, "
            "or a `connectionType` other than Never"
        )
