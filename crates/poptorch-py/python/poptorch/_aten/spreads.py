"""Variances and the norms of vectors."""

import math

import torch

from .arithmetic import raised
from .numerics import flat_at_zero, promoted, require_float
from .reductions import Dims, axes_of
from .table import rule
from .value import Value, op, where


def _root(x: Value, degree: float = 2) -> Value:
    return flat_at_zero(lambda x: raised(x, 1 / degree), x)


@rule("var_mean.correction", promote=1)
def var_mean(x: Value, dims: Dims, *, correction: float | None, keepdim: bool) -> tuple[Value, Value]:
    require_float(x, "a variance")
    axes = axes_of(x, dims)
    mean = x.mean(axes, keep=True)
    freedom = max(math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction), 0)
    # The deviations add up to zero, so no gradient would come through the mean.
    variance = raised(x - mean.detach(), 2).sum(axes, keepdim) / freedom
    return variance, mean.reshape(variance.shape)


@rule("std_mean.correction", promote=1)
def std_mean(x: Value, dims: Dims, *, correction: float | None, keepdim: bool) -> tuple[Value, Value]:
    variance, mean = var_mean(x, dims, correction=correction, keepdim=keepdim)
    return _root(variance), mean


@rule("var.correction", "prims::var", promote=1)
def var(x: Value, dims: Dims, correction: float | None, keepdim: bool = False, **_: object) -> Value:
    return var_mean(x, dims, correction=correction, keepdim=keepdim)[0]


@rule("std.correction", promote=1)
def std(x: Value, dims: Dims, *, correction: float | None, keepdim: bool) -> Value:
    return _root(var(x, dims, correction, keepdim))


@rule("linalg__powsum", promote=1)
def sum_of_powers(x: Value, order: float, dims: Dims, keep: bool) -> Value:
    powers = raised(x, 2) if order == 2 else flat_at_zero(lambda x: raised(abs(x), order), x)
    return powers.sum(axes_of(x, dims), keep)


@rule("linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim", "norm.ScalarOpt_dtype", "norm.ScalarOpt_dim_dtype")
def vector_norm(x: Value, order: float | None, dims: Dims = None, keep: bool = False) -> Value:
    x, order, axes = promoted(x), 2 if order is None else order, axes_of(x, dims)
    if order == 0:
        return x.to(torch.bool).to(x.dtype).sum(axes, keep)
    if math.isinf(order):
        return abs(x).reduce("max" if order > 0 else "min", axes, keep)
    return abs(x).sum(axes, keep) if order == 1 else _root(sum_of_powers(x, order, dims, keep), order)


@rule("dist", promote=2)
def dist(x: Value, y: Value, order: float) -> Value:
    return vector_norm(x - y, order)


@rule("renorm", promote=1)
def renorm(x: Value, order: float, dim: int, limit: float) -> Value:
    norms = vector_norm(x, order, [axis for axis in range(x.ndim) if axis != x.axis(dim)], keep=True)
    is_over = norms > limit
    return x * where(is_over, op("reciprocal", where(is_over, norms, 1) + 1e-7) * limit, 1)
