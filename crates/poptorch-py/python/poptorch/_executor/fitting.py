"""The search for options under which a model fits, and is fastest."""

import shutil
import sys
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from .. import _core, _optim
from .._logging import logger
from .._options.groups import MEAN_STRATEGY
from ..enums import OutputMode
from ..options import Options
from ..poptorch_core import Error
from .arguments import Arguments
from .batching import Batching
from .capture import Recipe, capture
from .executor import PoplarExecutor
from .hooks import around_compilation
from .weights import fetch_all


@dataclass(frozen=True)
class Plan:
    """What `fit` has found. It prints as the plan, the reasons for it and the runners-up."""

    #: The model's options, with the plan's. A model that is wrapped with them takes calls of the same size.
    options: Options
    #: The rows that `forward` sees.
    micro_batch_size: int
    #: On IPUs, the estimated time of a weight update, or of a call of an inference model.
    seconds: float | None
    #: On the CPU, what a step needs, with the device's copy of the weights and the optimizer's state.
    peak_bytes: int | None
    text: str

    def __str__(self) -> str:
        return self.text


def fit(
    model: PoplarExecutor,
    args: Sequence[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    ipus: int | None = None,
    max_memory: int | None = None,
    seconds: float = 40.0,
) -> Plan:
    """Finds the fewest IPUs that hold `model` for a call like this one, and the fastest plan on those.

    `ipus` fixes their number. With `max_memory`, in bytes, it finds the cheapest way for the CPU to keep within that.
    Options that are set stay, and so do the rows of a weight update. A plan that fits is improved for at most
    `seconds`. If none fits, the `Error` has the closest. The model is not changed.
    """
    if not isinstance(model, PoplarExecutor):
        raise TypeError(f"`fit` takes what `trainingModel` or `inferenceModel` returns, not {type(model).__name__}")
    if max_memory is not None and (ipus is not None or not isinstance(max_memory, int) or max_memory <= 0):
        raise Error("`max_memory` is a whole number of bytes on the CPU; give one above 0, without `ipus`")
    runner, options = model._runner, model.options.clone()
    trains = runner.optimizer is not None
    if max_memory is None and options._native(trains).device() == "cpu":
        options.useIpuModel(True)
    if ipus is not None:
        options._state.set({"num_ipus": ipus})
    call = runner.model.signature.bind((args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs or {}))

    with runner.lock, around_compilation():
        fetch_all(None)
        runner.model.check_state()
        found = None if runner.optimizer is None else _optim.describe(runner.optimizer, runner.model.names(), options)
        if found is not None and found.accumulates_in_half and not options._native(trains).is_set(MEAN_STRATEGY):
            options._state.set({MEAN_STRATEGY: "Running"})
        arguments, batching = Arguments(runner.model.signature, call), Batching.of(options)
        key, count = (
            ("gradient_accumulation", batching.accumulation) if trains else ("device_iterations", batching.steps)
        )
        shapes = (batching.micro_shape(name, shape) for name, _, shape in arguments.tensors)
        batch = count * next((shape[0] for shape in shapes if shape), 1)

        if trains and any(_has_ignored_labels(tensor) for tensor in arguments.collect(call)):
            logger.warning("the micro-batch keeps its rows, as labels of -100 would weigh smaller ones unevenly")
            options._state.set({"micro_batch_size": batch // count})
        if trains and count == 1 and not options._native(trains).is_set("output_mode"):
            # Or a call would return only the rows of the last micro-batch.
            options.outputMode(OutputMode.All)

        def captured(rows: int | None, is_evaluated: bool) -> tuple[_core.Graph, list[torch.Tensor]]:
            cut, modes = options.clone(), runner.model.modes()
            cut._state.set({} if rows is None else {key: batch // rows})
            micro_shape, trained = Batching.of(cut).micro_shape, None if found is None else found.trained
            blanks = [torch.empty(micro_shape(name, shape), dtype=dtype) for name, dtype, shape in arguments.tensors]

            def graph(own: dict[str, bool]) -> _core.Graph:
                return capture(Recipe(runner.model, cut, trained, own, None), arguments, is_first=rows is None).graph

            if not (is_evaluated and trains):
                return graph(modes), blanks
            # Often a module returns its loss only in training, so the outermost may have to train.
            with suppress(Exception):
                return graph(dict.fromkeys(modes, False)), blanks
            return graph({name: name == "" and mode for name, mode in modes.items()}), blanks

        def show(line: str) -> None:
            if options._shows_progress and sys.stderr is not None and sys.stderr.isatty():
                width = shutil.get_terminal_size().columns - 1
                print(f"{line:{width}.{width}}", end="\r", file=sys.stderr, flush=True)

        native, optimizer = options._native(trains), None if found is None else found.native
        try:
            settings, rows, time, peak_bytes, text = _core.fit(captured, native, optimizer, max_memory, seconds, show)
        finally:
            show("")
    before = dict(_settings(tomllib.loads(native.to_toml())))
    chosen = {key: value for key, value in _settings(tomllib.loads(settings)) if before.get(key) != value}
    # A call's own rows say how large a micro-batch is.
    options._state.set({**chosen, "micro_batch_size": None})
    return Plan(options, rows, time, peak_bytes, text)


def _has_ignored_labels(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and bool((tensor == -100).any())


def _settings(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML makes a table of the part of a key before its dot."""
    for name, value in table.items():
        if isinstance(value, dict) and _core.option_key(prefix + name) is None:
            yield from _settings(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
