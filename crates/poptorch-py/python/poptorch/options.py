"""How a model is compiled and run."""

import copy
import numbers
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch

from . import _core
from ._logging import logger
from ._options import files, groups, locations, native
from ._options.arguments import flag, instance, path, require, strings, whole
from ._options.files import ConfigFileError
from ._options.locations import TensorLocationSettings
from ._options.state import Group, Setting, State, choice
from .enums import CommGroupType, ConnectionType, OutputMode, SyncPattern

if TYPE_CHECKING:
    from ._placement.strategies import ExecutionStrategy

__all__ = ["ConfigFileError", "Options", "TensorLocationSettings"]

_UNLIMITED = 2**31 - 1


class Options(Group):
    """The settings for `inferenceModel`, `trainingModel` and `DataLoader`.

    Setters chain, and values read back as attributes. Options are frozen once they have been given to one of those
    three; `clone` gives a copy that can be changed.

    >>> options = poptorch.Options().deviceIterations(8)
    >>> options.Training.gradientAccumulation(4)
    """

    device_iterations = Setting(1, int)
    replication_factor = Setting(1, int)
    input_group_size = Setting(1, int)
    input_cgt = Setting(CommGroupType.Consecutive, choice(CommGroupType))
    broadcast_buffers = Setting(True, bool)
    output_mode = Setting(OutputMode.Default, choice(OutputMode))
    output_return_period = Setting(1, int)
    connection_type = Setting(ConnectionType.Always, choice(ConnectionType))
    sync_pattern = Setting(SyncPattern.Full, choice(SyncPattern))
    auto_round_num_ipus = Setting(False, bool)
    log_dir = Setting(".", str)
    max_repeat_logs = Setting(4, int)
    # These are `None` until they are set.
    random_seed = Setting[int | None](None, int)
    use_model = Setting[bool | None](None, bool)
    ipu_id = Setting[int | None](None, int)
    model_name = Setting[str | None](None, str)

    def __init__(self) -> None:
        super().__init__(State())
        self.Distributed._ask_launcher()
        if defaults := os.environ.get("POPTORCH_DEFAULT_OPTIONS"):
            try:
                files.apply_json(self, defaults)
            except Exception as error:
                error.add_note("in POPTORCH_DEFAULT_OPTIONS")
                raise

    def __repr__(self) -> str:
        return f"Options({', '.join(f'{key}={value!r}' for key, value in self._state.table.items())})"

    # Groups of setters

    @property
    def Training(self) -> groups.Training:
        """Gradient accumulation and loss scaling."""
        return groups.Training(self._state)

    @property
    def Precision(self) -> groups.Precision:
        """Rounding and floating-point faults."""
        return groups.Precision(self._state)

    @property
    def Jit(self) -> groups.Jit:
        """Deprecated."""
        return groups.Jit(self._state)

    @property
    def Distributed(self) -> groups.Distributed:
        """This process's place among several."""
        return groups.Distributed(self._state)

    @property
    def TensorLocations(self) -> locations.TensorLocations:
        """Where an IPU keeps tensors."""
        return locations.TensorLocations(self._state)

    @property
    def _Popart(self) -> groups.Popart:
        """Any of the compiler's options, by its key. It is public, in spite of its name."""
        return groups.Popart(self._state)

    # Batching and results

    def deviceIterations(self, device_iterations: int) -> Self:
        """Sets how many steps one call runs, each on its own rows of the inputs."""
        return self._set(device_iterations=whole(device_iterations, "device_iterations"))

    def replicationFactor(self, replication_factor: int) -> Self:
        """Sets the number of data-parallel replicas. On the CPU they take turns."""
        replicas = whole(replication_factor, "replication_factor")
        _check_groups(replicas, self.input_group_size)
        return self._set(replication_factor=replicas)

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Self:
        """Gives the same input to each group of so many replicas. Set `replicationFactor` first."""
        size = whole(input_group_size, "input_group_size")
        kind = instance(input_group_type, CommGroupType, "input_group_type")
        if kind is CommGroupType.All or (kind is CommGroupType.NoGrouping and size != 1):
            raise ValueError(f"input groups of {size} cannot be of type {kind.name}; give Consecutive or Orthogonal")
        _check_groups(self.replication_factor, size)
        return self._set(input_group_size=size, input_cgt=None if kind is CommGroupType.NoGrouping else kind)

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Self:
        """Sets whether replicas must keep equal buffers. A replicated model that changes one needs `False`."""
        return self._set(broadcast_buffers=flag(broadcast_buffers, "broadcast_buffers"))

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        """Sets which micro-batches' results a call returns. `EveryN` needs a period that divides the iterations."""
        mode, period = instance(output_mode, OutputMode, "output_mode"), None
        if mode is OutputMode.EveryN:
            period = _period(output_return_period)
        elif output_return_period not in (None, 1):
            logger.warning("output_return_period is ignored, as the output mode is %s and not EveryN", mode.name)
        return self._set(output_mode=None if mode is OutputMode.Default else mode, output_return_period=period)

    def defaultOutputMode(self) -> bool:
        """Whether the output mode is left to the wrapper."""
        return self.output_mode is OutputMode.Default

    def anchorTensor(
        self, short_name: str, long_name: str, output_mode: OutputMode | None = None, output_return_period: int = 1
    ) -> None:
        """Makes the tensor `long_name`, one of `getTensorNames()`, available as `getAnchoredTensor(short_name)`."""
        if output_mode is not None:
            instance(output_mode, OutputMode, "output_mode")
        mode = None if output_mode is OutputMode.Default else output_mode
        anchor = instance(long_name, str, "long_name"), mode, _period(output_return_period)
        self._state.editable().anchors[instance(short_name, str, "short_name")] = anchor

    def recompileForNewShapes(self, enable: bool = True) -> Self:
        """Lets a call with other shapes compile another program on the same weights, where PopTorch would raise."""
        self._state.editable().recompiles = flag(enable, "enable")
        return self

    def randomSeed(self, random_seed: int) -> Self:
        """Seeds the device's random numbers, and torch's. Without it, the device's seed follows torch's generator."""
        seed = whole(random_seed, "random_seed")
        # Torch takes a negative seed as its two's complement.
        self._set(random_seed=seed + 2**64 if -(2**63) <= seed < 0 else seed)
        torch.manual_seed(seed)
        return self

    def enableStableNorm(self, enabled: bool) -> Self:
        """If false, norms on an IPU device find the variance in one pass. The CPU keeps to the stable way."""
        return self._set(enableStableNorm=flag(enabled, "enabled"))

    def enableSyntheticData(self, enabled: bool) -> Self:
        """Sets whether the model is fed normal noise in place of its inputs, to time it without transfers."""
        return self._set(syntheticDataMode="RandomNormal" if flag(enabled, "enabled") else None)

    def updatableNamedBuffers(self, buffers: list[str]) -> Self:
        """Names the buffers that `copyNamedBuffersToDevice` uploads."""
        return self._set(updatableNamedBuffers=strings(buffers, "buffers"))

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> Self:
        """Sets whether the warnings about an optimizer's unexpected attributes are left out."""
        self._state.editable().relaxes_optimizer_checks = flag(relax, "relax")
        return self

    # The device

    def useIpuModel(self, use_model: bool) -> Self:
        """Sets whether to run on the model of an IPU, whatever the environment says. The default device is the CPU."""
        return self._set(use_model=flag(use_model, "use_model"))

    def useIpuId(self, ipu_id: int) -> Self:
        """Runs on the IPU device that has this id in the list of `poptorch devices`."""
        return self._set(ipu_id=whole(ipu_id, "ipu_id"))

    def connectionType(self, connection_type: ConnectionType) -> Self:
        """Sets when the device is attached. With `Never`, a model compiles for an IPU but cannot run."""
        return self._set(connection_type=instance(connection_type, ConnectionType, "connection_type"))

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Self:
        """Compiles for an IPU of version 1, 2 or 21, without running on it."""
        return self._set(ipu_version=whole(ipu_version, "ipu_version"), connection_type=ConnectionType.Never)

    def setExecutionStrategy(self, strategy: "ExecutionStrategy") -> Self:
        """Sets how the blocks of a model take turns on several IPUs. The default is `PipelinedExecution()`."""
        from ._placement.strategies import ExecutionStrategy

        self._state.editable().strategy = instance(strategy, ExecutionStrategy, "strategy")
        return self

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Self:
        """Sets whether a number of IPUs that is not a power of two is rounded up, or is an error."""
        return self._set(auto_round_num_ipus=flag(auto_round_num_ipus, "auto_round_num_ipus"))

    def setAvailableMemoryProportion(self, available_memory_proportion: dict[str, float]) -> Self:
        """Sets the share of each IPU's memory that products may use for temporaries, as in `{"IPU0": 0.5}`."""
        by_number = {}
        for ipu, share in instance(available_memory_proportion, dict, "available_memory_proportion").items():
            require(isinstance(ipu, str) and bool(re.fullmatch("IPU[0-9]+", ipu)), f"{ipu!r} is not a key like 'IPU0'")
            require(isinstance(share, numbers.Real), f"the proportion for {ipu} must be a number, not {share!r}")
            by_number[int(ipu.removeprefix("IPU"))] = float(share)
        return self._set(available_memory_proportion=by_number)

    def syncPattern(self, sync_pattern: SyncPattern) -> Self:
        """Sets which IPUs wait for each other at an exchange with the host."""
        return self._set(sync_pattern=instance(sync_pattern, SyncPattern, "sync_pattern"))

    # Files and diagnostics

    def enableExecutableCaching(self, path: str | os.PathLike[str] | None) -> Self:
        """Keeps compiled programs in this folder for later runs. `None` turns that off, POPTORCH_CACHE_DIR included."""
        return self._set(enableEngineCaching=path is not None, cachePath=_optional_path(path, "path"))

    def enableProfiling(self, profile_dir: str | os.PathLike[str] | None = None) -> Self:
        """Writes each model's profile into a folder of the model's name, under this one or the current one."""
        self._state.editable().profile_dir = _optional_path(profile_dir, "profile_dir") or "."
        return self

    def modelName(self, name: str) -> Self:
        """Names the model in logs, dumps and profiles, in place of "inference" or "training"."""
        return self._set(model_name=instance(name, str, "name"))

    def logDir(self, log_dir: str | os.PathLike[str]) -> Self:
        """Sets the folder for drawings of the graph."""
        return self._set(log_dir=path(log_dir, "log_dir"))

    def logCycleCount(self, log_cycle_count: bool) -> Self:
        """Sets whether the executor's `cycleCount` may be asked for."""
        return self._set(**{native.CYCLE_COUNTER: flag(log_cycle_count, "log_cycle_count")})

    def maxRepeatLogs(self, max_lines: int | None) -> Self:
        """Sets how often the compiler logs the same warning. `None` is without limit."""
        return self._set(max_repeat_logs=_UNLIMITED if max_lines is None else whole(max_lines, "max_lines"))

    def showCompilationProgressBar(self, show: bool = True) -> Self:
        """Sets whether compiling shows its progress."""
        self._state.editable().shows_progress = flag(show, "show")
        return self

    def disableModuleNamescope(self) -> Self:
        """Leaves the names of modules out of the names of ops."""
        self._state.editable().has_module_scopes = False
        return self

    def sourceLocationExcludes(self, excludes: list[str]) -> Self:
        """Has errors point to the innermost line in a file whose path contains none of these strings."""
        self._state.editable().location_excludes = strings(excludes, "excludes")
        return self

    def appendToLocationExcludes(self, *excludes: str) -> Self:
        """Adds to `sourceLocationExcludes`."""
        return self.sourceLocationExcludes([*self._state.location_excludes, *excludes])

    # The options as a whole

    def exists(self, option: str) -> bool:
        """Whether an attribute, such as "random_seed", has a value."""
        return getattr(self, option, None) is not None

    def clone(self) -> Self:
        """A copy that is not frozen and shares nothing."""
        return copy.deepcopy(self)

    __copy__ = clone

    def loadFromFile(self, filepath: str | os.PathLike[str]) -> Self:
        """Applies a file that has a setter call on each line, such as `Training.gradientAccumulation(4)`.

        The lines are run as Python, with `poptorch` and `torch` in scope, so trust the file as you would a script.
        If a line fails, none takes effect.
        """
        with self._state.all_or_nothing():
            files.apply_file(self, Path(path(filepath, "filepath")))
        return self

    def from_json(self, string: str) -> Self:
        """Applies JSON that maps setters to an argument or a list of them: `{"outputMode": ["OutputMode.EveryN", 2]}`.

        If a setter fails, none takes effect.
        """
        with self._state.all_or_nothing():
            files.apply_json(self, instance(string, str, "string"))
        return self

    # For the rest of the package

    def _freeze(self) -> None:
        self._state.freeze()

    def _native(self, is_training: bool) -> _core.Options:
        """Everything that the compiler is to know, checked."""
        strategy = {} if self._state.strategy is None else self._state.strategy._settings()
        return native.native_options(self._state.table, is_training, strategy)

    @property
    def _strategy(self) -> "ExecutionStrategy":
        from ._placement.strategies import PipelinedExecution

        return PipelinedExecution() if self._state.strategy is None else self._state.strategy

    @property
    def _anchors(self) -> dict[str, tuple[str, OutputMode | None, int]]:
        return self._state.anchors

    @property
    def _recompiles(self) -> bool:
        return self._state.recompiles

    @property
    def _location_excludes(self) -> list[str]:
        return self._state.location_excludes

    @property
    def _has_module_scopes(self) -> bool:
        return self._state.has_module_scopes

    @property
    def _relaxes_optimizer_checks(self) -> bool:
        return self._state.relaxes_optimizer_checks

    @property
    def _shows_progress(self) -> bool:
        return self._state.shows_progress

    @property
    def _profile_dir(self) -> Path | None:
        return native.profile_dir(self._state)

    _logs_cycle_count = Setting(False, bool, native.CYCLE_COUNTER)
    _io_tiles = Setting(0, int, "numIOTiles")


def _check_groups(replicas: int, size: int) -> None:
    if size < 1 or replicas % size:
        raise ValueError(f"input_group_size ({size}) must be a factor of replication_factor ({replicas})")


def _period(value: object) -> int:
    is_valid = isinstance(value, numbers.Integral) and int(value) > 0
    require(is_valid, f"output_return_period must be a positive integer, not {value!r}")
    return whole(value, "output_return_period")


def _optional_path(value: object, name: str) -> str | None:
    return None if value is None else path(value, name)
