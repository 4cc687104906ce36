"""Leaves a module, and the arguments of a call, as they were before a capture."""

import operator
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .._capture.traced import Traced
from .._logging import logger
from ..poptorch_core import Error
from .objects import holds, is_opaque, parts_of

#: How far below a layer, and in how large a container, a model is expected to leave a tensor.
_DEEPEST, _LARGEST = 4, 10_000


@contextmanager
def restoring(module: nn.Module) -> Iterator[None]:
    """Takes the capture's tensors out of `module` at the end. Its parameters and buffers must not be replaced."""
    before = _registered(module)
    layers = list(module.modules())
    tables: list[dict[str, Any]] = [
        table for layer in layers for table in (layer._parameters, layer._buffers, layer._modules)
    ]
    registered = [(table, dict(table)) for table in tables if isinstance(table, dict)]
    others = _snapshots(map(vars, layers))
    try:
        yield
        _check_unchanged(before, _registered(module))
    finally:
        for table, old in registered:
            _refill(table, old)
        for container, old in others:
            places = _traced_places(container, old)
            if isinstance(container, dict):
                # Other attributes, such as a count of calls, keep their changes.
                for key in places:
                    del container[key]
                    container.update({key: old[key]} if key in old else {})
            elif places:
                _refill(container, old)


@contextmanager
def restoring_arguments(values: Iterable[Any]) -> Iterator[None]:
    """Undoes all the changes to an argument in which the model has put a tensor, as it does in a cache."""
    arguments = [(value, _snapshots([value])) for value in values]
    try:
        yield
    finally:
        for value, snapshots in arguments:
            if any(_traced_places(*snapshot) for snapshot in snapshots):
                message = "the model puts tensors in a %s that it is given, which the caller will not see; return it"
                logger.warning(message, type(value).__name__)
                for snapshot in snapshots:
                    _refill(*snapshot)


def _registered(module: nn.Module) -> dict[str, torch.Tensor]:
    parameters = {f"Parameter {name}": tensor for name, tensor in module.named_parameters(remove_duplicate=False)}
    return parameters | {f"Buffer {name}": tensor for name, tensor in module.named_buffers(remove_duplicate=False)}


def _check_unchanged(before: dict[str, torch.Tensor], after: dict[str, torch.Tensor]) -> None:
    for name in before | after:
        if name not in after:
            raise Error(f"{name} is removed in the model's forward; keep it, as a compiled model's state is fixed")
        if name not in before:
            raise Error(f"{name} is reassigned or first made in the model's forward; give it a value in `__init__`")
        if after[name] is not before[name]:
            raise Error(f"{name} is reassigned in the model's forward; change it in place, as with `copy_`")


def _snapshots(roots: Iterable[Any]) -> list[tuple[Any, Any]]:
    """The dicts and lists in and below `roots`, objects' attributes included, each with a copy."""
    found: dict[int, tuple[Any, Any]] = {}
    level, seen = list(roots), set()
    for _ in range(_DEEPEST):
        below = []
        for value in level:
            is_large = isinstance(value, dict | list | tuple | set | deque) and len(value) > _LARGEST
            if is_large or is_opaque(value) or id(value) in seen:
                continue
            seen.add(id(value))
            for each in value, getattr(value, "__dict__", None):
                if isinstance(each, dict | list | deque):
                    found[id(each)] = each, dict(each) if isinstance(each, dict) else list(each)
            below += parts_of(value)
        level = below
    return list(found.values())


def _traced_places(container: Any, old: Any) -> list[Any]:
    """The keys or positions at which `container` has gained something that holds a tensor of the capture."""
    if isinstance(container, dict):
        new = {key: value for key, value in container.items() if key not in old or old[key] is not value}
    else:
        known = set(map(id, old))
        new = {at: value for at, value in enumerate(container) if id(value) not in known}
    return [place for place, value in new.items() if holds(value, Traced)]


def _refill(container: Any, old: Any) -> None:
    now = list(container.values() if isinstance(container, dict) else container)
    before = list(old.values() if isinstance(old, dict) else old)
    if (
        len(now) != len(before)
        or any(map(operator.is_not, now, before))
        or (isinstance(old, dict) and [*container] != [*old])
    ):
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(old)
