"""Products of vectors and matrices."""

import math
from collections.abc import Sequence
from string import ascii_letters

import torch

from .layer_operands import broadcast_shape, cast, common_type, require, require_fit
from .numerics import working_type
from .table import rule
from .value import Value, op


@rule("linear", is_checked=False)
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    dtype = common_type(x, weight, bias)
    require(x.ndim and weight.ndim in (1, 2), f"linear cannot take a {x.ndim}D input and a {weight.ndim}D weight")
    x, weight, bias = x.to(dtype), weight.to(dtype), cast(bias, dtype)
    if weight.ndim == 1 or (bias is not None and bias.ndim > 1):
        y = matmul(x, weight.movedim(0, -1))
        return y if bias is None else y + bias
    rows, (outputs, inputs) = math.prod(x.shape[:-1]), weight.shape
    shapes = f"{rows}x{x.shape[-1]} and {inputs}x{outputs}"
    require(x.shape[-1] == inputs, f"mat1 and mat2 shapes cannot be multiplied ({shapes})")
    return op("linear", x.reshape([rows, inputs]), weight, bias).reshape([*x.shape[:-1], outputs])


@rule("matmul", is_checked=False)
def matmul(a: Value, b: Value) -> Value:
    dtype = common_type(a, b)
    require(dtype != torch.bool, "matrix products are not implemented for booleans; convert them to numbers")
    require(a.ndim and b.ndim, f"both arguments to matmul need to be at least 1D, but they are {a.ndim}D and {b.ndim}D")
    shapes = " and ".join("x".join(map(str, x.shape)) for x in (a, b))
    require(a.shape[-1] == b.shape[-2:][0], f"mat1 and mat2 shapes cannot be multiplied ({shapes})")
    broadcast_shape(a.shape[:-2], b.shape[:-2])
    return a.to(dtype) @ b.to(dtype)


def _product(a: Value, b: Value, ranks: tuple[int, int]) -> Value:
    """A product that does not broadcast."""
    found = f"{list(a.shape)} and {list(b.shape)}"
    require((a.ndim, b.ndim) == ranks, f"expected a {ranks[0]}D and a {ranks[1]}D tensor, but got {found}")
    require(a.shape[:-2] == b.shape[:-2], f"expected batches of the same size, but got {found}")
    return matmul(a, b)


@rule("dot", "vdot", is_checked=False)
def dot(a: Value, b: Value) -> Value:
    return _product(a, b, (1, 1))


@rule("mv", is_checked=False)
def mv(a: Value, b: Value) -> Value:
    return _product(a, b, (2, 1))


@rule("mm.default", is_checked=False)
def mm(a: Value, b: Value) -> Value:
    return _product(a, b, (2, 2))


@rule("bmm.default", is_checked=False)
def bmm(a: Value, b: Value) -> Value:
    return _product(a, b, (3, 3))


def _added(start: Value, a: Value, b: Value, ranks: tuple[int, int], beta: float, alpha: float) -> Value:
    dtype = common_type(start, a, b)
    start, a, b = (x.to(working_type(dtype)) for x in (start, a, b))
    product = _product(a, b, ranks) * alpha
    require_fit(start, product.shape, "the input")
    # With a factor of zero the input is not read, so a NaN in it does not spread.
    return (product + start * beta if beta else product).to(dtype)


@rule("addmv", is_checked=False)
def addmv(start: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    return _added(start, a, b, (2, 1), beta, alpha)


@rule("addmm.default", is_checked=False)
def addmm(start: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    return _added(start, a, b, (2, 2), beta, alpha)


@rule("baddbmm.default", is_checked=False)
def baddbmm(start: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    return _added(start, a, b, (3, 3), beta, alpha)


@rule("addbmm", is_checked=False)
def addbmm(start: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    fits = a.ndim == b.ndim == 3 and (a.shape[0], a.shape[2]) == b.shape[:2]
    require(fits, f"Incompatible batches of matrices for addbmm ({list(a.shape)} and {list(b.shape)})")
    depth = b.shape[0] * b.shape[1]
    return addmm(start, a.movedim(0, 1).reshape([a.shape[1], depth]), b.reshape([depth, b.shape[2]]), beta, alpha)


@rule("addr", promote=3)
def addr(start: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    if a.dtype == torch.bool:
        return (a.unsqueeze(1) & b & a.like(bool(alpha))) | (start & a.like(bool(beta)))
    product = a.unsqueeze(1) * b * alpha
    return product + start * beta if beta else product


@rule("einsum", is_checked=False)
def einsum(equation: str, operands: Sequence[Value], path: object = None) -> Value:
    require(operands, "einsum(): must provide at least one operand")
    dtype = common_type(*operands)
    return op("einsum", *(x.to(dtype) for x in operands), equation=equation.replace(" ", ""))


@rule("bilinear", is_checked=False)
def bilinear(left: Value, right: Value, weight: Value, bias: Value | None) -> Value:
    fits = left.shape[:-1] == right.shape[:-1] and weight.shape[1:] == left.shape[-1:] + right.shape[-1:]
    require(fits, f"bilinear(): inputs {list(left.shape)} and {list(right.shape)} do not fit {list(weight.shape)}")
    dtype = common_type(left, right, weight, bias)
    y = einsum("...i,oij,...j->...o", [left, weight, right]).to(dtype)
    return y if bias is None else y + bias.to(dtype)


@rule("_trilinear", is_checked=False)
def trilinear(
    a: Value, b: Value, c: Value, new_a: list[int], new_b: list[int], new_c: list[int], summed: list[int], _: int
) -> Value:
    rank = a.ndim + len(new_a)

    def without(axes: list[int]) -> str:
        return "".join(ascii_letters[at] for at in range(rank) if at not in [axis % rank for axis in axes])

    return einsum(f"{without(new_a)},{without(new_b)},{without(new_c)}->{without(summed)}", [a, b, c])
