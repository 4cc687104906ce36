"""The functions that `poptorch` adds to PyTorch's, against eager PyTorch and plain loops."""

import copy
import itertools
import math
from collections import defaultdict

import pytest
import torch
from compiled import assert_like_eager, run_compiled
from torch import nn

import poptorch
from poptorch._capture.tracer import Tracer


def graph_of(function, *shapes):
    tracer = Tracer(is_training=False, has_poptorch_types=True)
    with tracer.tracing():
        function(*(tracer.input(f"x{at}", torch.float32, shape) for at, shape in enumerate(shapes)))
    return str(tracer.builder.finish())


def loop(count, body, inputs):
    """`for_loop`, and in eager PyTorch a plain loop."""
    if poptorch.isRunningOnIpu():
        return poptorch.for_loop(count, body, inputs)
    for _ in range(count):
        inputs = poptorch.for_loop(1, body, inputs)
    return inputs


OUTER = torch.tensor([1.0, -2.0, 0.5])


def nested_loops(x, y):
    row = y[0]
    y.mul_(0.5)

    def outer(a, turn):
        return loop(2, lambda b: b.mul_(0.5) + row * OUTER + y[turn], [a])[0], turn + 1

    return *loop(3, outer, [x, torch.tensor(0)]), row * OUTER


def loop_changes_an_outer_tensor(x, y):
    total = y * 0
    return loop(3, lambda a: a + total.add_(a), [x]), total


def nested_branches(x, y):
    def inner(a):
        return poptorch.cond(y[0, 0] > 0, lambda b: b.add_(1) * y, [a], lambda: y - a, [])[0], a

    return poptorch.cond(x[0, 0] > 0, inner, [x], lambda a, b: (loop(2, torch.sin, [a])[0], b), [x, y])


def branch_changes_an_outer_tensor(x, y):
    total = y * 1
    poptorch.cond(x[0, 0] > 0, lambda: total[1].add_(x[0]), [], lambda: total[0].zero_(), [])
    return total


def other_branch_has_no_finite_gradient(x, y):
    corner = x[0, 0]
    return poptorch.cond(corner > 0, lambda: corner.sqrt() * y, [], lambda a: (-a).sqrt() * y, [corner])


def frozen_loop(x, y):
    with torch.no_grad():
        [z] = loop(2, lambda a: a * y, [x])
    return z * y


def torch_cond(x, y):
    if not poptorch.isRunningOnIpu():
        return (x * y, y) if x[0, 0] > 0 else (x - y, x)
    return torch.cond(x[0, 0] > 0, lambda a: (a * y.to(a.device), y), lambda a: (a - y, a), (x,))


def hints(x, y):
    x, [y] = poptorch.recomputationCheckpoint(x, [y])
    with poptorch.NameScope("scope"), poptorch.Attribute(owner={"team": "search"}):
        z = poptorch.serializedMatMul(x, y, poptorch.MatMulSerializationMode.ReducingDim, 3)
    poptorch.set_available_memory(z, 0.3).add_(1)
    with poptorch.MultiConv().availableMemoryProportions([0.2, 0.3]).partialsTypes(torch.half).cycleBackOff(0.2):
        convolved = [torch.conv1d(each[None], y[..., None]) for each in (x, z)]
    return poptorch.nop(z), convolved, poptorch.identity_loss(z, "mean"), poptorch.identity_loss(z, "sum")


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        nested_loops,
        loop_changes_an_outer_tensor,
        nested_branches,
        branch_changes_an_outer_tensor,
        other_branch_has_no_finite_gradient,
        frozen_loop,
        torch_cond,
        hints,
    ],
)
def test_follows_eager(function, is_trained):
    torch.manual_seed(0)
    x, y = torch.rand(3, 3), torch.rand(3, 3)
    for a, b in [(x, y), (x, -y), (-x, y)]:
        assert_like_eager(function, a.requires_grad_(is_trained), b.requires_grad_(is_trained))


