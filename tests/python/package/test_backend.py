"""`torch.compile(backend="poptorch")` against eager PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poptorch
from poptorch._backend import compile_graph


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


def test_tensors_that_the_graph_holds_are_read_in_each_call():
    scale = torch.ones(2)
    torch._dynamo.mark_static_address(scale, guard=True)
    runner, x = compiled(lambda x: checkpoint(lambda y: y * scale, x + scale, use_reentrant=False)), torch.randn(2)
    for _ in range(2):
        assert_close(runner(x), (x + scale) * scale)
        scale.add_(1)


def test_a_submodule_that_the_graph_calls_trains():
    eager = Net()
    ours = copy.deepcopy(eager)
    graph, x = compile_graph(torch.fx.symbolic_trace(ours), []), torch.randn(3, 2, 6, 6)
    graph._graph.graph.output_node().args = (graph._graph.graph.output_node().args,)
    for _ in range(2):
        for model, y in [(eager, eager(x)), (ours, graph(x)[0])]:
            y.square().mean().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
        assert_close(ours.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("foreach", [False, True])
def test_a_whole_step_with_clipping_follows_eager(foreach):
    def train(model, wrap):
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, foreach=foreach)

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        for x in batches:
            step(x)
        return model.state_dict()

    model, batches = nn.Linear(4, 4), torch.randn(3, 2, 4)
    assert_close(train(copy.deepcopy(model), compiled), train(model, lambda step: step))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.as_strided((2,), (1,), 3) * 1,
        lambda x: x.as_strided((2,), (2,), 4),
        lambda x: x[1:].as_strided((2,), (1,)),
        lambda x: torch.as_strided_scatter(x, x[:2] * -1, (2,), (1,), 3),
        lambda x: torch.ops.aten.as_strided.default(x, (2,), (1,), 3) * 1,
        lambda x: x * x.storage_offset(),
        lambda x: x[1:].view(torch.int32),
    ],
)
def test_offsets_count_from_the_start_of_a_sliced_arguments_memory(function):
    runner, whole = compiled(function), torch.arange(12.0)
    for start in [0, 2, 3, 2]:
        assert_close(runner(whole[start : start + 8]), function(whole[start : start + 8]))


def test_slices_share_a_program_unless_it_depends_on_their_offsets():
    graph = compile_graph(torch.fx.symbolic_trace(lambda x: (x[1:] * 2,)), [])
    for row in torch.randn(3, 4):
        assert_close(graph(row)[0], row[1:] * 2)
    assert len(graph._functions) == 1


def hooked(x):
    y = x * 2
    y.register_hook(lambda gradient: -gradient)
    return y


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (torch.func.grad(lambda x: x.sin().sum()), "torch.func.grad"),
        (lambda x: torch.func.jvp(torch.sin, (x,), (x,)), "torch.func.jvp"),
        (hooked, "register_hook"),
    ],
)
def test_autograd_inside_a_graph_is_refused_with_a_cure_that_works(function, name):
    x = torch.randn(3, requires_grad=True)
    with pytest.raises(poptorch.Error, match=rf"backend has no `{name}`.*torch.compiler.disable"):
        compiled(function)(x)
    assert torch._C._functorch.peek_interpreter_stack() is None
    disabled = torch.compiler.disable(function)
    assert_close(compiled(lambda x: disabled(x * 2))(x), function(x * 2))


def test_long_steps_between_pytorchs_own_parallel_operators_give_results_and_errors():
    def function(x, rows):
        return (x @ x @ x)[rows]

    x, runner = torch.randn(640, 640) / 25, compiled(function)
    for rows in torch.arange(6).view(3, 2):
        assert_close(runner(x, rows), function(x, rows))
    with pytest.raises(poptorch.Error, match="640"):
        runner(x, torch.tensor([0, 640]))
    assert_close(runner(x, rows), function(x, rows))
