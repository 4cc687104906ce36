"""The losses that compare values, and the marking of every built-in loss."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch.nn import functional

from .._active import tracer
from .._capture.callers import running_frame
from .._capture.functions import intercepts
from .layer_operands import broadcast_shape, input_gradient, require, require_fit
from .numerics import working_type
from .table import LOSSES, rule, tensor
from .value import Value, op, where, with_gradient_of

#: ATen's numbers for the reductions.
NONE, MEAN, SUM = range(3)

#: PyTorch's bounds on a binary cross-entropy's logarithms, and on the divisor in its gradient.
_LEAST_LOGARITHM, _LEAST_VARIANCE = -100, 1e-12

# PyTorch defines these by other operators.
LOSSES.update(["cosine_embedding_loss", "hinge_embedding_loss", "kl_div", "l1_loss", "margin_ranking_loss"])
LOSSES.update(["poisson_nll_loss", "triplet_margin_loss"])


def loss(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Defines operators whose first result is marked as a loss."""
    LOSSES.update(names)
    return rule(*names, is_checked=False)


def with_backward(name: str, forward: Callable[..., Value], unused: int = 0) -> None:
    """Defines a backward operator that takes a gradient, the arguments of `forward`, and some that are `unused`."""

    @rule(name, is_checked=False)
    def backward(seed: Value, x: Value, *rest: Any) -> Value:
        return input_gradient(lambda x: forward(x, *rest[: len(rest) - unused]), x, seed)


def reduced(losses: Value, reduction: int) -> Value:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _compared(x: Value, target: Value) -> tuple[Value, Value, torch.dtype]:
    """Both in the type that the loss is computed in, and the type of its result."""
    broadcast_shape(x.shape, target.shape)
    floats = [each for each in (x, target) if each.dtype.is_floating_point]
    require(floats, f"this loss is not implemented for {x.dtype}; convert its input to floats")
    dtype = reduce(torch.promote_types, [each.dtype for each in [each for each in floats if each.ndim] or floats])
    return x.to(working_type(dtype)), target.to(working_type(dtype)), dtype


def _weighted(losses: Value, weight: Value | None) -> Value:
    if weight is None:
        return losses
    require_fit(weight, losses.shape, "the weight")
    return losses * weight.to(losses.dtype)


@loss("mse_loss")
def mse_loss(x: Value, target: Value, reduction: int) -> Value:
    x, target, dtype = _compared(x, target)
    error = x - target
    return reduced(error * error, reduction).to(dtype)


def _huber(error: Value, delta: float) -> Value:
    size = abs(error)
    # The square is of a bounded error, or else an infinite one would have a gradient of NaN.
    near = where(size < delta, error, 0)
    return where(size < delta, near * near * 0.5, (size - 0.5 * delta) * delta)


@loss("huber_loss")
def huber_loss(x: Value, target: Value, reduction: int, delta: float) -> Value:
    require(delta > 0, "huber_loss does not support non-positive values for delta.")
    x, target, dtype = _compared(x, target)
    return reduced(_huber(x - target, delta), reduction).to(dtype)


@loss("smooth_l1_loss")
def smooth_l1_loss(x: Value, target: Value, reduction: int, beta: float) -> Value:
    require(beta >= 0, "smooth_l1_loss does not support negative values for beta.")
    x, target, dtype = _compared(x, target)
    return reduced(_huber(x - target, beta) / beta if beta else abs(x - target), reduction).to(dtype)


@loss("soft_margin_loss")
def soft_margin_loss(x: Value, target: Value, reduction: int) -> Value:
    wide, target, _ = _compared(x, target)
    return reduced(op("softplus", -wide * target), reduction).to(x.dtype)


@loss("binary_cross_entropy")
def binary_cross_entropy(x: Value, target: Value, weight: Value | None, reduction: int) -> Value:
    x, target, dtype = _compared(x, target)
    fixed = x.detach()
    of_one, of_zero = (each.maximum(_LEAST_LOGARITHM) for each in (op("log", fixed), op("log1p", -fixed)))
    losses = (target - 1) * of_zero - target * of_one
    if x.varies:
        losses += (x - fixed) * ((fixed - target.detach()) / ((1 - fixed) * fixed).maximum(_LEAST_VARIANCE))
    return reduced(_weighted(losses, weight), reduction).to(dtype)


@loss("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    x: Value, target: Value, weight: Value | None, positive_weight: Value | None, reduction: int
) -> Value:
    x, target, dtype = _compared(x, target)
    surprise = op("softplus", -x)
    if positive_weight is not None:
        require_fit(positive_weight, x.shape, "pos_weight")
        surprise *= (positive_weight.to(x.dtype) - 1) * target + 1
    return reduced(_weighted((1 - target) * x + surprise, weight), reduction).to(dtype)


for _forward in (mse_loss, huber_loss, smooth_l1_loss, soft_margin_loss, binary_cross_entropy):
    with_backward(f"{_forward.__name__}_backward", _forward)

#: These do some or all of their arithmetic in Python, so no operator's result is the loss.
_WRITTEN_IN_PYTHON = "huber_loss kl_div mse_loss multilabel_soft_margin_loss triplet_margin_with_distance_loss"


@intercepts(*(getattr(functional, name) for name in _WRITTEN_IN_PYTHON.split()))
def _marked(func: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    result: torch.Tensor = func(*args, **kwargs)
    tracer().mark_loss(result)
    return result


@intercepts(functional.l1_loss)
def _l1_loss(func: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """PyTorch forgets to hand its `weight` on."""
    frame = running_frame(functional.__name__, "l1_loss")
    weight = None if frame is None else frame.f_locals.get("weight")
    return _marked(func, *args, **(kwargs if weight is None else kwargs | {"weight": weight}))


@intercepts(getattr(functional, "linear_cross_entropy", None))
def _linear_cross_entropy(func: Any, *args: Any, options: object = None, **kwargs: Any) -> torch.Tensor:
    """Its options say only how eager PyTorch is to cut the work up."""
    return _marked(func, *args, **kwargs)


@intercepts(functional.gaussian_nll_loss)
def _gaussian_nll_loss(func: Any, x: torch.Tensor, target: torch.Tensor, var: Any, **settings: Any) -> torch.Tensor:
    """PyTorch looks for negative variances in Python. Here one gives a loss of NaN."""
    if not isinstance(var, torch.Tensor):
        var = torch.full_like(x, var) if var >= 0 else func(x, target, var, **settings)
    if var.shape == x.shape[:-1] != x.shape:
        var = var.unsqueeze(-1)
    if var.ndim != x.ndim or any(size not in (1, wanted) for size, wanted in zip(var.shape, x.shape, strict=True)):
        raise ValueError("var is of incorrect size")
    reductions = {"none": NONE, "mean": MEAN, "sum": SUM}
    if settings["reduction"] not in reductions:
        raise ValueError(f"{settings['reduction']} is not valid")
    mean, observed, dtype = _compared(tracer().operand(x), tracer().operand(target))
    given, error = tracer().operand(var).to(mean.dtype), mean - observed
    variance = with_gradient_of(where(given < 0, given, given.maximum(settings["eps"])), given)
    losses = (op("log", variance) + error * error / variance) * 0.5
    losses = losses + 0.5 * math.log(math.tau) if settings["full"] else losses
    return _marked(tensor, reduced(losses, reductions[settings["reduction"]]).to(dtype))
