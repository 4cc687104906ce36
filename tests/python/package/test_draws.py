"""The laws of the random operators. The seed is fixed, and the bounds are those of about one chance in a million."""

import math

import pytest
import torch
from compiled import run_compiled
from torch import distributions
from torch.nn import functional as F

import poptorch

COUNT = 20_000
#: Kolmogorov's and Smirnov's bound for two samples.
GAP = 2.7 * math.sqrt(2 / COUNT)
WEIGHTS = [0.0, 1, 0, 4, 2, 3, 0]

# Each is given `COUNT` ones.
LAWS = {
    "rand": lambda x: torch.rand(COUNT),
    "rand of float16": lambda x: torch.rand_like(x, dtype=torch.float16),
    "randn": lambda x: torch.randn(COUNT),
    "randn of float64": lambda x: torch.randn_like(x, dtype=torch.float64),
    "two draws differ": lambda x: torch.rand(COUNT) - torch.rand(COUNT),
    "randint": lambda x: torch.randint(-3, 4, [COUNT]),
    "randint from zero": lambda x: torch.randint(5, [COUNT], dtype=torch.uint8),
    "randint of 62 bits": lambda x: torch.randint(-(2**61), 2**61, [COUNT]),
    "its lowest bits": lambda x: torch.randint(2**62, [COUNT]) % 8,
    "randint_like": lambda x: torch.randint_like(x, 3) + torch.randint_like(x, 10, 12),
    "random_": lambda x: x.to(torch.int8).random_(),
    "random_ of booleans": lambda x: x.bool().random_(),
    "random_ from": lambda x: x.to(torch.int8).random_(100, None),
    "random_ to": lambda x: x.random_(6),
    "randperm": lambda x: torch.randperm(COUNT) - torch.arange(COUNT),
    "uniform_": lambda x: x.uniform_(-2, 5),
    "normal_": lambda x: x.normal_(2, 3),
    "normal of numbers": lambda x: torch.normal(2, 3, [COUNT]),
    "normal of tensors": lambda x: torch.normal(x * 2, x * 3) + torch.normal(x, 2) + torch.normal(1, x),
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "bernoulli_": lambda x: x.bernoulli_(),
    "bernoulli_ of a tensor": lambda x: x.long().bernoulli_(x[0] * 0.8),
    "exponential_": lambda x: x.exponential_(3),
    "cauchy_": lambda x: x.cauchy_(1, 2),
    "log_normal_": lambda x: x.log_normal_(),
    "geometric_": lambda x: x.geometric_(0.2),
    "multinomial": lambda x: torch.multinomial(torch.tensor(WEIGHTS), COUNT, replacement=True),
    "multinomial's second": lambda x: torch.multinomial(x[:, None] * torch.tensor(WEIGHTS), 2)[:, 1],
    "dropout": lambda x: F.dropout(x, 0.75),
    "dropout in place": lambda x: F.dropout(x, 0.75, inplace=True),
    "dropout of everything": lambda x: F.dropout(x, 1.0),
    "native_dropout": lambda x: sum(torch.native_dropout(x, 0.75, True)),
    "dropout of channels": lambda x: F.dropout2d(x.view(2, -1, 1, 1).expand(-1, -1, 2, 2), 0.75).sum([2, 3]).flatten(),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, training=True).round(decimals=3),
    "rrelu": lambda x: F.rrelu(-x, 0.1, 0.4, training=True),
    "rrelu in place": lambda x: F.rrelu(x.neg_(), 0.1, 0.4, training=True, inplace=True),
    "gumbel_softmax": lambda x: F.gumbel_softmax(torch.stack([x, -x], 1))[:, 0],
    "Bernoulli": lambda x: distributions.Bernoulli(x * 0.3).sample(),
    "Bernoulli of logits": lambda x: distributions.Bernoulli(logits=x).sample(),
    "Categorical": lambda x: distributions.Categorical(x[0] * torch.tensor(WEIGHTS)).sample([COUNT]),
    "Exponential": lambda x: distributions.Exponential(x * 2).sample(),
    "Normal": lambda x: distributions.Normal(x, x * 2).sample(),
    "Normal's log_prob": lambda x: (law := distributions.Normal(x, 2)).log_prob(law.rsample()),
    "Uniform": lambda x: distributions.Uniform(-x, x * 2).sample(),
    "Uniform of numbers": lambda x: distributions.Uniform(-1, 2).sample([COUNT]),
}


def drawn(function, *inputs):
    return run_compiled(function, inputs)[0][0]


@pytest.mark.parametrize("name", LAWS)
def test_draws_follow_the_law_of_pytorchs(name):
    torch.manual_seed(0)
    found, expected = drawn(LAWS[name], torch.ones(COUNT)), LAWS[name](torch.ones(COUNT))
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    found, expected = found.double().sort().values, expected.double().sort().values
    assert found.isfinite().all()
    if len(expected.unique()) < 30:
        assert torch.equal(found.unique(), expected.unique())
    points = torch.cat([found, expected])
    ranks = [torch.searchsorted(each, points, right=True) for each in (found, expected)]
    assert (ranks[0] - ranks[1]).abs().max() / COUNT < GAP


def test_draws_without_replacement_do_not_repeat():
    for function in [lambda x: torch.randperm(100), lambda x: torch.multinomial(x, 100)]:
        assert drawn(function, torch.ones(100)).sort().values.tolist() == list(range(100))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.dropout(x, 0.4),
        lambda x: F.dropout1d(x, 0.4),
        lambda x: torch.native_dropout(x, 0.4, True)[0],
        lambda x: F.rrelu(x, training=True),
        lambda x: distributions.Normal(0, x.abs()).rsample(),
    ],
)
def test_the_gradient_sees_the_same_draws(function):
    x = torch.linspace(-2, 2, 100).view(20, 5).requires_grad_()
    (y, _), (slope,) = run_compiled(function, [x], [torch.ones(20, 5)])
    torch.testing.assert_close(slope, y / x.detach())


def test_idle_dropout_gives_its_operand():
    (_, x), _ = run_compiled(lambda x: F.dropout(x, training=False).add_(1), [torch.ones(2)])
    assert x.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: torch.rand(2, generator=torch.Generator()), poptorch.Error, "randomSeed"),
        (lambda x: torch.rrelu(x, training=True, generator=torch.Generator()), poptorch.Error, "randomSeed"),
        (lambda x: distributions.Normal(0.0, -1.0, validate_args=True), ValueError, "scale"),
        (lambda x: torch.dropout(x, 1.5, True), RuntimeError, "between 0 and 1"),
        (lambda x: x.bernoulli_(2.0), RuntimeError, r"in \[0, 1\]"),
        (lambda x: x.uniform_(2, 1), RuntimeError, "from"),
        (lambda x: x.normal_(0, -1), RuntimeError, "std"),
        (lambda x: x.exponential_(-1), RuntimeError, "lambda"),
        (lambda x: torch.randint(3, 3, [2]), RuntimeError, "less than"),
        (lambda x: torch.randint(300, [2], dtype=torch.uint8), RuntimeError, "out of bounds"),
        (lambda x: torch.multinomial(x, 3), RuntimeError, "without replacement"),
    ],
)
def test_bad_settings_are_errors(function, kind, message):
    with pytest.raises(kind, match=message):
        drawn(function, torch.ones(2))
