"""Checks on the types of setters' arguments. PopTorch asserts them, so these raise `AssertionError`, even under -O."""

import numbers
import os
from typing import TypeVar

T = TypeVar("T")


def require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def instance(value: object, kind: type[T], name: str) -> T:
    if not isinstance(value, kind):
        raise AssertionError(f"`{name}` must be of type {kind.__name__}, not {value!r}")
    return value


def flag(value: object, name: str) -> bool:
    return instance(value, bool, name)


def whole(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise AssertionError(f"`{name}` must be of type int, not {value!r}")
    return int(value)


def path(value: object, name: str) -> str:
    return instance(os.fspath(value) if isinstance(value, os.PathLike) else value, str, name)


def strings(value: object, name: str) -> list[str]:
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise AssertionError(f"`{name}` must be a list of strings, not {value!r}")
    return list(value)
