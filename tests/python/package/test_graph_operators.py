"""The operators of torch_scatter and torch_spline_conv, defined here by plain loops under those packages' names."""

import itertools
import math

import pytest
import torch
from compiled import assert_like_eager, run_compiled

import poptorch


def scatter_by_loops(name, source, index, dim, out, size):
    """For a matrix and a vector of indices."""
    lines = source.movedim(dim, 1)
    size = out.shape[dim] if out is not None else int(index.max()) + 1 if size is None else size
    results, winners = torch.zeros(len(lines), size), torch.full((len(lines), size), len(index))
    for row, group in itertools.product(range(len(lines)), range(size)):
        members = [at for at in range(len(index)) if index[at] == group]
        start = [] if out is None else [out.movedim(dim, 1)[row, group].clone()]
        terms = start + [lines[row, at] for at in members]
        if name == "mul":
            results[row, group] = math.prod(terms)
        elif name in ("sum", "mean"):
            results[row, group] = sum(terms) / (max(len(members), 1) if name == "mean" else 1)
        elif terms:
            best = {"max": max, "min": min}[name](range(len(terms)), key=terms.__getitem__)
            results[row, group], winners[row, group] = terms[best], ([len(index)] * len(start) + members)[best]
    results = results.movedim(1, dim) if out is None else out.copy_(results.movedim(1, dim))
    return (results, winners.movedim(1, dim)) if name in ("max", "min") else results


def b_spline(degree, t):
    """Cox and de Boor's recursion, with knots at the whole numbers."""
    if degree == 0:
        return float(0 <= t < 1)
    return (t * b_spline(degree - 1, t) + (degree + 1 - t) * b_spline(degree - 1, t - 1)) / degree


def basis_by_loops(pseudo, sizes, is_open, degree):
    shape = len(pseudo), (degree + 1) ** len(sizes)
    basis, numbers = torch.zeros(shape), torch.zeros(shape, dtype=torch.int64)
    for edge, corner in itertools.product(*map(range, shape)):
        product = 1
        for axis, size in enumerate(sizes.tolist()):
            step, at = (
                corner // (degree + 1) ** axis % (degree + 1),
                pseudo[edge, axis] * (size - degree * int(is_open[axis])),
            )
            cell = int(at.detach())
            product = product * b_spline(degree, at - cell + degree - step)
            numbers[edge, corner] += (cell + step) % size * sizes[:axis].prod()
        basis[edge, corner] = product
    return basis, numbers


def weighting_by_loops(x, weight, basis, numbers):
    blends = [
        sum(factor * weight[at] for factor, at in zip(*edge, strict=True)) for edge in zip(basis, numbers, strict=True)
    ]
    return torch.stack([row @ blend for row, blend in zip(x, blends, strict=True)])


@pytest.fixture(scope="module", autouse=True)
def libraries():
    """As in those packages, one kernel serves every device, and no schema says that it writes."""
    scatter, spline = (torch.library.Library(name, "DEF") for name in ("torch_scatter", "torch_spline_conv"))

    def define(library, schema, kernel):
        library.impl(library.define(schema), kernel, "CompositeImplicitAutograd")

    for name in "sum", "mul", "mean", "max", "min":
        results = "(Tensor, Tensor)" if name in ("max", "min") else "Tensor"
        schema = f"scatter_{name}(Tensor _0, Tensor _1, int _2, Tensor? _3, int? _4) -> {results}"
        define(scatter, schema, lambda *args, name=name: scatter_by_loops(name, *args))
    define(spline, "spline_basis(Tensor _0, Tensor _1, Tensor _2, int _3) -> (Tensor, Tensor)", basis_by_loops)
    define(spline, "spline_weighting(Tensor _0, Tensor _1, Tensor _2, Tensor _3) -> Tensor", weighting_by_loops)
    torch.manual_seed(0)
    yield
    scatter._destroy()
    spline._destroy()


INDEX = torch.tensor([3, 0, 3, 1, 0, 3])


@pytest.mark.parametrize("name", ["sum", "mul", "mean", "max", "min"])
def test_scatters(name):
    def function(source, index, out):
        scatter = getattr(torch.ops.torch_scatter, f"scatter_{name}")
        return (
            scatter(source, index, -1, None, 5),
            scatter(source.t(), INDEX, 0, None, None),
            scatter(source, index, 1, out, None),
        )

    # Whole numbers, so that some tie.
    assert_like_eager(function, torch.randint(-2, 3, (4, 6)).float().requires_grad_(), INDEX, torch.randn(4, 4).round())


def test_a_softmax_over_groups():
    """It is made of the operators that torch_scatter's own is."""

    def function(source, index):
        index = index.expand_as(source)
        powers = (source - torch.ops.torch_scatter.scatter_max(source, index, 1, None, 4)[0].gather(1, index)).exp()
        return powers / torch.zeros(2, 4).scatter_add_(1, index, powers).gather(1, index)

    source = torch.randn(2, 6)
    (found, *_), _ = run_compiled(function, [source, INDEX])
    for group in 0, 1, 3:
        torch.testing.assert_close(found[:, INDEX.eq(group)], source[:, INDEX.eq(group)].softmax(1))


def test_a_scatter_needs_its_size():
    with pytest.raises(poptorch.Error, match="dim_size"):
        run_compiled(lambda x, index: torch.ops.torch_scatter.scatter_max(x, index, 0, None, None), [INDEX, INDEX])


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_spline_convolution(degree):
    def function(x, weight, pseudo, sizes, is_open):
        basis, numbers = torch.ops.torch_spline_conv.spline_basis(pseudo, sizes, is_open, degree)
        return basis, numbers, torch.ops.torch_spline_conv.spline_weighting(x, weight, basis, numbers)

    floats = [torch.rand(shape, requires_grad=True) for shape in [(3, 2), (20, 2, 4), (3, 2)]]
    assert_like_eager(function, *floats, torch.tensor([5, 4]), torch.tensor([1, 0], dtype=torch.uint8))
