"""Who is calling, for the few places where PyTorch's own Python hides what a capture needs."""

import sys
from collections.abc import Iterator
from types import FrameType

import torch
from torch.nn.modules.batchnorm import _BatchNorm


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def running_frame(module: str, function: str) -> FrameType | None:
    """The innermost call of `function` in `module` that has not returned."""
    named = (frame for frame in _frames() if frame.f_code.co_name == function)
    return next((frame for frame in named if frame.f_globals.get("__name__") == module), None)


def batch_counter() -> torch.Tensor | None:
    """The count of batches of the module that is running, if that is a batch norm with `momentum=None`.

    Such a module divides by its count in Python, where the count is not known. It is told NaN, and the operator
    replaces a momentum of NaN by that division in the graph.
    """
    owners = (frame.f_locals.get("self") for frame in _frames() if frame.f_code.co_varnames[:1] == ("self",))
    module = next((owner for owner in owners if isinstance(owner, torch.nn.Module)), None)
    return module.num_batches_tracked if isinstance(module, _BatchNorm) and module.momentum is None else None
