"""What the process's surroundings say: environment variables, and the IPUs that are present.

The variables that choose a device or a cache are read by the Rust crates.
"""

import json
import os
from pathlib import Path

from . import _core
from .poptorch_core import Error

_VERSION_NUMBERS = {"ipu1": 1, "ipu2": 2, "ipu21": 21}
_MOST_IPUS = 64


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Whether there is a device of so many IPUs, free or not. It is false if the environment chooses the IPU model."""
    if _core.Options().device() == "ipu-model":
        return False
    return 1 <= num_ipus <= _MOST_IPUS and bool(_core.ipu_versions(num_ipus))


def ipuHardwareVersion() -> int:
    """The version of the IPUs that are present: 1, 2 or 21, or -1 for any other."""
    versions = _core.ipu_versions(1)
    if not versions:
        raise AssertionError("No IPU hardware is present; ask ipuHardwareIsAvailable() first")
    return _VERSION_NUMBERS.get(versions[0], -1)


def export_file() -> Path | None:
    """Where each model that is compiled is to be written as ONNX."""
    path = os.environ.get("POPTORCH_EXPORT_PROTO_FILE")
    return Path(path) if path else None


def json_object(name: str) -> dict[str, object]:
    """The JSON object in the variable `name`. It is empty if the variable is."""
    text = os.environ.get(name) or "{}"
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise Error(f'{name} cannot be `{text}`; give a JSON object, such as {{"name": "value"}}, or unset it')
    return found


def integer(name: str, default: int) -> int:
    """The whole number in the variable `name`."""
    text = os.environ.get(name)
    try:
        return int(text) if text else default
    except ValueError:
        raise Error(f"{name} cannot be `{text}`; give a whole number, or unset it") from None


def is_true(value: object) -> bool:
    """Whether a flag in Poplar's JSON is on. They are written both as strings and as booleans."""
    return str(value).lower() == "true"
