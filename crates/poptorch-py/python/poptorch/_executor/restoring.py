"""Leaves a module as it was before a capture."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .._capture.traced import Traced
from ..poptorch_core import Error
from .objects import attributes_of, holds, parts_of

#: How far below a layer, and in how large a container, a model is expected to leave a tensor.
_DEEPEST, _LARGEST = 4, 10_000

Mutable = dict[Any, Any] | list[Any] | deque[Any]


@contextmanager
def restoring(module: nn.Module) -> Iterator[None]:
    """Takes the capture's tensors out of `module` at the end. Its parameters and buffers must not be replaced."""
    before = _registered(module)
    layers = list(module.modules())
    tables: list[dict[str, Any]] = [
        table for layer in layers for table in (layer._parameters, layer._buffers, layer._modules)
    ]
    registered = [(table, dict(table)) for table in tables if isinstance(table, dict)]
    others = [(each, dict(each) if isinstance(each, dict) else list(each)) for each in _containers(layers)]
    try:
        yield
        _check_unchanged(before, _registered(module))
    finally:
        for table, old in registered:
            if table.keys() != old.keys() or any(table[key] is not old[key] for key in old):
                table.clear()
                table.update(old)
        for container, contents in others:
            _restore(container, contents)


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


def _containers(layers: list[nn.Module]) -> list[Mutable]:
    found: list[Mutable] = []
    level: list[Any] = [vars(layer) for layer in layers]
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        below = []
        for value in level:
            if id(value) in seen or (isinstance(value, dict | list | tuple | set | deque) and len(value) > _LARGEST):
                continue
            seen.add(id(value))
            if isinstance(value, dict | list | deque):
                found.append(value)
            elif attributes_of(value) and isinstance(getattr(value, "__dict__", None), dict):
                found.append(vars(value))
            below += parts_of(value)
        level = below
    return found


def _restore(container: Any, old: Any) -> None:
    if isinstance(container, dict):
        for key, value in list(container.items()):
            if (key not in old or old[key] is not value) and holds(value, Traced):
                del container[key]
                container.update({key: old[key]} if key in old else {})
    else:
        known = set(map(id, old))
        if any(id(item) not in known and holds(item, Traced) for item in container):
            container.clear()
            container.extend(old)
