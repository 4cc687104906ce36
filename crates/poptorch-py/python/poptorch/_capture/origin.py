"""The user's line of source, and the layer, that an operator is called from."""

import os
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import NamedTuple

import torch

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_MODULE_CALL = torch.nn.Module._call_impl.__code__


class Origin(NamedTuple):
    layer: str | None
    location: tuple[str, int] | None

    def __str__(self) -> str:
        place = "an unknown line" if self.location is None else "{}:{}".format(*self.location)
        return f"{place}, in layer `{self.layer}`" if self.layer else place


def find_origin(layer_names: Mapping[int, str], excludes: Sequence[str]) -> Origin:
    """The innermost module whose id is in `layer_names`, and line in a file whose path has none of `excludes`."""
    layer, location = None, None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (location is None or (layer is None and layer_names)):
        file = frame.f_code.co_filename
        if frame.f_code is _MODULE_CALL:
            layer = layer_names.get(id(frame.f_locals["self"])) if layer is None else layer
        elif location is None and not file.startswith((_PACKAGE, _TORCH)) and not any(map(file.__contains__, excludes)):
            location = file, frame.f_lineno or 0
        frame = frame.f_back
    return Origin(layer or None, location)