class Controlled(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("trips", torch.zeros(()))

    def trip(self, x):
        self.trips += 1
        return self.first(x).tanh()

    def forward(self, x):
        with torch.no_grad():
            hidden = loop(3, self.second, [x])
        hidden = loop(2, self.trip, hidden)
        [y], at = poptorch.cond(x[0, 0] > 0, self.first, hidden, self.second, hidden), (x[0, 1] > 0).int()
        return poptorch.identity_loss(poptorch.nop(y[:, at : at + 2]).square(), "mean")


@pytest.mark.parametrize("is_simulated", [False, True])
def test_loops_and_branches_train(is_simulated):
    torch.manual_seed(0)
    eager, x = Controlled(), torch.randn(3, 4)
    model = copy.deepcopy(eager)
    trainer = poptorch.trainingModel(model, poptorch.Options().useIpuModel(is_simulated))
    for given in (x, -x):
        loss = eager(given)
        slopes = torch.autograd.grad(loss, list(eager.parameters()), materialize_grads=True)
        for weight, slope in zip(eager.parameters(), slopes, strict=True):
            weight.data -= 0.01 * slope
        torch.testing.assert_close(trainer(given), loss.detach())
    torch.testing.assert_close(dict(model.state_dict()), dict(eager.state_dict()))


def test_a_loop_is_one_op_and_draws_afresh_in_each_trip():
    assert graph_of(lambda x: poptorch.for_loop(1000, torch.sin, [x]), [2]).count("sin") == 1
    start = [torch.zeros(8), torch.zeros(8)]
    (last, before, *_), _ = run_compiled(
        lambda *x: poptorch.for_loop(2, lambda a, _: (torch.rand_like(a), a), list(x)), start
    )
    assert (last != before).all()


def test_only_the_branch_that_is_taken_runs():
    def function(x, i):
        return poptorch.cond(i < 2, lambda: x[i], [], lambda: x[0] * 0, [])

    assert run_compiled(function, [torch.ones(2), torch.tensor(7)])[0][0] == 0


def leaks(x):
    kept = []
    poptorch.for_loop(2, lambda a: kept.append(a + 1) or a, [x])
    return kept[0] + 1


def nested_multi_conv(x):
    with poptorch.MultiConv(), poptorch.MultiConv():
        return x


def too_many_proportions(x):
    with poptorch.MultiConv().availableMemoryProportions([0.1, 0.2]):
        return torch.conv1d(x[None, None], x[None, None])


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (lambda x: poptorch.for_loop(2, abs, x), ValueError, "Object is not list"),
        (lambda x: poptorch.for_loop(2, abs, [1]), ValueError, "is not torch.tensor"),
        (lambda x: poptorch.for_loop(2, lambda a: a[1:], [x]), poptorch.Error, "must match"),
        (lambda x: poptorch.for_loop(2, lambda a: 1 / 0, [x]), ZeroDivisionError, "division"),
        (lambda x: torch.while_loop(torch.any, abs, (x,)), poptorch.Error, "(?s)Unsupported ops found.*while_loop"),
        (leaks, poptorch.Error, "used outside it"),
        (lambda x: poptorch.cond(x > 0, abs, [x], abs, [x]), poptorch.Error, "has 2 elements"),
        (lambda x: poptorch.cond(x[0] > 0, abs, [x], lambda a: (a, a), [x]), poptorch.Error, "must match"),
        (lambda x: poptorch.identity_loss(x, "max"), AssertionError, "Unsupported reduction"),
        (lambda x: poptorch.nop(1), poptorch.Error, "must be a torch.tensor"),
        (lambda x: poptorch.recomputationCheckpoint([x, 1]), poptorch.Error, "must be a torch.tensor"),
        (lambda x: poptorch.set_available_memory(x, 2), poptorch.Error, "from 0 to 1"),
        (lambda x: poptorch.ipu_print_tensor(x, float_format="hex"), poptorch.Error, "float_format"),
        (lambda x: poptorch.MultiConv().partialsTypes("half"), ValueError, "Invalid partials types"),
        (lambda x: poptorch.MultiConv().planType("serial"), AssertionError, "Invalid plan type"),
        (nested_multi_conv, poptorch.Error, "Nested"),
        (too_many_proportions, poptorch.Error, "2 values for 1 convolutions"),
        (lambda x: poptorch.custom_op([x], "Cube", "com.acme", 1, [x]), poptorch.Error, "com.acme.Cube.*C\\+\\+"),
        (lambda x: poptorch.custom_op([x], "nop", "poptorch", 1, [x, x]), poptorch.Error, "example_outputs"),
        (lambda x: poptorch.custom_op([x], "nop", "poptorch", 1, [x], {"a": [1, 2.0]}), ValueError, "list of one"),
        (lambda x: poptorch.custom_op([x], "nop", "poptorch", 1, [x], {"a": "é"}), ValueError, "ASCII"),
        (lambda x: poptorch.fps(x, [0, 1]), poptorch.Error, "must rise from 0"),
        (lambda x: poptorch.nearest(x, x, x.long(), [0, 0]), poptorch.Error, "index"),
        (lambda x: poptorch.ctc_beam_search_decoder(x[None, None], x[:1] + 1), poptorch.Error, "a length of 2"),
    ],
)
def test_mistakes_are_named(function, kind, words):
    with pytest.raises(kind, match=words):
        run_compiled(function, [torch.ones(2)])


