"""Operators that make a tensor from numbers."""

from collections.abc import Callable

import torch

from .._active import tracer
from .numerics import typed
from .table import expected, rule
from .value import Operand, Value, constant, full, iota, op, where

_TABLES = "tril_indices triu_indices range bartlett_window blackman_window hamming_window hann_window kaiser_window"


def filled(number: float) -> Value:
    dtype, shape = expected()
    return full(shape, number, dtype)


@rule("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")
@rule("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")
@rule("prims::empty", "prims::empty_strided", "prims::empty_permuted")
def zeros(*_: object) -> Value:
    return filled(0)


@rule("ones", "ones_like", "new_ones")
def ones(*_: object) -> Value:
    return filled(1)


@rule("full", "full_like", "new_full", "scalar_tensor", "fill")
@rule("prims::full", "prims::full_like", "prims::scalar_tensor", "prims::fill")
def fill(*arguments: Operand) -> Value:
    dtype, shape = expected()
    return typed(arguments[-1], dtype).expand(shape)


@rule("arange")
def arange(*bounds: float) -> Value:
    return progression(start=bounds[0] if len(bounds) > 1 else 0, step=bounds[2] if len(bounds) > 2 else 1)


@rule("prims::iota")
def progression(*_: int, start: float, step: float) -> Value:
    dtype, (count,) = expected()
    steps = iota(count, torch.float64 if dtype.is_floating_point else torch.int64) * step
    return steps + start if start else steps


@rule("linspace")
def linspace(start: Operand, end: Operand, count: int) -> Value:
    first, last = (typed(each, expected()[0]).to(torch.float64).detach() for each in (start, end))
    counts, step = iota(count, torch.float64), (last - first) / max(count - 1, 1)
    # Going from the nearer end gives both ends exactly.
    return where(counts < max(count // 2, 1), first + counts * step, last - (count - 1 - counts) * step)


@rule("logspace")
def logspace(start: Operand, end: Operand, count: int, base: float) -> Value:
    return op("pow", typed(base, torch.float64), linspace(start, end, count))


@rule("eye")
def eye(*_: int) -> Value:
    rows, columns = expected()[1]
    return iota(rows).unsqueeze(1).eq(iota(columns))


def _table(name: str) -> Callable[..., Value]:
    """These take no tensor, so that what PyTorch gives when the model is compiled is a constant."""

    def make(*numbers: float, dtype: torch.dtype | None) -> Value:
        with tracer().paused():
            elements = getattr(torch.ops.aten, name)(*numbers, **({} if dtype is None else {"dtype": dtype}))
        return constant(elements)

    return make


for _name in _TABLES.split():
    rule(_name, is_checked=False)(_table(_name))
