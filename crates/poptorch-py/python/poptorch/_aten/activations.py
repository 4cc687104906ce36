"""Activations and softmax, with the backward operators that PyTorch has for them."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .logic import clamp
from .numerics import require_float
from .table import expected, rule
from .value import Value, full, op, pull_back, where


@rule("relu")
def relu(x: Value) -> Value:
    return op("relu", x)


@rule("sigmoid", promote=1)
def sigmoid(x: Value) -> Value:
    return op("sigmoid", x)


@rule("silu", promote=1)
def silu(x: Value) -> Value:
    return x * sigmoid(x)


@rule("gelu")
def gelu(x: Value, *, approximate: str) -> Value:
    if approximate not in ("none", "tanh"):
        raise RuntimeError("approximate argument must be either none or tanh.")
    return op("gelu" if approximate == "none" else "gelu_tanh", x)


@rule("mish", promote=1)
def mish(x: Value) -> Value:
    return x * op("tanh", op("softplus", x))


@rule("leaky_relu")
def leaky_relu(x: Value, slope: float) -> Value:
    return op("leaky_relu", x, slope=slope)


@rule("_prelu_kernel")
def prelu(x: Value, slope: Value) -> Value:
    return op("prelu_broadcast", x, slope)


@rule("elu", promote=1)
def elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    if input_scale == 1:
        return op("elu", x, alpha=alpha) * scale
    # The exponential of a positive element could overflow, and spoil the gradient.
    return where(x > 0, x, op("expm1", where(x > 0, 0, x) * input_scale) * alpha) * scale


@rule("celu", promote=1)
def celu(x: Value, alpha: float) -> Value:
    if alpha == 0:
        raise RuntimeError("ZeroDivisionError: alpha cannot be 0 for CELU")
    return elu(x, alpha, 1, 1 / alpha)


@rule("softplus", promote=1)
def softplus(x: Value, beta: float, threshold: float) -> Value:
    scaled = x * beta
    curve = op("softplus", scaled)
    return where(scaled > threshold, x, curve if beta == 1 else curve / beta)


@rule("log_sigmoid", promote=1)
def log_sigmoid(x: Value) -> Value:
    return -op("softplus", -x)


@rule("log_sigmoid_forward", promote=1)
def log_sigmoid_forward(x: Value) -> tuple[Value, Value]:
    """The second result is for the backward operator, which here has no use for it."""
    dtype, shape = expected(1)
    return log_sigmoid(x), full(shape, 0, dtype)


@rule("hardsigmoid", promote=1)
def hardsigmoid(x: Value) -> Value:
    require_float(x, "hardsigmoid")
    return (op("clip", x, x.like(-3), x.like(3)) + 3) / 6


@rule("hardswish")
def hardswish(x: Value) -> Value:
    return op("hard_swish", x)


@rule("threshold", promote=3)
def threshold(x: Value, limit: Value, filling: Value) -> Value:
    return where(x <= limit, filling, x)


@rule("hardshrink")
def hardshrink(x: Value, limit: float) -> Value:
    return where(abs(x) <= limit, 0, x)


@rule("softshrink", promote=1)
def softshrink(x: Value, limit: float) -> Value:
    return where(abs(x) <= limit, 0, x - where(x < 0, -limit, x.like(limit)))


@rule("glu", promote=1)
def glu(x: Value, dim: int) -> Value:
    half = x.shape[dim] // 2
    return x.slice(dim, None, half) * sigmoid(x.slice(dim, half))


def _along(name: str, x: Value, dim: int) -> Value:
    axis = x.axis(dim)
    return op(name, x.to(expected()[0]).reshape(x.shape or (1,)), axis=axis).reshape(x.shape)


@rule("_softmax", "softmax.int")
def softmax(x: Value, dim: int, *_: object) -> Value:
    return _along("softmax", x, dim)


@rule("_log_softmax", "log_softmax.int")
def log_softmax(x: Value, dim: int, *_: object) -> Value:
    return _along("log_softmax", x, dim)


@rule("_safe_softmax")
def safe_softmax(x: Value, dim: int, *_: object) -> Value:
    """Scores that are all minus infinity give zeros."""
    is_masked = x.detach().reduce("max", [dim], keep=True).eq(-math.inf)
    return where(is_masked, 0, softmax(where(is_masked, 0, x), dim))


def _backward_of(function: Callable[..., Value]) -> Callable[..., Value]:
    """The rule that takes the result's gradient, and then the arguments of `function`."""

    def backward(dy: Value, x: Value, *args: Any, **kwargs: Any) -> Value:
        return pull_back(lambda x: function(x, *args, **kwargs), [x], dy)[0]

    return backward


for _function in (silu, gelu, mish, softplus, hardsigmoid, hardswish, hardshrink, softshrink, glu):
    rule(f"{_function.__name__}_backward", promote=2)(_backward_of(_function))
rule("log_sigmoid_backward", promote=2)(_backward_of(lambda x, _: log_sigmoid(x)))
rule("hardtanh_backward", promote=4)(_backward_of(clamp))


@rule("threshold_backward", promote=3)
def threshold_backward(dy: Value, x: Value, limit: Value) -> Value:
    return where(x <= limit, 0, dy)


@rule("leaky_relu_backward", promote=2)
def leaky_relu_backward(dy: Value, x: Value, slope: float, _: bool) -> Value:
    return where(x > 0, dy, dy * slope)


@rule("_prelu_kernel_backward", promote=3)
def prelu_backward(dy: Value, x: Value, slope: Value) -> tuple[Value, Value]:
    return where(x > 0, dy, dy * slope), where(x > 0, 0, dy * x)


@rule("elu_backward", promote=1)
def elu_backward(dy: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value) -> Value:
    x = x.to(dy.dtype)
    curve = x + alpha * scale if is_result else op("exp", where(x > 0, 0, x) * input_scale) * (alpha * scale)
    return dy * where(x > 0, scale, curve * input_scale)


@rule("sigmoid_backward", promote=2)
def sigmoid_backward(dy: Value, y: Value) -> Value:
    return dy * (1 - y) * y


@rule("tanh_backward", promote=2)
def tanh_backward(dy: Value, y: Value) -> Value:
    return dy * (1 - y * y)


@rule("_softmax_backward_data", promote=2)
def softmax_backward(dy: Value, y: Value, dim: int, _: torch.dtype) -> Value:
    return (dy - (dy * y).sum([dim], keep=True)) * y


@rule("_log_softmax_backward_data", promote=2)
def log_softmax_backward(dy: Value, y: Value, dim: int, _: torch.dtype) -> Value:
    return dy - op("exp", y) * dy.sum([dim], keep=True)