def test_a_custom_op_comes_from_the_registry():
    attributes = {"int": 1, "float": 0.5, "text": "a", "ints": [1, 2], "floats": (1.0,)}
    x = torch.arange(3.0)
    assert poptorch.custom_op([x], "nop", "poptorch", 1, [x], attributes)[0].equal(x)


def test_scopes_and_attributes_tag_their_ops():
    def function(x):
        with poptorch.NameScope("outer"), poptorch.Attribute(owner={"team": "first"}):
            with poptorch.NameScope("inner"), poptorch.Attribute(owner={"team": "second"}):
                x = x.sin()
            x = x.cos()
        return x.tan()

    sin, cos, tan = graph_of(function, [2]).splitlines()[1:]
    assert "outer/inner" in sin and "second" in sin
    assert "outer" in cos and "inner" not in cos and "first" in cos
    assert "outer" not in tan and "owner" not in tan


def test_is_running_on_ipu_only_in_a_capture():
    assert not poptorch.isRunningOnIpu()
    assert run_compiled(lambda: poptorch.isRunningOnIpu(), [])[0] == [True]


def test_a_used_print_shows_the_value_and_its_gradient(capsys):
    def function(x):
        poptorch.ipu_print_tensor(x, "unused")
        return poptorch.ipu_print_tensor(x, "x", digits=1) * 2

    run_compiled(function, [torch.tensor([[1.0, 2], [3, 4]], requires_grad=True)], [torch.ones(2, 2)])
    printed = capsys.readouterr().err
    assert "x: (\n (1.0, 2.0),\n (3.0, 4.0)\n)\n" in printed
    assert printed.count("x_gradient: (\n (2.0, 2.0),") == 1 and "unused" not in printed


@pytest.mark.parametrize(
    ("x", "settings", "expected"),
    [
        (torch.arange(9), {"summarise_threshold": 5, "edge_items": 2}, "(0, 1, ..., 7, 8)"),
        (torch.arange(4), {"max_line_width": 7, "separator": " ", "open_bracket": "["}, "[0 1 2\n 3)"),
        (torch.tensor([1e-6, 1]), {"digits": 1}, "(1.0e-06, 1.0e+00)"),
        (torch.tensor(0.5), {"float_format": "none"}, "0.5"),
    ],
)
def test_print_formats(x, settings, expected, capsys):
    run_compiled(lambda x: poptorch.ipu_print_tensor(x, **settings), [x])
    assert capsys.readouterr().err == expected + "\n"


