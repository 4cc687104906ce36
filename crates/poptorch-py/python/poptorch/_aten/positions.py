"""What the operators that read and write by index have in common."""

import math
from collections.abc import Callable

import torch

from .value import Value, full, iota, op, where

#: Makes updates to a tensor, at places that it knows: by `replace`, `add`, `mul`, `max` or `min`.
Scatter = Callable[[Value, Value, str], Value]


def check_integers(index: Value, what: str) -> None:
    if index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"{what} must be a tensor of int64 or int32, not of {index.dtype}")


def from_start(index: Value, size: int) -> Value:
    """`index`, for an operator that never counts from the end, as the builder does: a negative one is out of range."""
    return where(index < 0, index - size, index)


def required(condition: Value, index: Value, size: int) -> Value:
    """`index` into an axis of `size`, which stops the step, as one out of range, unless `condition` holds."""
    return where(condition, index, size)


def gather(x: Value, index: Value, axis: int = 0) -> Value:
    """The slices that `index` names, whose shape takes the place of `axis`."""
    return op("gather", x, index, axis=axis)


def gather_elements(x: Value, index: Value, axis: int) -> Value:
    return op("gather_elements", x, index, axis=axis)


def flat(x: Value) -> Value:
    return x.reshape([x.numel])


def with_axis(x: Value) -> Value:
    """`x`, or a vector in place of a scalar."""
    return x.reshape(x.shape or [1])


def resized(shape: tuple[int, ...], axis: int, *sizes: int) -> tuple[int, ...]:
    """`shape` with `sizes` in the place of `axis`, which is counted from the start."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def numbered(x: Value, axis: int) -> Value:
    """The position along `axis`, in a shape that broadcasts with that of `x`."""
    return iota(x.shape[axis]).reshape(resized((1,) * x.ndim, axis, x.shape[axis]))


def counts(index: Value, size: int) -> Value:
    """How often each number below `size` is among `index`."""
    return to_slices(index, 0)(full([size], 0, torch.int64), full(index.shape, 1, torch.int64), "add")


def first_true(mask: Value, count: int) -> Value:
    """The positions of the first `count` true elements of a vector, followed if need be by those of false ones."""
    return op("argsort", mask, axis=0, descending=True).slice(0, 0, count)


def to_slices(index: Value, axis: int) -> Scatter:
    """Updates the slices that `gather` reads."""
    return _scatter("scatter", index, axis)


def to_elements(index: Value, axis: int) -> Scatter:
    """Updates the elements that `gather_elements` reads."""
    return _scatter("scatter_elements", index, axis)


def _scatter(name: str, index: Value, axis: int) -> Scatter:
    def scatter(x: Value, updates: Value, combine: str) -> Value:
        if updates.numel == 0:
            return x
        if x.dtype == torch.bool and combine != "replace":
            combine = {"add": "max", "mul": "min"}.get(combine, combine)
            return scatter(x.to(torch.uint8), updates.to(torch.uint8), combine).to(torch.bool)
        if combine == "replace" and updates.varies:
            # PyTorch gives a gradient even to an update that another overwrites, as it does to one that is added.
            zeros = -where(abs(updates) < math.inf, updates.detach() - updates, 0)
            return scatter(scatter(x, updates.detach(), "replace"), zeros, "add")
        return op(name, x, index, updates, axis=axis, combine=combine)

    return scatter
