"""Setter calls that are written down: in a file, as Python, or in JSON."""

import ast
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING

import torch

from .. import enums

if TYPE_CHECKING:
    from ..options import Options


class ConfigFileError(Exception):
    """A file of options, or their JSON text, is malformed."""

    __module__ = "poptorch.options"


def apply_file(options: "Options", path: Path) -> None:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ConfigFileError(f"{path} is not UTF-8 text: {error}") from None
    calls = [
        (number, _compile(options, line.strip(), f"at line {number} of {path.name}"))
        for number, line in enumerate(lines, 1)
        if line.strip() and not line.strip().startswith("#")
    ]
    scope = {"options": options, "poptorch": sys.modules["poptorch"], "torch": torch}
    for number, call in calls:
        try:
            eval(call, scope)
        except Exception as error:
            error.add_note(f"at line {number} of {path}")
            raise


def apply_json(options: "Options", text: str) -> None:
    try:
        calls = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigFileError(f"the options are not valid JSON: {error}") from None
    if not isinstance(calls, dict):
        raise ConfigFileError('the options must be a JSON object, such as {"deviceIterations": 4}')
    for name, given in calls.items():
        setter = _find_setter(options, name, "in the JSON")
        try:
            setter(*map(_decode, given if isinstance(given, list) else [given]))
        except Exception as error:
            error.add_note(f"in the JSON for `{name}`")
            raise


def _compile(options: "Options", line: str, place: str) -> CodeType:
    try:
        tree = ast.parse(f"options.{line}", mode="eval")
    except (SyntaxError, ValueError) as error:
        raise ConfigFileError(f"SyntaxError {place}: {getattr(error, 'msg', error)}\n> options.{line}") from None
    if not isinstance(tree.body, ast.Call):
        raise ConfigFileError(f"SyntaxError {place}: this is not a call of a setter\n> options.{line}")
    _find_setter(options, line.partition("(")[0].strip(), place)
    return compile(tree, "<options>", "eval")


def _find_setter(options: "Options", name: str, place: str) -> Callable[..., object]:
    try:
        setter: object = functools.reduce(getattr, name.split("."), options)
    except AttributeError:
        setter = None
    if not callable(setter) or name.rpartition(".")[2].startswith("_"):
        raise ConfigFileError(f"`{name}` {place} is not a setter; write one such as `Training.gradientAccumulation`")
    return setter


def _decode(value: object) -> object:
    """JSON has no enums or dtypes, so they are written as "OutputMode.All" and "torch.half"."""
    if not isinstance(value, str):
        return value
    kind, _, member = value.removeprefix("poptorch.").partition(".")
    if kind in enums.__all__:
        return getattr(enums, kind).__members__.get(member, value)
    dtype = vars(torch).get(member) if kind == "torch" else None
    return dtype if isinstance(dtype, torch.dtype) else value