class Hosted(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.host, self.last = poptorch.CPU(function, "mine"), nn.Linear(3, 1)

    def forward(self, x):
        found = self.host(x * 2, scale=3)
        y = self.last(self.host(found["sorted"], scale=1)["sorted"]) + found["count"]
        return poptorch.identity_loss(y, "sum")


def sort_on_host(x, scale):
    assert not poptorch.isRunningOnIpu()
    if x.sum() > 100:
        raise KeyError("too much")
    return {"sorted": torch.tensor(sorted(x.tolist())) * scale, "count": (x > 0).sum()}


@pytest.mark.parametrize("wrap", [poptorch.inferenceModel, poptorch.trainingModel])
def test_a_host_function_runs_in_each_call_and_its_exception_reaches_the_caller(wrap):
    torch.manual_seed(0)
    model, x = Hosted(sort_on_host), torch.tensor([3.0, -1, 2])
    executor = wrap(model)
    for given in (x, -x):
        expected = model(given).detach()
        torch.testing.assert_close(executor(given), expected)
        with pytest.raises(KeyError, match="too much"):
            executor(x * 100)


def test_the_exception_of_a_replica_reaches_the_caller():
    executor = poptorch.inferenceModel(Hosted(sort_on_host), poptorch.Options().replicationFactor(2))
    with pytest.raises(KeyError, match="too much"):
        executor(torch.tensor([1.0, 1, 1, 99, 99, 99]))


def test_a_host_function_must_keep_its_shapes_and_has_no_gradient():
    with pytest.raises(poptorch.Error, match="`mine` gave .* the same types and shapes"):
        run_compiled(poptorch.CPU(torch.nonzero, "mine"), [torch.ones(2)])
    with pytest.raises(poptorch.Error, match="mine.*no gradient"):
        run_compiled(poptorch.CPU(torch.sin, "mine"), [torch.ones(2, requires_grad=True)], [torch.ones(2)])


def test_a_wide_beam_finds_the_likeliest_of_all_alignments():
    torch.manual_seed(0)
    probs, lengths = torch.randn(4, 2, 3).log_softmax(2), torch.tensor([4, 2])
    scores, sizes, paths = poptorch.ctc_beam_search_decoder(probs, lengths, blank=1, top_paths=3)
    for sample, length in enumerate(lengths.tolist()):
        totals = defaultdict(float)
        for alignment in itertools.product(range(3), repeat=length):
            labels = tuple(label for label, _ in itertools.groupby(alignment) if label != 1)
            totals[labels] += math.exp(sum(probs[step, sample, at].item() for step, at in enumerate(alignment)))
        for rank, labels in enumerate(sorted(totals, key=totals.get, reverse=True)[:3]):
            assert tuple(paths[sample, rank, : sizes[sample, rank]].tolist()) == labels
            assert scores[sample, rank].item() == pytest.approx(math.log(totals[labels]), abs=1e-5)


def test_point_searches_follow_plain_loops():
    torch.manual_seed(0)
    x, y = torch.randn(12, 3), torch.randn(6, 3)
    gaps, sampled = torch.cdist(x, x), []
    for start, end in [(0, 5), (5, 12)]:
        chosen = [start]
        while len(chosen) < math.ceil((end - start) / 2):
            chosen.append(max(range(start, end), key=lambda at, chosen=chosen: gaps[at, chosen].min()))
        sampled += chosen
    batch_x, batch_y = [0] * 5 + [1] * 7, [0, 0, 1, 1, 1, 1]
    partners = [[at for at in range(6) if batch_y[at] == batch] for batch in batch_x]
    closest = [min(among, key=lambda at, p=p: p.dist(y[at])) for p, among in zip(x, partners, strict=True)]

    def function(x, y):
        return poptorch.fps(x, [0, 5, 12]), poptorch.nearest(x, y, batch_x, batch_y), poptorch.fps(x, [0, 12], 1, True)

    for results in (function(x, y), run_compiled(function, [x, y])[0]):
        assert (results[0].tolist(), results[1].tolist()) == (sampled, closest)
        assert sorted(results[2].tolist()) == list(range(12))


def mark_input(x):
    return poptorch.set_overlap_for_input(x, poptorch.OverlapMode.OverlapAccumulationLoop)


def mark_output(x):
    return poptorch.set_overlap_for_output(x, poptorch.OverlapMode.OverlapDeviceIterationLoop)


def overlapping():
    options = poptorch.Options().setExecutionStrategy(poptorch.ShardedExecution())
    options.TensorLocations.numIOTiles(32)
    return options


def test_overlap_changes_no_result():
    def function(x):
        [y] = mark_input([x])
        return mark_output({"sum": y + 1, "best": y.argmax()})

    results = poptorch.inferenceModel(function, overlapping())(torch.tensor([1.0, 2]))
    assert (results["sum"].tolist(), results["best"].item()) == ([2, 3], 1)


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (lambda x: mark_input(x + 1), overlapping, "not a tensor input"),
        (lambda x: mark_input(x) + x, overlapping, "the only op applied"),
        (lambda x: mark_output(x + 1) + 1, overlapping, "not a tensor output"),
        (lambda x: (y := x + 1, mark_output(y)), overlapping, "returned twice"),
        (mark_input, lambda: poptorch.Options().setExecutionStrategy(poptorch.ShardedExecution()), "No IO tiles"),
        (mark_input, poptorch.Options, "not supported with poptorch.PipelinedExecution"),
        (mark_output, lambda: overlapping().outputMode(poptorch.OutputMode.Final), "Unsupported output mode"),
    ],
)
def test_misplaced_overlap_is_refused(function, options, words):
    with pytest.raises(poptorch.Error, match=words):
        poptorch.inferenceModel(function, options())(torch.ones(2))
