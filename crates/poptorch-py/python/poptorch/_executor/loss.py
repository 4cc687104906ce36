"""What a training model's gradients start from."""

from collections.abc import Mapping
from dataclasses import is_dataclass

import torch

from .. import _core
from .._aten.value import Value
from .._capture.tracer import Tracer
from .._logging import logger
from ..poptorch_core import Error

_SAME_NUMBER = ("detach", "cast", "reshape", "fork")


def candidates(tracer: Tracer, result: object) -> list[Value]:
    """The entry of `result` that is called `loss`, as in Hugging Face's outputs, or else the marked losses."""
    entry = None
    if isinstance(result, Mapping) and "loss" in result:
        entry = result["loss"]
    elif is_dataclass(result):
        entry = getattr(result, "loss", None)
    if isinstance(entry, torch.Tensor) and not tracer.has_explicit_loss:
        value = tracer.read(entry)
        if value.numel == 1 and value.varies:
            return [value]
    return tracer.final_losses()


def total(loss: Value) -> Value:
    """That whose gradient is the one that seeding `loss` with ones gives."""
    return loss.to(torch.float32).sum() if loss.ndim else loss


def check_count(count: int) -> None:
    if count == 0:
        raise Error(
            "Couldn't find a loss in the model; have `forward` call one of PyTorch's losses, "
            'or mark your own with `poptorch.identity_loss(total, "none")`'
        )
    if count > 1:
        raise Error(
            f"Multiple independent losses found in the model, {count} in all; "
            'add them up, and mark the result with `poptorch.identity_loss(total, "none")`'
        )


def warn_of_later_arithmetic(tracer: Tracer, loss: Value, outputs: Mapping[str, Value]) -> None:
    """A scalar that is computed from the loss looks like what is trained on, but as in PopTorch is not."""
    for name, value in outputs.items():
        is_scalar = value.numel == 1 and value.dtype.is_floating_point
        if is_scalar and tracer.builder.reach([loss.id], [value.id])[0] and not _is_same(tracer, value.id, loss.id):
            logger.warning(
                "the model's %s is computed from its loss, but training minimises the loss as it was before that "
                "arithmetic; to train on the result, mark it with `poptorch.identity_loss`",
                name,
            )
            return


def _is_same(tracer: Tracer, result: _core.Id, loss: _core.Id) -> bool:
    while result != loss:
        producer = _core.producer(tracer.builder, result)
        if producer is None or producer[0] not in _SAME_NUMBER:
            return False
        result = producer[2][0]
    return True
