"""Ops that say something about a model and change none of its results."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from .._active import ACTIVE
from .._placement.strategies import require
from ..enums import MatMulSerializationMode
from ..poptorch_core import Error
from .common import apply_custom, check_tensors, marked, noted


def isRunningOnIpu() -> bool:
    """Whether the calling code is being captured by `inferenceModel` or `trainingModel`."""
    return ACTIVE.get() is not None


def identity_loss(x: torch.Tensor, reduction: str) -> torch.Tensor:
    """Marks the "sum" or the "mean" of `x`, or with "none" `x` itself, as a loss, and returns it."""
    check_tensors("identity_loss", x=x)
    require(
        reduction in ("sum", "mean", "none"), f'Unsupported reduction type {reduction!r}: use "sum", "mean" or "none"'
    )
    loss = x if reduction == "none" else x.sum() if reduction == "sum" else x.mean()
    if active := ACTIVE.get():
        active.mark_loss(loss)
        active.has_explicit_loss = True
    return loss


def nop(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, through an op that is never optimised away, and that nothing is fused across."""
    check_tensors("nop", tensor=tensor)
    return apply_custom(("poptorch", "nop", 1), [tensor], {})[0] if isRunningOnIpu() else tensor


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Marks tensors, or lists of them, to be stored and not computed again. One argument comes back bare."""

    def mark(each: Any) -> Any:
        if isinstance(each, list | tuple):
            return type(each)(map(mark, each))
        check_tensors("recomputationCheckpoint", tensors=each)
        return marked(each, "recomputation", checkpoint=True)

    return mark(tensors[0] if len(tensors) == 1 else tensors)


def set_available_memory(tensor: torch.Tensor, available_memory_proportion: float) -> torch.Tensor:
    """Hints at the share of an IPU tile's memory that the op which made `tensor` may use."""
    check_tensors("set_available_memory", tensor=tensor)
    if not isinstance(available_memory_proportion, int | float) or not 0 <= available_memory_proportion <= 1:
        raise Error(f"`available_memory_proportion` must be a number from 0 to 1, not {available_memory_proportion!r}")
    if active := ACTIVE.get():
        active.builder.set_available_memory(active.read(tensor).id, available_memory_proportion)
    return tensor


def serializedMatMul(
    lhs: torch.Tensor, rhs: torch.Tensor, mode: MatMulSerializationMode, factor: int = 0, keep_precision: bool = False
) -> torch.Tensor:
    """`lhs @ rhs`, made in `factor` pieces along the dimension that `mode` names."""
    check_tensors("serializedMatMul", lhs=lhs, rhs=rhs)
    require(isinstance(mode, MatMulSerializationMode), f"`mode` must be a MatMulSerializationMode, not {mode!r}")
    require(isinstance(factor, int) and factor >= 0, f"`factor` must be an int from 0 up, not {factor!r}")
    require(isinstance(keep_precision, bool), f"`keep_precision` must be a bool, not {keep_precision!r}")
    product = torch.matmul(lhs, rhs)
    if mode != MatMulSerializationMode.Disabled and (active := ACTIVE.get()):
        active.builder.serialise_matmul(active.read(product).id, mode.value, factor, keep_precision)
    return product


class NameScope:
    """A context manager whose name leads the labels of its ops, in errors and profiles."""

    def __init__(self, name: str) -> None:
        require(isinstance(name, str), f"the name of a NameScope must be a string, not {name!r}")
        self._name = name

    def __enter__(self) -> None:
        if active := ACTIVE.get():
            active.scopes.append(self._name)

    def __exit__(self, *_: object) -> None:
        if active := ACTIVE.get():
            active.scopes.pop()


class Attribute:
    """A context manager that tags its ops, for tools that read the graph: `Attribute(owner={"team": "search"})`."""

    def __init__(self, **dicts: Mapping[str, str]) -> None:
        for name, pairs in dicts.items():
            if not isinstance(pairs, Mapping) or not all(isinstance(key, str) for key in pairs):
                raise Error(f"the attribute `{name}` must be a dict whose keys are strings, not {pairs!r}")
        self._dicts = dicts
        self._open: list[AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        self._open.append(noted(self._dicts))
        self._open[-1].__enter__()

    def __exit__(self, *_: object) -> None:
        self._open.pop().__exit__(None, None, None)
