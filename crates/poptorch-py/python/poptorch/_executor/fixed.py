"""Warns of what changes from call to call in eager PyTorch, but is fixed by a capture."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .._capture.traced import Traced
from .._capture.tracer import Tracer
from .._logging import logger


@contextmanager
def warning_of_fixed_state(tracer: Tracer, module: nn.Module) -> Iterator[None]:
    """Goes around the model's forward."""
    generators = _generator_states()
    attributes = [
        (f"{path}.{name}".lstrip("."), vars(layer), name, value)
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, torch.Tensor)
    ]
    yield
    for name, state in _generator_states().items():
        if state != generators.get(name, state):
            logger.warning("the model draws from `%s`, so every call uses the same numbers; draw with `torch`", name)
    for path, table, name, old in attributes:
        new = table.get(name)
        if isinstance(new, Traced) and tracer.has_seen(old) and new.alias.storage.value is not tracer.read(old):
            logger.warning(
                "the model reads the attribute `%s` and then replaces it, which the next call will not see; "
                "register it with `register_buffer`, and change it with `copy_`",
                path,
            )


def _generator_states() -> dict[str, object]:
    states: dict[str, object] = {"random": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        state = numpy.random.get_state(legacy=False)
        # Some of its parts are arrays, which `!=` cannot compare.
        states["numpy.random"] = [numpy.asarray(part).tolist() for part in state.pop("state").values()], state
    return states
