"""The file that `save` writes.

It is one of the compiler's executables, which has a checksum and is written whole or not at all. Its metadata is a
line of JSON, which gives the format's version, and then what `torch.save` makes of a dict of the Python objects.
"""

import io
import json
import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .. import _core
from ..options import Options
from ..poptorch_core import Error

_VERSION = 1

Filename = str | os.PathLike[str]


@dataclass(frozen=True)
class Saved:
    is_training: bool
    #: Whether each layer was in training mode when it was compiled.
    modes: dict[str, bool]
    rng_state: list[int] | None
    options: Options
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Both are `None` if the model was not exported.
    model: Any
    optimizer: torch.optim.Optimizer | None


_IN_HEADER = ("is_training", "modes", "rng_state")
_PICKLED = ("options", "args", "kwargs", "model", "optimizer")


def path_of(filename: Filename) -> str:
    path = Path(filename)
    return str(path / "model.poptorch" if path.is_dir() or os.fspath(filename).endswith(os.sep) else path)


def write(filename: Filename, session: _core.Session, saved: Saved) -> None:
    header = {"version": _VERSION, "release": _core.__version__} | {key: getattr(saved, key) for key in _IN_HEADER}
    metadata = io.BytesIO()
    metadata.write(json.dumps(header).encode() + b"\n")
    objects = io.BytesIO()
    try:
        torch.save({key: getattr(saved, key) for key in _PICKLED}, objects)
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as problem:
        cure = "define its classes at the top level of a module, or pass `export_model=False`"
        raise Error(f"the model or its arguments cannot be pickled: {problem}; {cure}") from problem
    metadata.write(objects.getbuffer())
    path = path_of(filename)
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    except OSError as problem:
        raise Error(f"cannot make the folder for {path}: {problem}") from None
    session.save(path, metadata.getvalue())


def read(path: str) -> Saved:
    line, _, objects = _core.executable_metadata(path).partition(b"\n")
    try:
        header = json.loads(line)
        version, release = header["version"], header["release"]
    except (ValueError, KeyError, TypeError):
        raise Error(
            f"{path} was not written from Python; give a file that `save` or `compileAndExport` wrote"
        ) from None
    if version != _VERSION:
        raise AssertionError(
            f"PopTorch version mismatch: {path} has format {version}, from release {release}, and this release reads "
            f"format {_VERSION}; save it again"
        )
    try:
        pickled = torch.load(io.BytesIO(objects), weights_only=False)
    except (pickle.UnpicklingError, AttributeError, ImportError, RuntimeError, EOFError) as problem:
        raise Error(f"cannot unpickle what {path} holds: {problem}; make the model's classes importable") from problem
    return Saved(**{key: header[key] for key in _IN_HEADER}, **{key: pickled[key] for key in _PICKLED})
