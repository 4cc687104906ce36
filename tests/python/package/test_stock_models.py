"""What models that were not written for PopTorch rely on, and what they are told where it cannot work."""

import copy
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import poptorch
from poptorch._logging import logger

TURNS = torch.ones(8, dtype=torch.complex64)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function, self.carried = nn.Linear(3, 3), function, torch.zeros(3)

    def forward(self, x):
        return self.function(self, self.layer(x), x)


@dataclass
class Output:
    loss: torch.Tensor
    scores: torch.Tensor


def assert_trains_on(function, loss):
    ours, x = Model(function), torch.randn(4, 3)
    eager = copy.deepcopy(ours)
    poptorch.trainingModel(ours, optimizer=torch.optim.SGD(ours.parameters(), 0.1))(x)
    loss(eager.layer(x), x).backward()
    torch.optim.SGD(eager.parameters(), 0.1).step()
    assert_close(ours.state_dict(), eager.state_dict())


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, x: (F.mse_loss(y, x) + F.l1_loss(y, x)) / 2,
        lambda y, x: F.l1_loss(y, x, reduction="none").mean().view(1),
        lambda y, x: (y - x).square().mean(),
    ],
)
def test_an_entry_called_loss_is_trained_on(loss):
    assert_trains_on(lambda _, y, x: {"scores": y, "loss": loss(y, x)}, loss)
    assert_trains_on(lambda _, y, x: Output(loss(y, x), y), loss)


@pytest.mark.parametrize(
    "function",
    [
        lambda _, y, x: {"loss": poptorch.identity_loss((y - x).square(), "mean") * 3},
        lambda _, y, x: {"loss": F.mse_loss(y, x).detach() * 3},
        lambda _, y, x: {"loss": y, "other": F.mse_loss(y, x)},
        lambda _, y, x: (F.mse_loss(y, x) * 3, y),
    ],
)
def test_otherwise_the_marked_loss_is(function):
    assert_trains_on(function, F.mse_loss)


@pytest.mark.parametrize("function", [lambda _, y, x: y.sum(), lambda _, y, x: F.mse_loss(y, x) + F.l1_loss(y, x)])
def test_no_loss_or_two_are_errors_that_name_the_cure(function):
    with pytest.raises(poptorch.Error, match=r'poptorch.identity_loss\(total, "none"\)'):
        poptorch.trainingModel(Model(function))(torch.ones(3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.fft.fftn(x).real,
        lambda x: torch.fft.rfft(x).abs(),
        lambda x: x.to(torch.complex64),
        lambda x: x * 1j,
        lambda x: x * TURNS[:4],
        lambda x: torch.view_as_real(torch.view_as_complex(x.view(2, 2))),
    ],
)
def test_complex_numbers_are_unsupported_ops_with_a_line(function):
    line = function.__code__.co_firstlineno
    with pytest.raises(poptorch.Error, match=rf"(?s)Unsupported ops found.*aten\..*test_stock_models.py:{line}"):
        poptorch.inferenceModel(function)(torch.ones(4))


@pytest.mark.parametrize(
    "function",
    [lambda x: x * 2 if x.sum() > 0 else x, lambda x: x[x > 1] * 2, lambda x: x.nonzero() + 1, lambda x: x[: x[2]] * 2],
)
def test_a_model_that_depends_on_the_data_is_sent_to_torch_compile_which_runs_it(function):
    x = torch.arange(4)
    with pytest.raises(poptorch.Error, match=r'torch.compile\(model, backend="poptorch"\)'):
        poptorch.inferenceModel(function)(x)
    assert_close(torch.compile(function, backend="poptorch")(x), function(x))


def carry(model, y, x):
    model.carried = model.carried + y
    return model.carried


def keep(model, y, x):
    model.carried = y
    return y


def move(model, y, x):
    model.carried = model.carried.to(x.device)
    return y + model.carried


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda _, y, x: y * random.random(), ["`random`"]),
        (lambda _, y, x: y * np.random.rand(), ["`numpy.random`"]),
        (carry, ["`carried`"]),
        (keep, []),
        (move, []),
        (lambda _, y, x: y * torch.rand(3), []),
    ],
)
def test_what_a_capture_fixes_is_warned_of(function, words, monkeypatch):
    warnings = []
    monkeypatch.setattr(logger, "warning", lambda message, *args: warnings.append(message % args))
    poptorch.inferenceModel(Model(function))(torch.ones(3))
    assert all(word in warning for word, warning in zip(words, warnings, strict=True))
