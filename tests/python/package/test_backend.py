"""`torch.compile(backend="poptorch")` against eager PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def compiled(function, **settings):
    return torch.compile(function, backend="poptorch", **settings)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Linear(16, 3)
        self.unused = nn.Linear(1, 1)

    def forward(self, x):
        return self.head(F.max_pool2d(self.norm(self.conv(x)).relu(), 2).flatten(1))


def test_training_and_evaluation_follow_eager_as_the_batch_changes():
    eager = Net()
    ours = copy.deepcopy(eager)
    runners = [(eager, torch.optim.SGD(eager.parameters(), 0.1, 0.9, weight_decay=0.1))]
    runners += [(compiled(ours, fullgraph=True), torch.optim.SGD(ours.parameters(), 0.1, 0.9, weight_decay=0.1))]
    for rows in [5, 5, 3, 7]:
        x, labels = torch.randn(rows, 2, 6, 6), torch.randint(3, (rows,))
        for model, optimizer in runners:
            optimizer.zero_grad()
            F.cross_entropy(model(x), labels).backward()
            optimizer.step()
        assert_close(ours.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)
    assert ours.unused.weight.grad is None
    with torch.inference_mode():
        assert_close(runners[1][0].eval()(x), eager.eval()(x), rtol=1e-4, atol=1e-5)


def test_types_and_strides_are_pytorchs():
    def function(x, image):
        return x.argmax(1), x.double().sum(), x.bfloat16() * 2, x > 0, image.relu(), x.device.type

    args = torch.randn(2, 3), torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    *found, device = compiled(function, fullgraph=True)(*args)
    assert_close(found, function(*args)[:-1], check_stride=True)
    assert device == "cpu"


def test_results_share_memory_and_arguments_change_as_in_eager():
    def function(x, total):
        y = x * 2
        total.add_(x.sum(0))
        return y, y[0], x.t()

    found = []
    for runner in (function, compiled(function, fullgraph=True)):
        x, total = torch.arange(8.0)[2:].view(2, 3), torch.ones(3)
        y, row, turned = runner(x, total)
        row.zero_()
        turned[1] = 7
        found.append((x, total, y))
    assert_close(*found)


def test_changing_an_argument_that_overlaps_another_is_refused():
    x = torch.zeros(4)
    with pytest.raises(poptorch.Error, match="shares its memory"):
        compiled(lambda a, b: a.add_(1) + b)(x[:3], x[1:])
    assert not x.any()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def with_breaks(x, scale):
    y = x.sin() * scale
    with torch.no_grad():
        frozen = y + 1
        torch._dynamo.graph_break()
        frozen = frozen * x
    return (y * frozen if y.sum() > 0 else y - frozen).t()


@pytest.mark.parametrize(
    "function",
    [
        with_breaks,
        lambda x, scale: Reversed.apply(x.exp()) * x * scale,
        lambda x, scale: checkpoint(lambda y: y.tanh() * y, x * scale, use_reentrant=False),
        lambda x, scale: x[1:].mul(scale).add_(x[:1]).view(-1),
    ],
)
def test_gradients_follow_eager_as_a_python_float_changes(function):
    x, runner = torch.randn(3, 4, requires_grad=True), compiled(function)
    for scale in [0.5, -2.0, 3.0]:
        found, expected = runner(x, scale), function(x, scale)
        assert torch.is_grad_enabled()
        assert_close(found, expected)
        seed = torch.randn_like(expected)
        assert_close(torch.autograd.grad(found, x, seed), torch.autograd.grad(expected, x, seed))


def test_dropout_follows_the_seed_and_each_backward_pass_has_its_own_mask():
    x, runner = torch.ones(200, requires_grad=True), compiled(lambda x: F.dropout(x * 3, 0.5))
    torch.manual_seed(1)
    first, second = runner(x), runner(x)
    torch.manual_seed(1)
    assert torch.equal(runner(x), first) and not torch.equal(first, second)
    assert set(first.tolist()) == {0, 6}
    for y in (first, second):
        assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def test_a_second_derivative_is_an_error():
    x = torch.randn(3, requires_grad=True)
    with pytest.raises(poptorch.Error, match="second derivative"):
        torch.autograd.grad(compiled(lambda x: x.sin().sum())(x), x, create_graph=True)


def test_an_unsupported_operator_is_named_with_its_line():
    def function(x):
        return torch.special.airy_ai(x)

    line = function.__code__.co_firstlineno + 1
    with pytest.raises(poptorch.Error, match=rf"(?s)Unsupported ops found.*airy_ai.*test_backend.py:{line}"):
        compiled(function)(torch.ones(2))
