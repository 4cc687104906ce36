"""Totals, extremes and their positions, and running totals."""

from collections.abc import Sequence
from typing import TypeAlias

import torch

from .numerics import is_nan
from .table import expected, rule
from .value import Value, iota, op, where

Dims: TypeAlias = Sequence[int] | int | None


def axes_of(x: Value, dims: Dims) -> list[int]:
    """The axes that PyTorch reduces: all of them, if none is named."""
    named = [x.axis(dim) for dim in ([dims] if isinstance(dims, int) else dims or [])]
    return named if named and x.ndim else list(range(x.ndim))


def _summable(x: Value) -> Value:
    """`x` in the result's type, except that booleans are counted."""
    x = x.to(expected()[0])
    return x.to(torch.int64) if x.dtype == torch.bool else x


@rule("sum", "prims::sum")
def sum_(x: Value, dims: Dims = None, keep: bool = False, **_: object) -> Value:
    return _summable(x).sum(axes_of(x, dims), keep)


@rule("nansum")
def nansum(x: Value, dims: Dims, keep: bool) -> Value:
    return sum_(where(is_nan(x), 0, x), dims, keep)


@rule("mean")
def mean(x: Value, dims: Dims = None, keep: bool = False) -> Value:
    return _summable(x).mean(axes_of(x, dims), keep)


@rule("prod", "prims::prod")
def prod(x: Value, dims: Dims = None, keep: bool = False, **_: object) -> Value:
    return _summable(x).reduce("product", axes_of(x, dims), keep)


@rule("count_nonzero")
def count_nonzero(x: Value, dims: Dims) -> Value:
    return sum_(x.to(torch.bool), dims)


@rule("logsumexp", promote=1)
def logsumexp(x: Value, dims: Dims, keep: bool) -> Value:
    return x.reduce("log_sum_exp", axes_of(x, dims), keep)


@rule("any")
def any_(x: Value, dims: Dims = None, keep: bool = False) -> Value:
    """Unlike the others, it reduces no axis if it is given an empty list."""
    return x.to(torch.bool).reduce("max", [dims] if isinstance(dims, int) else dims, keep)


@rule("all")
def all_(x: Value, dims: Dims = None, keep: bool = False) -> Value:
    return x.to(torch.bool).reduce("min", [dims] if isinstance(dims, int) else dims, keep)


def _extreme(statistic: str, x: Value, dims: Dims, keep: bool) -> Value:
    axes = axes_of(x, dims)
    if any(x.shape[axis] == 0 for axis in axes):
        raise RuntimeError(f"{statistic}(): Expected reduction dim to have non-zero size.")
    return x.reduce(statistic, axes, keep)


@rule("amax", "max.default", "prims::amax")
def amax(x: Value, dims: Dims = None, keep: bool = False, **_: object) -> Value:
    return _extreme("max", x, dims, keep)


@rule("amin", "min.default", "prims::amin")
def amin(x: Value, dims: Dims = None, keep: bool = False, **_: object) -> Value:
    return _extreme("min", x, dims, keep)


@rule("aminmax")
def aminmax(x: Value, *, dim: int | None, keepdim: bool) -> tuple[Value, Value]:
    return amin(x, dim, keepdim), amax(x, dim, keepdim)


def _position(statistic: str, x: Value, dim: int | None) -> Value:
    """The reduced axis stays. With no `dim` the elements are counted as one row."""
    if dim is None or not x.ndim:
        x, dim = x.reshape([x.numel]), 0
    return op(f"arg{statistic}", x.detach(), axis=dim, keep=True)


@rule("argmax")
def argmax(x: Value, dim: int | None, _: bool) -> Value:
    return _position("max", x, dim).reshape(expected()[1])


@rule("argmin")
def argmin(x: Value, dim: int | None, _: bool) -> Value:
    return _position("min", x, dim).reshape(expected()[1])


def _extreme_and_position(statistic: str, x: Value, dim: int) -> tuple[Value, Value]:
    positions, shape = _position(statistic, x, dim), expected()[1]
    # Of equal elements only the one that is named has a gradient. Without one, the position is often not needed.
    values = op("gather_elements", x, positions, axis=dim) if x.varies and x.ndim else x.reduce(statistic, [dim])
    return values.reshape(shape), positions.reshape(shape)


@rule("max.dim")
def max_along(x: Value, dim: int, _: bool) -> tuple[Value, Value]:
    return _extreme_and_position("max", x, dim)


@rule("min.dim")
def min_along(x: Value, dim: int, _: bool) -> tuple[Value, Value]:
    return _extreme_and_position("min", x, dim)


def _running(name: str, x: Value, dim: int) -> Value:
    axis = x.axis(dim)
    return op(name, x, axis=axis) if x.ndim else x


@rule("cumsum")
def cumsum(x: Value, dim: int) -> Value:
    return _running("cumsum", _summable(x), dim)


@rule("cumprod")
def cumprod(x: Value, dim: int) -> Value:
    return _running("cumprod", _summable(x), dim)


@rule("logcumsumexp", "_logcumsumexp", promote=1)
def logcumsumexp(x: Value, dim: int) -> Value:
    return _running("log_cumsum_exp", x, dim)


@rule("cummax")
def cummax(x: Value, dim: int) -> tuple[Value, Value]:
    x = x.to(torch.uint8) if x.dtype == torch.bool else x
    values = _running("cummax", x, dim)
    counts = iota(x.shape[dim] if x.ndim else 1).reshape(
        [n if at == x.axis(dim) else 1 for at, n in enumerate(x.shape)]
    )
    return values, _running("cummax", where(x.eq(values) | is_nan(x), counts, 0), dim)


@rule("cummin")
def cummin(x: Value, dim: int) -> tuple[Value, Value]:
    # Negation would not reverse the order of unsigned integers, nor move the least signed one.
    reversal = "neg" if x.dtype.is_floating_point else "not" if x.dtype == torch.bool else "bitwise_not"
    values, positions = cummax(op(reversal, x), dim)
    return op(reversal, values.to(x.dtype)), positions
