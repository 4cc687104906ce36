"""Random programs of views and writes in place, against eager PyTorch."""

import random

import pytest
import torch
from compiled import assert_like_eager


def axis(draw, x):
    return draw.randrange(-x.ndim, x.ndim)


def sliced(draw, x):
    dim = axis(draw, x) % x.ndim
    size = x.shape[dim]
    span = slice(draw.randint(-size - 1, size // 2), draw.choice([None, -1, size - 1, size + 1]), draw.randint(1, 3))
    return x[(slice(None),) * dim + (span,)]


def selected(draw, x):
    dim = axis(draw, x)
    return x.select(dim, draw.randrange(-x.shape[dim], x.shape[dim]))


def windows(draw, x):
    size = draw.randint(1, 2)
    return x.unfold(axis(draw, x), size, size + draw.randint(0, 1))


def indices(draw, x):
    return torch.tensor(draw.sample(range(len(x)), draw.randint(1, len(x))))


#: A `reshape` or a `contiguous` is a view or a copy, as the strides decide.
VIEWS = [
    sliced,
    selected,
    windows,
    lambda draw, x: x.permute(draw.sample(range(x.ndim), x.ndim)),
    lambda draw, x: x.transpose(axis(draw, x), axis(draw, x)),
    lambda draw, x: x.diagonal(draw.randint(-1, 1), axis(draw, x), axis(draw, x)),
    lambda draw, x: x.unsqueeze(draw.randint(-x.ndim - 1, x.ndim)),
    lambda draw, x: x.squeeze(),
    lambda draw, x: x.reshape(draw.choice([(-1,), (2, -1), (-1, 3), (2, -1, 2)])),
    lambda draw, x: x.flatten(axis(draw, x)),
    lambda draw, x: x.contiguous(),
    lambda draw, x: x.clone(),
    lambda draw, x: x.detach(),
    lambda draw, x: x.view(-1)[:9].view(3, 3).contiguous().as_strided([2, 2], draw.choice([[1, 2], [3, 1]])),
]

#: Each is given a tensor of the target's shape.
WRITES = [
    lambda draw, x, y: x.add_(y),
    lambda draw, x, y: x.copy_(y),
    lambda draw, x, y: x.mul_(-0.5),
    lambda draw, x, y: x.fill_(draw.random()),
    lambda draw, x, y: x.masked_fill_(y > 0, 2),
    lambda draw, x, y: x.copy_(x.flip(axis(draw, x))),
    lambda draw, x, y: x.__setitem__(indices(draw, x), y[0]),
    lambda draw, x, y: x.__setitem__(y > 0, -1),
    lambda draw, x, y: x.index_add_(0, indices(draw, x)[:1], y[:1]),
]


def run(steps, x, y):
    """Every tensor that the steps make, as it is at the end, and what each write saw."""
    tensors, seen = [x, x.transpose(0, 2) * 2], []
    for seed in steps:
        draw = random.Random(seed)
        target = draw.choice(tensors[-4:] if draw.random() < 0.7 else tensors)
        if draw.random() < 0.6:
            tensors.append(draw.choice(VIEWS)(draw, target))
        else:
            seen.append(target.clone())
            other = y[: target.numel()].view(target.shape)
            draw.choice(WRITES)(draw, target, other.detach() if draw.random() < 0.3 else other)
    return tensors, seen


def valid_steps(seed, inputs):
    """Seeds for the steps that PyTorch accepts."""
    draw, steps = random.Random(seed), []
    while len(steps) < 20:
        longer = [*steps, draw.random()]
        try:
            run(longer, *(each.clone() for each in inputs))
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        steps = longer
    return steps


@pytest.mark.parametrize("seed", range(40))
def test_follows_eager(seed):
    torch.manual_seed(seed)
    inputs = torch.randn(3, 4, 6, requires_grad=True), torch.randn(72, requires_grad=True)
    steps = valid_steps(seed, inputs)
    assert_like_eager(lambda x, y: run(steps, x, y), *inputs)
