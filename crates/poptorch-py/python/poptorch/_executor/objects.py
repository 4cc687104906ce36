"""Looking inside arbitrary Python objects."""

import copyreg
import enum
import types
from collections import deque
from typing import Any

import torch

#: What is never taken apart. A module's tensors are weights, not data.
_OPAQUE = (
    *(str, bytes, int, float, types.NoneType, enum.Enum, type, types.ModuleType, types.FunctionType, types.MethodType),
    *(torch.nn.Module, torch.Tensor),
)
_COLLECTIONS = (list, tuple, deque, set, frozenset)


def is_opaque(value: object) -> bool:
    return isinstance(value, _OPAQUE)


def attributes_of(value: object) -> dict[str, Any]:
    """Those in its `__dict__` and its slots."""
    if isinstance(value, _OPAQUE):
        return {}
    slots = copyreg._slotnames(type(value))  # type: ignore[attr-defined]
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots if hasattr(value, name)}}


def parts_of(value: object) -> list[Any]:
    """Its items and its attributes."""
    items = dict.values(value) if isinstance(value, dict) else value if isinstance(value, _COLLECTIONS) else ()
    return [*items, *attributes_of(value).values()]


def holds(value: object, kind: type) -> bool:
    """Whether `value` is a `kind`, or has one among its parts at any depth."""
    # Each is kept, so that no other takes its id.
    waiting, seen = [value], {}
    while waiting:
        part = waiting.pop()
        if isinstance(part, kind):
            return True
        if not isinstance(part, _OPAQUE) and id(part) not in seen:
            seen[id(part)] = part
            waiting += parts_of(part)
    return False
