"""The object that `inferenceModel` and `trainingModel` return."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

import torch
from torch import nn

from .. import _optim, _placement
from .._logging import logger
from ..options import Options
from ..poptorch_core import Error
from . import saving
from .latency import Times, latency
from .model import Model
from .runner import Compiled, Runner
from .saving import Filename, Saved

Latency = tuple[float, float, float]


class PoplarExecutor:
    """A model that is compiled when it is first called. Attributes that it lacks are the module's.

    Threads may share one: their calls take turns.
    """

    def __init__(
        self, model: Callable[..., Any], options: Options, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        """Use `inferenceModel` or `trainingModel` instead."""
        options._freeze()
        options = options.clone()
        options._freeze()
        self._runner = Runner(Model(model), options, optimizer)
        #: Whether it is the one trainer that its module may have, which it is until `destroy`.
        self._claims_module = optimizer is not None
        if optimizer is not None:
            _optim.describe(optimizer, self._runner.model.names(), options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the model on a batch. A training model also updates its weights."""
        return self._runner.call(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_runner" or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(name)
        return getattr(self.model, name)

    def __repr__(self) -> str:
        return _placement.describe(self.model)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is not compiled, and starts from the current weights."""
        return type(self), (self.model, self.options, self._runner.optimizer)

    @property
    def model(self) -> Any:
        """The module that was wrapped."""
        return self._runner.model.given

    @property
    def options(self) -> Options:
        """Its frozen copy of the options."""
        return self._runner.options

    def train(self, mode: bool = True) -> Self:
        """Sets the module's mode, which counts only until the model is compiled."""
        self.model.train(mode)
        self._runner.model.module.training = self.model.training
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    # Compiling

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles for arguments like these, and runs nothing."""
        call = self._runner.model.signature.bind(args, kwargs)
        with self._runner.lock:
            if self.isCompiled():
                logger.warning("the model is already compiled, so `compile` does nothing; call `destroy()` first")
            else:
                self._runner.compile(call)

    def isCompiled(self) -> bool:
        """Whether it has been compiled since it was made or destroyed."""
        return self._runner.compiled is not None

    def compilationTime(self) -> timedelta:
        """How long capturing and compiling its first program took."""
        seconds = self._compiled().seconds
        if not self.options._shows_progress:
            raise Error("the compilation time is kept only with the progress bar; set `showCompilationProgressBar()`")
        return timedelta(seconds=seconds)

    def destroy(self) -> None:
        """Copies what was trained to the module and the optimizer, and frees the device. A call compiles afresh."""
        self._claims_module = False
        self._runner.destroy()

    # Weights and other state

    def copyWeightsToHost(self) -> None:
        """Copies the parameters and buffers from the device to the module."""
        self._compiled().weights.to_host()

    def copyWeightsToHostIfNeeded(self) -> bool:
        """Copies them if they have been trained since the last copy, and says whether it did."""
        compiled = self._runner.compiled
        return compiled is not None and compiled.weights.fetch()

    def copyWeightsToDevice(self) -> None:
        """Copies the parameters and buffers from the module to the device, as is needed after changing them."""
        self._compiled().weights.to_device()

    def copyNamedBuffersToDevice(self) -> None:
        """Copies only the buffers that `Options.updatableNamedBuffers` names."""
        with self._locked() as compiled:
            names = compiled.program.session.named_buffers()
        if not names:
            raise Error("No named buffers are marked as updatable; list them in `Options.updatableNamedBuffers`")
        compiled.weights.to_device(names)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """As the module's, and also copies to the device. After an error, neither has changed."""
        state = self._runner.model.state().values()
        before = [(tensor, tensor.detach().clone()) for tensor in state if not nn.parameter.is_lazy(tensor)]
        try:
            outcome = self.model.load_state_dict(state_dict, strict)
        except BaseException:
            for tensor, old in before:
                if not tensor.is_meta and not torch.equal(tensor, old):
                    tensor.detach().copy_(old)
            raise
        if self.isCompiled():
            self.copyWeightsToDevice()
        return outcome

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Gives the device the settings that `optimizer` has now, and any state that was loaded into it."""
        if self._runner.optimizer is None:
            raise Error("an inference model has no optimizer to replace; make a `trainingModel`")
        self._runner.set_optimizer(optimizer)

    @property
    def rng_state(self) -> list[int]:
        """The seed, and the number of micro-batches that have drawn from it. Setting it repeats what followed."""
        with self._locked() as compiled:
            return list(compiled.program.session.random_state())

    @rng_state.setter
    def rng_state(self, state: list[int]) -> None:
        is_pair = isinstance(state, list | tuple) and len(state) == 2
        if not is_pair or not all(isinstance(number, int) and 0 <= number < 2**64 for number in state):
            raise Error(f"{state!r} is not a random state; give a list that `rng_state` returned")
        with self._locked() as compiled:
            compiled.program.session.set_random_state(*state)

    # The device

    def isAttachedToDevice(self) -> bool:
        """Whether it holds its device."""
        with self._runner.lock:
            return self.isCompiled() and self._compiled().program.session.is_attached()

    def attachToDevice(self) -> None:
        """Takes the device, and copies the module's weights to it. A call does so by itself."""
        self._runner.attach(self._compiled())

    def detachFromDevice(self) -> None:
        """Copies what was trained to the module, and lets another model have the device."""
        self._runner.detach(self._compiled())

    # Looking inside

    def getTensorNames(self) -> list[str]:
        """The names that `Options.anchorTensor` takes."""
        with self._locked() as compiled:
            return compiled.program.session.tensor_names()

    def getAnchoredTensor(self, short_name: str) -> torch.Tensor:
        """The value in the last call of the tensor that `Options.anchorTensor` gave this name."""
        if short_name not in self.options._anchors:
            raise Error(f"no tensor is anchored as {short_name!r}; the anchors are {list(self.options._anchors)}")
        with self._after_a_run() as compiled:
            return (compiled.program.anchored or {})[short_name]

    def cycleCount(self) -> int:
        """The estimated cycles of one replica in a call. The device must be a model of an IPU."""
        if not self.options._logs_cycle_count:
            raise Error("Cycle count logging is disabled; set `Options.logCycleCount(True)`")
        with self._after_a_run() as compiled:
            profile = compiled.program.session.ipu_profile()
        if profile is None:
            raise Error("the CPU has no cycle count; for an estimate of an IPU's, set `Options.useIpuModel(True)`")
        return profile[0]

    def getPerfCounters(self) -> dict[str, Times]:
        """When the last call began and ended each transfer, in seconds, by tensor and then by iteration."""
        with self._after_a_run() as compiled:
            times = compiled.program.session.times()
        return dict(zip(["input", "input_complete", "output", "output_complete"], times, strict=True))

    def getHostIpuLatency(self) -> Latency:
        """The least, greatest and mean seconds that the last call's iterations took to get their inputs."""
        return self._latency("input", "input_complete")

    def getComputeLatency(self) -> Latency:
        """The same, from having the inputs to having computed the outputs."""
        return self._latency("input_complete", "output")

    def getIpuHostLatency(self) -> Latency:
        """The same, to deliver the outputs."""
        return self._latency("output", "output_complete")

    def getLatency(self) -> Latency:
        """The same, from asking for the inputs to having delivered the outputs."""
        return self._latency("input", "output_complete")

    # Files

    def save(self, filename: Filename, export_model: bool = True, save_rng_state: bool = True) -> None:
        """Writes the executable, whole or not at all. With `export_model`, `poptorch.load` needs nothing else."""
        model = self._runner.model
        self._compiled().weights.catch_up()
        with self._locked() as compiled:
            compiled.weights.fetch()
            arguments = compiled.program.arguments
            args, kwargs = arguments.build(arguments.placeholders())
            saved = Saved(
                is_training=self._runner.optimizer is not None,
                modes=compiled.recipe.modes,
                rng_state=self.rng_state if save_rng_state else None,
                options=self.options,
                args=args,
                kwargs=kwargs,
                model=model.function if export_model else None,
                optimizer=self._runner.optimizer if export_model else None,
            )
            saving.write(filename, compiled.program.session, saved)

    def compileAndExport(self, filename: Filename, *args: Any, export_model: bool = True, **kwargs: Any) -> None:
        """Compiles for these arguments, unless it is compiled, and then saves."""
        self.compile(*args, **kwargs)
        self.save(filename, export_model, save_rng_state=False)

    def loadExecutable(self, filename: Filename) -> None:
        """Takes the executable that was saved for this model and these options. The weights stay the module's.

        The file is unpickled, so it must be trusted.
        """
        path = saving.path_of(filename)
        saved = saving.read(path)
        if saved.is_training != (self._runner.optimizer is not None):
            wrapper = "trainingModel" if saved.is_training else "inferenceModel"
            raise Error(f"{path} was saved by `{wrapper}`; wrap the model with that")
        with self._runner.lock:
            if self.isCompiled():
                raise Error("the model is already compiled; call `destroy()` before `loadExecutable`")
            self._restore(saved, path)

    def _restore(self, saved: Saved, executable: str | None) -> None:
        self._runner.compile(self._runner.model.signature.bind(saved.args, saved.kwargs), executable, saved.modes)
        if saved.rng_state is not None:
            self.rng_state = saved.rng_state

    def _compiled(self) -> Compiled:
        compiled = self._runner.compiled
        if compiled is None:
            raise Error("the model has not been compiled; call it, or its `compile`, first")
        return compiled

    @contextmanager
    def _locked(self) -> Iterator[Compiled]:
        with self._runner.lock:
            yield self._compiled()

    @contextmanager
    def _after_a_run(self) -> Iterator[Compiled]:
        with self._runner.lock:
            if self._runner.compiled is None:
                raise Error("the model has not been compiled; run the model at least once")
            if self._runner.compiled.program.anchored is None:
                raise Error("there is nothing to report yet; run the model at least once")
            yield self._runner.compiled

    def _latency(self, start: str, end: str) -> Latency:
        counters = self.getPerfCounters()
        return latency(counters[start], counters[end])
