"""The operators of torch_scatter and torch_spline_conv. Neither package is needed until a model calls it.

The rest of torch_scatter, such as `scatter_softmax`, is Python that calls these and PyTorch's own.
"""

import math

import torch

from .._active import tracer
from .indexing import mean_of, neutral
from .positions import check_integers, from_start, gather_elements, numbered, resized, to_elements
from .table import decomposition, known, rule, tensor
from .value import Value, concat, constant, full, op, where

#: For each degree, the B-splines that are not zero in a cell, as coefficients from the highest power down.
_SPLINES: dict[int, list[list[float]]] = {
    1: [[-1, 1], [1, 0]],
    2: [[1 / 2, -1, 1 / 2], [-1, 1, 1 / 2], [1 / 2, 0, 0]],
    3: [[-1 / 6, 1 / 2, -1 / 2, 1 / 6], [1 / 2, -1, 0, 2 / 3], [-1 / 2, 1 / 2, 1 / 2, 1 / 6], [1 / 6, 0, 0, 0]],
}


def _define_scatter(name: str) -> None:
    @decomposition(f"torch_scatter::scatter_{name}", is_checked=False)
    def scatter(
        source: torch.Tensor, index: torch.Tensor, dim: int, out: torch.Tensor | None, size: int | None
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        operand = tracer().operand
        result, winners = _scatter(
            name, operand(source), operand(index), dim, None if out is None else operand(out), size
        )
        out = tensor(result) if out is None else tracer().write(out, result)
        return out if winners is None else (out, tensor(winners))


for _name in ("sum", "mul", "mean", "max", "min"):
    _define_scatter(_name)


def _scatter(
    name: str, source: Value, index: Value, dim: int, out: Value | None, size: int | None
) -> tuple[Value, Value | None]:
    check_integers(index, "the index")
    axis = source.axis(dim)
    if out is not None:
        size = out.shape[axis]
    elif size is None:
        elements = known(index, "`dim_size`, or else the index,")
        with tracer().paused():
            size = int(elements.max()) + 1 if index.numel else 0
    sizes = (1,) * (axis if index.ndim == 1 else 0) + index.shape
    index = from_start(index.reshape(sizes + (1,) * (source.ndim - len(sizes))), size).expand(source.shape)
    places, shape = to_elements(index, axis), resized(source.shape, axis, size)
    combine = {"sum": "add", "mean": "add"}.get(name, name)
    start = full(shape, neutral(combine, source.dtype), source.dtype) if out is None else out.detach()
    if name == "mean":
        return mean_of(places, places(start, source, "add"), source.shape, 0), None
    if name in ("sum", "mul"):
        return places(start, source, combine), None

    # The first of the best has the gradient. Where none beats the start, the winner is one past the last.
    length, best = source.shape[axis], places(start, source.detach(), combine)
    is_best = source.eq(gather_elements(best, index, axis)) | source.ne(source)
    winners = places(full(shape, length, torch.int64), where(is_best, numbered(source, axis), length), "min")
    winners = where(best.eq(start), length, winners)
    padded = concat([source, full(resized(shape, axis, 1), 0, source.dtype)], axis)
    result = gather_elements(padded, winners, axis)
    return (result if out is None else where(winners < length, result, start)), winners


@rule("torch_spline_conv::spline_basis", is_checked=False)
def spline_basis(pseudo: Value, sizes: Value, is_open: Value, degree: int) -> tuple[Value, Value]:
    """For each edge, the products of B-splines that are not zero at its coordinates, and their weights' numbers."""
    if degree not in _SPLINES or pseudo.ndim != 2 or not sizes.shape == is_open.shape == pseudo.shape[1:]:
        raise RuntimeError("spline_basis takes a degree from 1 to 3, and a size and a flag for each column of `pseudo`")
    edges, sizes = pseudo.shape[0], sizes.to(torch.int64)
    scaled = (pseudo * (sizes - is_open.to(torch.int64) * degree).to(pseudo.dtype)).unsqueeze(2)
    within = scaled - op("floor", scaled.detach())
    splines, *coefficients = (constant(power, pseudo.dtype) for power in zip(*_SPLINES[degree], strict=True))
    for coefficient in coefficients:
        splines = splines * within + coefficient
    knots = op("remainder", scaled.to(torch.int64) + numbered(splines, 2), sizes.unsqueeze(1))
    basis, numbers = full([edges, 1], 1, pseudo.dtype), full([edges, 1], 0, torch.int64)
    # The first coordinate changes fastest.
    for axis in reversed(range(pseudo.shape[1])):
        shape = [edges, basis.shape[1] * (degree + 1)]
        basis = (basis.unsqueeze(2) * splines.slice(1, axis, axis + 1)).reshape(shape)
        numbers = (numbers.unsqueeze(2) * sizes.select(0, axis) + knots.slice(1, axis, axis + 1)).reshape(shape)
    return basis, numbers


@rule("torch_spline_conv::spline_weighting", is_checked=False)
def spline_weighting(x: Value, weight: Value, basis: Value, numbers: Value) -> Value:
    """Each edge's features times its own blend of the weights, as one matrix product."""
    if x.ndim != 2 or weight.ndim != 3 or x.shape[1] != weight.shape[1] or basis.shape != numbers.shape:
        raise RuntimeError("spline_weighting takes `[edges, in]`, `[kernels, in, out]` and what `spline_basis` gives")
    edges, kernels, depth = x.shape[0], weight.shape[0], math.prod(weight.shape[:2])
    blend = to_elements(from_start(numbers, kernels), 1)(full([edges, kernels], 0, x.dtype), basis, "add")
    return (blend.unsqueeze(2) * x.unsqueeze(1)).reshape([edges, depth]) @ weight.reshape([depth, weight.shape[2]])
