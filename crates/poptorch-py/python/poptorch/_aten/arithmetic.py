"""Arithmetic on each element."""

import torch

from .table import rule
from .value import Value, op


@rule("add", promote=2)
def add(x: Value, y: Value, alpha: float = 1) -> Value:
    if x.dtype == torch.bool:
        return x | y if alpha else x | (y & ~y)
    return x + y * alpha


@rule("sub", promote=2)
def sub(x: Value, y: Value, alpha: float = 1) -> Value:
    return x - y * alpha


@rule("mul", promote=2)
def mul(x: Value, y: Value) -> Value:
    return x & y if x.dtype == torch.bool else x * y


@rule("relu", promote=1)
def relu(x: Value) -> Value:
    return op("relu", x)
