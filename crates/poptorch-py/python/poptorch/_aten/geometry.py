"""Distances, cross products, traces and determinants."""

import math
from typing import NoReturn

import torch

from .._active import tracer
from .positions import gather
from .table import Unsupported, decomposition, expected, rule
from .value import Value, concat, constant, full, op, where, with_gradient_of
from .views import diagonal, transpose

#: With more rows than this, PyTorch finds Euclidean distances by a matrix product.
_FEW_ROWS = 25


@rule("linalg_cross", promote=2)
def cross(x: Value, y: Value, *, dim: int) -> Value:
    (a, b, c), (d, e, f) = ([each.slice(dim, at, at + 1) for at in range(3)] for each in (x, y))
    return concat([b * f - c * e, c * d - a * f, a * e - b * d], dim)


@rule("trace", promote=1)
def trace(x: Value) -> Value:
    return diagonal(x, 0, 0, 1).sum()


@rule("linalg_det")
def det(x: Value) -> Value:
    return op("det", x)


@rule("_cdist_forward", promote=2)
def cdist(x: Value, y: Value, order: float, mode: int | None) -> Value:
    if order == 2 and (mode == 1 or (not mode and max(x.shape[-2], y.shape[-2]) > _FEW_ROWS)):
        return euclidean_distances(x, y)
    return _length(x.unsqueeze(-2) - y.unsqueeze(-3), order)


@rule("_euclidean_dist", promote=2)
def euclidean_distances(x: Value, y: Value) -> Value:
    squares = (x * x).sum([-1], keep=True) + (y * y).sum([-1]).unsqueeze(-2) - (x * 2) @ transpose(y, -2, -1)
    return _root(squares, 2)


@rule("_pdist_forward", promote=1)
def pdist(x: Value, order: float) -> Value:
    with tracer().paused():
        firsts, seconds = map(constant, torch.triu_indices(x.shape[0], x.shape[0], 1))
    return _length(gather(x, firsts) - gather(x, seconds), order)


@rule("_fft_r2c", "_fft_c2r", "_fft_c2c", "complex", "polar", is_checked=False)
@decomposition("view_as_complex", is_checked=False)
def make_complex(*_: object) -> NoReturn:
    raise Unsupported(
        "needs complex tensors, which there are none of; keep the real and the imaginary parts in real tensors, "
        "and write a Fourier transform as products with cosines and sines"
    )


def _length(x: Value, order: float) -> Value:
    """The norm along the last axis, whose gradient is zero where there is none."""
    if x.numel == 0:
        return full(expected()[1], 0, x.dtype)
    if order == 0:
        return x.ne(0).to(x.dtype).sum([-1])
    if order == 1:
        return abs(x).sum([-1])
    if order == 2:
        return _root((x * x).sum([-1]), 2)
    if order == math.inf:
        # Each of the greatest has the whole gradient.
        greatest = abs(x.detach()).reduce("max", [-1], keep=True)
        return with_gradient_of(greatest, where(abs(x).eq(greatest), abs(x), 0).sum([-1], keep=True)).squeeze(-1)
    return _root(_power(abs(x), order).sum([-1]), order)


def _root(x: Value, order: float) -> Value:
    return _power(x, 1 / order)


def _power(x: Value, exponent: float) -> Value:
    """Zero, with no gradient, where `x` is not positive."""
    base = where(x <= 0, 1, x)
    return where(x <= 0, 0, op("sqrt", base) if exponent == 0.5 else op("pow", base, x.like(exponent)))
