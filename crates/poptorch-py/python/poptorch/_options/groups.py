"""The setters under `Options.Training`, `Precision`, `Jit`, `Distributed` and `_Popart`."""

import copy
import os
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Self

import torch

from .. import _core, _environment
from .._logging import logger
from ..enums import HalfFloatCastingBehavior, MeanReductionStrategy, ReductionType
from .arguments import flag, instance, require, whole
from .state import Group, Setting, State, choice

MEAN_STRATEGY = "meanAccumulationAndReplicationReductionStrategy"


class Training(Group):
    """Options that apply only to training."""

    __slots__ = ()

    gradient_accumulation = Setting(1, int)
    accumulation_and_replication_reduction_type = Setting(ReductionType.Mean, choice(ReductionType))
    meanAccumulationAndReplicationReductionStrategy = Setting(MeanReductionStrategy.Post, choice(MeanReductionStrategy))

    def gradientAccumulation(self, gradient_accumulation: int) -> Self:
        """Sets how many micro-batches of each replica go into one update of the weights."""
        return self._set(gradient_accumulation=whole(gradient_accumulation, "gradient_accumulation"))

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> Self:
        """Sets whether the gradients of micro-batches and replicas are averaged, as by default, or added.

        This comes on top of the loss's own reduction within a micro-batch.
        """
        if reduction_type is not ReductionType.Mean and reduction_type is not ReductionType.Sum:
            raise ValueError(
                f"reduction_type must be poptorch.ReductionType.Mean or ReductionType.Sum, not {reduction_type!r}"
            )
        return self._set(accumulation_and_replication_reduction_type=reduction_type)

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> Self:
        """Sets when gradients are divided to give their mean.

        The default is `Post`, or `Running` if the optimizer accumulates in float16, which a sum could overflow.
        """
        strategy = instance(mean_reduction_strategy, MeanReductionStrategy, "mean_reduction_strategy")
        return self._set(**{MEAN_STRATEGY: min(strategy, MeanReductionStrategy.Post)})

    def setAutomaticLossScaling(self, enabled: bool) -> Self:
        """Sets whether the loss scale adapts to the size of the gradients, to keep them within float16."""
        return self._set(**{"automaticLossScalingSettings.enabled": flag(enabled, "enabled")})

    def setConvolutionDithering(self, enabled: bool) -> Self:
        """A hint to Poplar's planner about the tiles of convolutions. It has no effect here."""
        _add_entries(self._state, "convolutionOptions", {"enableConvDithering": flag(enabled, "enabled")})
        return self


class Precision(Group):
    """Options about rounding and floating-point faults."""

    __slots__ = ()

    def enableStochasticRounding(self, enabled: bool) -> Self:
        """Sets whether results round to float16 up or down at random, so that small updates survive on average."""
        return self._set(enableStochasticRounding=flag(enabled, "enabled"))

    def enableFloatingPointExceptions(self, enabled: bool) -> Self:
        """Sets whether a call stops with an `Error` at the first op that makes a NaN or an infinity. This is slow."""
        return self._set(enableFloatingPointChecks=flag(enabled, "enabled"))

    def setPartialsType(self, dtype: torch.dtype) -> Self:
        """Sets the type of the running sums in float16 products and convolutions: `torch.float` or `torch.half`."""
        if dtype is not torch.float32 and dtype is not torch.float16:
            raise ValueError(f"the partials type must be torch.float or torch.half, not {dtype!r}")
        name = "half" if dtype is torch.float16 else "float"
        _add_entries(self._state, "convolutionOptions", {"partialsType": name})
        return self._set(partialsTypeMatMuls=name)

    def halfFloatCasting(self, half_float_casting: HalfFloatCastingBehavior) -> Self:
        """Deprecated, and only warns."""
        self._state.editable()
        instance(half_float_casting, HalfFloatCastingBehavior, "half_float_casting")
        logger.warning("halfFloatCasting is deprecated and has no effect: mixed operands are promoted to float32")
        return self

    def runningStatisticsAlwaysFloat(self, value: bool) -> Self:
        """Deprecated, and only warns."""
        self._state.editable()
        flag(value, "value")
        logger.warning("runningStatisticsAlwaysFloat is deprecated and has no effect: buffers keep their own types")
        return self


class Jit(Group):
    """What is left of the choice of how a model is captured."""

    __slots__ = ()

    def traceModel(self, trace_model: bool) -> Self:
        """Deprecated. `False` only warns, and `True` is an error."""
        self._state.editable()
        if flag(trace_model, "trace_model"):
            raise ValueError("traceModel(True) is not supported, as torch.jit.trace is not used; remove the call")
        logger.warning("traceModel is deprecated and has no effect; remove the call")
        return self


class Distributed(Group):
    """This process's place among several. By default it is read from the variables of `torchrun` or Open MPI."""

    __slots__ = ()

    processId = Setting(0, int, "distributed_process_id")
    numProcesses = Setting(1, int, "num_distributed_processes")

    def configureProcessId(self, process_id: int, num_processes: int) -> Self:
        """Makes this the process `process_id` of `num_processes`, counted from 0."""
        rank, count = whole(process_id, "process_id"), whole(num_processes, "num_processes")
        require(0 <= rank < count, f"there is no process {rank} among {count}; ids count from 0")
        is_alone = count == 1
        return self._set(
            distributed_process_id=None if is_alone else rank, num_distributed_processes=None if is_alone else count
        )

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> Self:
        """Reads the number of processes and this one's id from these variables, as 1 and 0 if they are unset."""
        count = _environment.integer(instance(var_num_processes, str, "var_num_processes"), 1)
        rank = _environment.integer(instance(var_process_id, str, "var_process_id"), 0)
        return self.configureProcessId(rank, count)

    def disable(self) -> Self:
        """Makes this the only process, whatever the environment says."""
        return self.configureProcessId(0, 1)

    def _ask_launcher(self) -> Self:
        # `mpirun` may start one `torchrun` on each machine, so the latter's variables win.
        if {"WORLD_SIZE", "RANK"} <= os.environ.keys():
            return self.setEnvVarNames("WORLD_SIZE", "RANK")
        return self.setEnvVarNames("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")


class Popart(Group):
    """The compiler's table of options, by PopART's keys. They are checked when a model is compiled."""

    __slots__ = ()

    @property
    def options(self) -> Mapping[str, Any]:
        """What has been set, by any setter. It is a dict that may be changed until the options are frozen."""
        return MappingProxyType(copy.deepcopy(self._state.table)) if self._state.is_frozen else self._state.table

    def set(self, key: str, value: object) -> Self:
        """Sets any key that the command `poptorch options` lists, such as `threads` or `device`."""
        table = self._state.editable().table
        key = _core.option_key(instance(key, str, "key")) or key
        # The order is kept, as the last of two overlapping settings wins.
        table.pop(key, None)
        table[key] = copy.deepcopy(value)
        return self

    def setEngineOptions(self, engine_options: dict[str, str]) -> Self:
        """Replaces the flags for Poplar's engine. Those for reports and floating point take effect."""
        return self.set("engineOptions", instance(engine_options, dict, "engine_options"))

    def setPatterns(self, patterns: dict[str, bool], level: int = 2) -> Self:
        """Sets how much the graph is rewritten: levels 0 and 1 leave out fusion. `patterns` has no effect here."""
        return self._set(patterns_level=whole(level, "level"), patterns=dict(instance(patterns, dict, "patterns")))


def _add_entries(state: State, key: str, entries: dict[str, object]) -> None:
    state.editable().table[key] = {**state.table.get(key, {}), **entries}
