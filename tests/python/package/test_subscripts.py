"""Positions and slice bounds that are tensors, against eager PyTorch."""

import pytest
import torch
from compiled import assert_like_eager, run_compiled

import poptorch


def assign(x, i):
    z = x * 2
    z[i] = x[0]
    z[:, i : i + 2] += x[:, :2]
    z[..., i - 1] = 5
    z[i][1].mul_(3)
    return z


def view_sees_later_change(x, i):
    z, at = x + 1, i.clone()
    row = z[at]
    at += 1
    z.add_(x)
    with torch.no_grad():
        frozen = x[i]
    return row * frozen


def bounds_made_twice(x, i):
    both = torch.stack([i, i])
    return x[:, both[0] : both[0] + 2]


CASES = {
    "a position": lambda x, i: x[i],
    "two positions": lambda x, i: x[i, None, 1:, i + 1],
    "after an ellipsis": lambda x, i: x[None, ..., i, :],
    "with an index list": lambda x, i: x[[0, 2], :, i],
    "a slice": lambda x, i: x[i : i + 2],
    "a slice up to it": lambda x, i: x[..., i - 1 : i],
    "a stepped slice": lambda x, i: x[:, :, i * 2 - i : 2 + i : 2],
    "an empty slice": lambda x, i: x[i:i],
    "bounds made twice": bounds_made_twice,
    "constant bounds": lambda x, i: x[torch.tensor(1) :, torch.tensor(2)],
    "narrow": lambda x, i: x.narrow(-1, i, 3),
    "assignment": assign,
    "a view": view_sees_later_change,
    "dynamic_slice": lambda x, i: poptorch.dynamic_slice(x, 1, i.reshape(1), 3, 2),
    "dynamic_update": lambda x, i: poptorch.dynamic_update(x, x[..., :3] * 2, -1, i, 3),
}


@pytest.mark.parametrize("at", [torch.tensor(1, dtype=torch.int32), torch.tensor(-3)], ids=["start", "end"])
@pytest.mark.parametrize("case", CASES)
def test_follows_eager(case, at):
    torch.manual_seed(0)
    assert_like_eager(CASES[case], torch.randn(4, 5, 6, requires_grad=True), at)


def test_the_slicing_ops_work_in_plain_runs():
    x, start = torch.arange(8), torch.tensor([2])
    assert poptorch.dynamic_slice(x, 0, start, 5, 2).tolist() == [2, 4, 6]
    assert poptorch.dynamic_update(x, torch.tensor([9, 9]), 0, start, 2).tolist() == [0, 1, 9, 9, 4, 5, 6, 7]
    assert x.tolist() == list(range(8))


@pytest.mark.parametrize("at", [3, -1, -2, -5])
def test_a_slice_that_eager_would_cut_short_is_an_error(at):
    with pytest.raises(poptorch.Error, match="index"):
        run_compiled(lambda x, i: x[i : i + 2], [torch.ones(4), torch.tensor(at)])


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, i: x[i:], "depends on the data"),
        (lambda x, i: x[i : i * 2], "depends on the data"),
        (lambda x, i: x[i + 1 : i], "end less than the start"),
        (lambda x, i: x[i : i + 5], "does not fit"),
        (lambda x, i: x[i : i + 2].as_strided([1], [1]), "contiguous"),
        (lambda x, i: poptorch.dynamic_slice(x, 0, 1, 2, 1), "must be a torch.tensor"),
        (lambda x, i: poptorch.dynamic_update(x, x[None], 0, i, 4), "same dimensionality"),
        (lambda x, i: poptorch.dynamic_update(x, x.long(), 0, i, 4), "same dtype"),
        (lambda x, i: poptorch.dynamic_update(x, x[:1], 0, i, 2), "that of the slice"),
    ],
)
def test_what_has_no_static_shape_is_refused(function, words):
    with pytest.raises(poptorch.Error, match=words):
        run_compiled(function, [torch.ones(4), torch.tensor(0)])
