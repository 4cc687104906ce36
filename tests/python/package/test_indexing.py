"""Indexing, shapes and sorting against eager PyTorch, where the samples of `op_db` do not reach."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compiled import assert_like_eager, run_compiled

import poptorch
from poptorch._capture.tracer import Tracer
from poptorch._core import Program

aten, prims = torch.ops.aten, torch.ops.prims
ROWS = torch.tensor([True, False, True, True])


def operands():
    """A matrix, one with a row for each index, and indices with a duplicate."""
    torch.manual_seed(0)
    return torch.randn(4, 6, requires_grad=True), torch.randn(5, 6, requires_grad=True), torch.tensor([3, 0, 3, 1, 0])


def assigned(x, key, new):
    x[key] = new
    return x


def increased(x, key, amount):
    x[key] += amount
    return x


def cube(x):
    return x.view(4, 2, 3)


def wide(i):
    return i[:, None].expand(5, 6)


def bags(x, i, offsets, **settings):
    return [F.embedding_bag(i, x, offsets, mode=mode, **settings) for mode in ("sum", "mean", "max")]


def reductions(reduce):
    hows = "prod", "mean", "amax", "amin"
    return [reduce(how, include_self=is_included) for how in hows for is_included in (True, False)]


def view_gradients(x):
    return (
        aten.slice_backward(x, [9, 6], 0, 1, 9, 2),
        aten.select_backward(x, [4, 2, 6], 1, 1),
        aten.diagonal_backward(x, [4, 6, 7], 1, 1, 2),
        aten.unfold_backward(x, [9], 0, 6, 1),
    )


def primitives(x):
    return (
        [prims.broadcast_in_dim(x, [4, 2, 6], [0, 2]), prims.split_dim(x, 1, 2), prims.collapse_view(x, 0, 1)],
        [prims.rev(x, [1]), prims.cat([x, x], 0), prims.transpose(x, [1, 0]), prims.squeeze(x[:1], [0])],
    )


CASES = {
    "assign a slice": lambda x, y, i: assigned(x, (slice(1, 3), slice(None, None, 2)), y[:2, 3:]),
    "assign a slice of itself": lambda x, y, i: assigned(x, slice(0, 2), x[2:] * y[0].detach()),
    "assign an empty slice": lambda x, y, i: assigned(x, slice(3, 1), y[:0]),
    "assign with more axes": lambda x, y, i: assigned(x, 1, y[None, :1]),
    "assign a diagonal": lambda x, y, i: (x.diagonal(1).copy_(y[0, :4]), x.diagonal(-3).zero_(), x.fill_diagonal_(2)),
    "assign by duplicates": lambda x, y, i: assigned(x, i, y),
    "assign from the end": lambda x, y, i: assigned(x, (slice(None), -1 - i), y[:, 0]),
    "assign by parted indices": lambda x, y, i: assigned(cube(x), (i, slice(None), i % 3), y[:, :2]),
    "assign by lists": lambda x, y, i: assigned(x, ([0, 2], [1, -1]), 5),
    "assign infinities": lambda x, y, i: assigned(x, i[:2], y[:2] + (y[:2] > 0).float().log()).exp(),
    "assign to what is detached": lambda x, y, i: (assigned(x.detach(), i[:2], y[:2]), x.add_(1)),
    "view as the same type": lambda x, y, i: x.view(torch.float32) * x,
    "increase by duplicates": lambda x, y, i: increased(x, i, y),
    "accumulate": lambda x, y, i: x.index_put((i, i.flip(0)), y[0, :5], accumulate=True),
    "mask takes a number": lambda x, y, i: assigned(x, x > 0, -1),
    "mask takes a tensor": lambda x, y, i: assigned(x, x > 0, y[0, 0]),
    "mask takes a row": lambda x, y, i: assigned(x, x[:, 0] > 0, y[1]),
    "mask takes a column": lambda x, y, i: assigned(x, (slice(None), y[0] > 0), y[:4, :1]),
    "mask beside a number": lambda x, y, i: assigned(x, (x[:, 0] > 0, 2), 7),
    "mask takes one each": lambda x, y, i: assigned(
        cube(x), (slice(None), (y[0] > y[0].median()).view(2, 3)), y[:4, :3]
    ),
    "mask with no axes": lambda x, y, i: (assigned(x, i[0] > 0, y[0]), assigned(y[1, 1], i[1] > 0, 3)),
    "mask takes nothing": lambda x, y, i: assigned(x, x > 100, y[0, :0]),
    "mask accumulates": lambda x, y, i: x.index_put((x > 0,), y[0, 0], accumulate=True),
    "constant mask": lambda x, y, i: (
        x[ROWS],
        x[ROWS, i[:3]],
        x.masked_select(ROWS[:, None]),
        increased(x + 0, ROWS, 1),
    ),
    "index by int32": lambda x, y, i: (x[i.int()], x[i.int(), i], x.index_select(1, i.int()), F.embedding(i.int(), x)),
    "index from the end": lambda x, y, i: (x[-1 - i], x[i - 4, i[:, None] - 6], x.take(-1 - i)),
    "index by nothing": lambda x, y, i: (x[i[:0]], x[i[:0], i[:0]], x[:0][i[:0]], F.embedding(i[:0], x)),
    "index with new axes": lambda x, y, i: cube(x)[None, i, ..., None, i % 3],
    "scatter duplicates": lambda x, y, i: (x.scatter(0, wide(i), y), x.index_copy(0, i, y), x.put(i, y[0, :5])),
    "scatter a corner": lambda x, y, i: x.scatter_add(1, wide(i)[:3, :2], y.detach()),
    "scatter reductions": lambda x, y, i: reductions(lambda how, **rest: x.scatter_reduce(0, wide(i), y, how, **rest)),
    "index reductions": lambda x, y, i: reductions(lambda how, **rest: x.index_reduce(0, i, y, how, **rest)),
    "tied maxima": lambda x, y, i: x.scatter_reduce(0, wide(i), y.clamp(max=0) + 3, "amax", include_self=False),
    "fill duplicates": lambda x, y, i: (x.index_fill(0, i, y[0, 0]), x.detach().index_fill(1, i - 4, 2)),
    "padding": lambda x, y, i: [F.embedding(i, x, padding_idx=at) for at in (0, -1)],
    "frequencies": lambda x, y, i: F.embedding(i.view(1, 5), x, padding_idx=0, scale_grad_by_freq=True),
    "embedding backward": lambda x, y, i: aten.embedding_dense_backward(y.detach(), i, 4, 0, True),
    "empty bags": lambda x, y, i: bags(x, i, torch.tensor([0, 0, 3, 5])),
    "offsets from data": lambda x, y, i: bags(x, i.int(), i.sort()[0].int(), padding_idx=3),
    "last offset": lambda x, y, i: bags(x, i, torch.tensor([0, 1, 5]), include_last_offset=True),
    "even bags": lambda x, y, i: bags(x, i[:4].view(2, 2), None, padding_idx=0),
    "counts": lambda x, y, i: (i.bincount(minlength=6), i.int().bincount(y[0, :5].detach(), 4), F.one_hot(i, 4)),
    "constant counts": lambda x, y, i: (
        ROWS.long().bincount(),
        F.one_hot(ROWS.long()),
        ROWS.nonzero(),
        ROWS.argwhere(),
    ),
    "constant unique": lambda x, y, i: (ROWS.long().unique(True, True, True), ROWS.unique_consecutive(dim=0)),
    "repeats": lambda x, y, i: (y.repeat_interleave(i, 0, output_size=7), x.repeat_interleave(ROWS * 2, 0)),
    "many candidates": lambda x, y, i: torch.isin(x.round(), torch.cat([y * 3, y.sqrt()]).round().detach() + 2),
    "mixed comparisons": lambda x, y, i: (torch.isin(i, 3.0), torch.bucketize(x.detach(), i.sort()[0], right=True)),
    "search with NaN": lambda x, y, i: torch.searchsorted(y[:4].sqrt().sort()[0].detach(), x.sqrt().detach()),
    "medians with NaN": lambda x, y, i: [f((x.detach() + 1).log(), 1) for f in (torch.median, torch.nanmedian)],
    "tied medians": lambda x, y, i: (x.clamp(-0.1, 0.1).median(), (x - x.detach() + x.detach().round()).median(1)),
    "sort ties and NaN": lambda x, y, i: x.detach().round().sqrt().sort(stable=True, descending=True),
    "coincident points": lambda x, y, i: [(torch.cdist(x, x, p), F.pdist(x[i], p)) for p in (0.5, 1, 2, 3, math.inf)],
    "crop and pad": lambda x, y, i: [
        F.pad(x[None], (2, -3, -1, 1), mode) for mode in ("constant", "replicate", "circular")
    ],
    "crop and reflect": lambda x, y, i: F.pad(x[None], (4, -3, -1, 1), "reflect"),
    "crop to nothing": lambda x, y, i: F.pad(x, (-6, 2), value=3),
    "fold": lambda x, y, i: F.fold(x, (3, 5), 2, dilation=(1, 2), padding=(0, 1), stride=(1, 2)),
    "split by a constant": lambda x, y, i: (x.tensor_split(torch.tensor([1, 3])), x.tensor_split(torch.tensor(4), 1)),
    "resize": lambda x, y, i: (x.detach().clone().resize_(2, 5), y.detach()[1].resize_(2, 6), (i + 1).resize_(7)[:5]),
    "strided scatter": lambda x, y, i: x.detach()[1:].as_strided_scatter(y.detach()[:2, :2], (2, 2), (1, 3), 7),
    "sizes": lambda x, y, i: (aten.sym_size(x, 1), aten.sym_numel(x), x.is_same_size(y)),
    "strides": lambda x, y, i: (
        aten.sym_stride(x.t(), 0),
        aten.sym_storage_offset(x[1]),
        aten.sym_is_contiguous(x.t()),
    ),
    "view gradients": lambda x, y, i: view_gradients(x),
    "prims": lambda x, y, i: primitives(x.detach()),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore:index_reduce")
def test_follows_eager(case):
    assert_like_eager(CASES[case], *operands())


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float64])
@pytest.mark.filterwarnings("ignore:index_reduce")
def test_other_types(dtype):
    def function(x, y, i):
        hows = ["sum", "prod", "amax", "amin"] + ["mean"] * (dtype != torch.bool)
        return (
            [x.scatter_reduce(0, wide(i), y, how, include_self=False) for how in hows],
            [x.index_add(0, i, y), x.index_put((i,), y, accumulate=True), x.index_put((y[:4] > 0,), y[0, 0], True)],
            [x.masked_scatter(y[:4] > 0, y), x.index_fill(1, i, 1), x.sort(stable=True), x[i, i]],
            [x.tril(1), x.roll(2), x.repeat(2, 1, 2), F.pad(x, (1, 2), value=1), x.diag_embed()],
        )

    x, y, i = operands()
    assert_like_eager(function, *((each.detach() * 2).long().to(dtype) for each in (x, y)), i)


def test_poptorchs_types_take_int32_indices_everywhere():
    def function(x, i):
        return x.take_along_dim(i[None], 1), x.index_fill(1, i, 7), x.index_copy(1, i, x[:, :5]), F.one_hot(i, 4)

    x, i = torch.arange(12, dtype=torch.int32).view(2, 6), torch.tensor([3, 0, 2, 1, 0])
    tracer = Tracer(is_training=False, has_poptorch_types=True)
    with tracer.tracing():
        results = function(tracer.input("x", x.dtype, x.shape), tracer.input("i", torch.int32, i.shape))
        for at, result in enumerate(results):
            tracer.builder.output(str(at), tracer.read(result).id)
    torch.testing.assert_close(Program(tracer.builder.finish())([x, i.int()]), function(x, i))


LOOK_UPS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1),
    "index_add": lambda x, i: x.index_add(0, i, x[:1]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:1]),
    "one_hot": lambda x, i: F.one_hot(i, 4),
}
FROM_EITHER_END = {
    "index": lambda x, i: x[i],
    "index, not into the next row": lambda x, i: x.t()[[2], i],
    "index_put": lambda x, i: assigned(x, i, 1),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
}


@pytest.mark.parametrize("case", LOOK_UPS | FROM_EITHER_END)
def test_an_index_out_of_range_is_an_error(case):
    function = (LOOK_UPS | FROM_EITHER_END)[case]
    for index in 4, -1 if case in LOOK_UPS else -5:
        with pytest.raises((IndexError, RuntimeError)):
            function(torch.ones(4, 6), torch.tensor([index]))
        with pytest.raises(poptorch.Error, match="out of range"):
            run_compiled(function, [torch.ones(4, 6), torch.tensor([index])])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, i: assigned(x, x > 0, y[0]),
        lambda x, y, i: assigned(x, x > 0, y[0, :0]),
        lambda x, y, i: x.masked_scatter(x < 100, y[0]),
        lambda x, y, i: y.repeat_interleave(i, 0, output_size=8),
        lambda x, y, i: F.embedding_bag(i, x, i[3:4]),
        lambda x, y, i: i.bincount(minlength=3),
    ],
)
def test_data_that_does_not_fit_the_static_shape_is_an_error(function):
    with pytest.raises(poptorch.Error, match="out of range"):
        run_compiled(function, operands())


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, i: x[y[0]],
        lambda x, y, i: x[i, i[:2]],
        lambda x, y, i: x[i > 0],
        lambda x, y, i: assigned(x, i, y[:2]),
        lambda x, y, i: assigned(x, i, y.double()),
        lambda x, y, i: F.embedding(y, x),
        lambda x, y, i: x.gather(1, wide(i)),
        lambda x, y, i: x.index_add(0, i, y[:2]),
        lambda x, y, i: x.index_select(0, y[0]),
        lambda x, y, i: x.index_select(0, wide(i)),
        lambda x, y, i: x.index_fill(0, wide(i), 1),
        lambda x, y, i: x.slice_scatter(y, 0, 1, 3),
        lambda x, y, i: x.select_scatter(y[0], 0, 4),
        lambda x, y, i: x.kthvalue(7),
        lambda x, y, i: aten.sym_constrain_range(3, min=0, max=2),
        lambda x, y, i: aten._assert_tensor_metadata(x, dtype=torch.int64),
        lambda x, y, i: x.topk(7),
        lambda x, y, i: x.flip(0, 0),
        lambda x, y, i: F.pad(x, (6, 0), "reflect"),
    ],
)
def test_wrong_arguments_get_pytorchs_kind_of_error(function):
    with pytest.raises((IndexError, RuntimeError)) as eager:
        function(*(each.detach() for each in operands()))
    with pytest.raises(eager.type) as compiled:
        run_compiled(function, operands())
    assert not isinstance(compiled.value, poptorch.Error)


@pytest.mark.parametrize(
    ("function", "cure"),
    [
        (lambda x, y, i: x[x > 0], "torch.where"),
        (lambda x, y, i: increased(x, x > 0, 1), "torch.where"),
        (lambda x, y, i: x.masked_select(x > 0), "torch.where"),
        (lambda x, y, i: x.nonzero(), "nonzero_static"),
        (lambda x, y, i: i.unique(), "bincount"),
        (lambda x, y, i: i.bincount(), "minlength"),
        (lambda x, y, i: F.one_hot(i), "num_classes"),
        (lambda x, y, i: y.repeat_interleave(i, 0), "output_size"),
        (lambda x, y, i: x.tensor_split(i), "constant"),
        (lambda x, y, i: x.as_strided_scatter(y[0], (6,), (2,)), "slice"),
        (lambda x, y, i: torch.fft.rfft(x), "real tensors"),
    ],
)
def test_refusals_name_a_cure(function, cure):
    with pytest.raises(poptorch.Error, match=f"(?s)Unsupported ops.*{cure}.*test_indexing.py"):
        run_compiled(function, operands(), seeds=[])


def test_common_operators_import_neither_sympy_nor_dynamo():
    """Those take longer to import than most models take to compile."""
    script = """
import sys, torch
from compiled import run_compiled
def function(x, i):
    y = torch.nn.functional.embedding(i, torch.cat([x, x])).roll(1, 0).triu().repeat(1, 2).flip(0)
    return torch.stack([y, y]).sort(), y.gather(0, i[None]).topk(1), y.scatter_add(0, i[None], y)[i]
run_compiled(function, [torch.ones(2, 3), torch.tensor([0, 1])])
assert not {"sympy", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True)
