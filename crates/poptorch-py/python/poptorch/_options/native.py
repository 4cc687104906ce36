"""From what the user set, and the environment, to the options that the compiler is given.

The compiler refuses whatever it cannot honour. Scripts written for IPUs are full of settings that cannot change a
result, so those are taken out here, and named in the log.
"""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .. import _core, _environment
from .._logging import logger
from ..poptorch_core import Error
from .state import State, forward

CYCLE_COUNTER = "instrumentWithHardwareCycleCounter"

# These say where and when an IPU keeps or computes something. A group of keys is named by what precedes its dot.
_PLACEMENT_HINTS = frozenset(
    {
        "accumulateOuterFragmentSettings",
        "available_memory_proportion",
        "enablePipelining",
        "execution_mode",
        "executionPhaseSettings",
        "location_accumulator",
        "location_activation",
        "location_optimizer",
        "location_weight",
        "numIOTiles",
        "overlapped_inputs",
        "overlapped_outputs",
        "placement",
        "replicatedCollectivesSettings",
        "separate_backward_phase",
        "serial_phases_execution",
        "sync_pattern",
        "tensors_liveness",
        "virtualGraphMode",
    }
)
# These trade accuracy for speed on an IPU. On the CPU they would only lose the accuracy.
_SHORTCUTS = frozenset({"enableNonStableSoftmax", "enableStableNorm"})
_POPLAR_FLAGS = ("engineOptions", "reportOptions", "gclOptions")
# The flags of Poplar's engine that do change a result, and the options that do the same.
_ENGINE_EQUIVALENTS = {
    "debug.floatPointOpException": "enableFloatingPointChecks",
    "prng.enableStochasticRounding": "enableStochasticRounding",
}
_PLANNERS = ("matmulOptions", "convolutionOptions", "lstmOptions")
# Listed, so that a misspelt `partialsType` is still an error.
_PLANNER_FLAGS = frozenset(
    {
        "availableMemoryProportion",
        "enableConvDithering",
        "enableFastReduce",
        "enableMultiStageReduce",
        "fullyConnectedPass",
        "gatherConvOutput",
        "inputRHSIsPreArranged",
        "planConstraints",
        "recomputationMode",
        "remapOutputTensor",
        "use128BitConvUnitLoad",
        "weightAccumulatorsType",
    }
)


def native_options(given: Mapping[str, Any], is_training: bool, strategy: Mapping[str, object]) -> _core.Options:
    """`strategy` holds the settings that the execution strategy stands for, which the CPU has no use for."""
    table = dict(given)
    # The executor gives an estimate, as no device has the counter.
    table.pop(CYCLE_COUNTER, None)
    _settle_processes(table, is_training)
    unused = _take_poplar_flags(table)
    everything = _forwarded(table)
    device, defaults = everything.device(), _core.Options()
    hints = [key for key in table if key.partition(".")[0] in _PLACEMENT_HINTS]
    for key in [key for key in table if key in _SHORTCUTS and device == "cpu"] + (hints if device == "cpu" else []):
        del table[key]
        if everything.get(key) != defaults.get(key):
            unused.append(key)
    if "random_seed" not in table:
        table["random_seed"] = _seed_from_torch()

    native = _forwarded(table if device == "cpu" else {**strategy, **table})
    native.check()
    if unused:
        _log_unused(device, tuple(unused))
    return native


def profile_dir(state: State) -> Path | None:
    """The folder for profiles, if `enableProfiling` or the flags of Poplar's engine ask for any."""
    asked = {"autoReport.all": True, "autoReport.directory": state.profile_dir} if state.profile_dir else {}
    flags = _engine_flags({"engineOptions": {**_entries(state.table, "engineOptions"), **asked}})
    wanted = [value for name, value in flags.items() if name.startswith(("autoReport.all", "autoReport.output"))]
    return Path(str(flags.get("autoReport.directory", "."))) if any(map(_environment.is_true, wanted)) else None


def _forwarded(table: Mapping[str, object]) -> _core.Options:
    native = _core.Options()
    for key, value in table.items():
        forward(native, key, value)
    return native


def _settle_processes(table: dict[str, Any], is_training: bool) -> None:
    # In inference the processes exchange nothing, so one executable serves any number of them.
    if not is_training:
        table.pop("num_distributed_processes", None)
        table.pop("distributed_process_id", None)


def _engine_flags(table: Mapping[str, Any]) -> dict[str, object]:
    """As in Poplar, the environment wins."""
    return {**_entries(table, "engineOptions"), **_environment.json_object("POPLAR_ENGINE_OPTIONS")}


def _entries(table: Mapping[str, Any], key: str) -> dict[str, object]:
    entries = table.get(key, {})
    if not isinstance(entries, Mapping):
        raise Error(f"option `{key}` cannot be {entries!r}; give a dict")
    return {str(name): value for name, value in entries.items()}


def _take_poplar_flags(table: dict[str, Any]) -> list[str]:
    """Removes the flags that are meant for Poplar, and names those for which nothing here stands."""
    unused = []
    table["engineOptions"] = _engine_flags(table)
    for key in _POPLAR_FLAGS:
        for name, value in _entries(table, key).items():
            if name in _ENGINE_EQUIVALENTS:
                table[_ENGINE_EQUIVALENTS[name]] = value
            elif not name.startswith("autoReport."):
                unused.append(f"{key}.{name}")
        table.pop(key, None)
    for key in filter(table.__contains__, _PLANNERS):
        entries = _entries(table, key)
        flags = _PLANNER_FLAGS - {"availableMemoryProportion"} if key == "lstmOptions" else _PLANNER_FLAGS
        unused += [f"{key}.{name}" for name in entries if name in flags]
        table[key] = {name: value for name, value in entries.items() if name not in flags}
    return unused


def _seed_from_torch() -> int:
    """Drawn from a copy of torch's generator, so that compiling does not shift the script's own random numbers."""
    generator = torch.Generator().set_state(torch.get_rng_state())
    return int(torch.randint(2**63 - 1, (), generator=generator, device="cpu"))


@functools.cache
def _log_unused(device: str, keys: tuple[str, ...]) -> None:
    """Cached, so that a process says it once."""
    logger.warning("these options tune Poplar or an IPU, and have no effect on `%s`: %s", device, ", ".join(keys))
