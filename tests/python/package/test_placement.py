"""Blocks, stages and strategies: what is recorded, what is refused, and that results stay the same."""

import copy
import pickle
import re

import pytest
import torch
from torch import nn

import poptorch
from poptorch import AutoStage, Block, Phase, PipelinedExecution, ShardedExecution, Stage, _placement
from poptorch._capture.tracer import Tracer


def options_for(strategy=None, iterations=8):
    options = poptorch.Options().deviceIterations(iterations)
    return options if strategy is None else options.setExecutionStrategy(strategy)


def ipus_of(function, options, is_training=False):
    """The IPU that each op is tagged with."""
    tracer = Tracer(is_training=is_training, has_poptorch_types=True)
    with tracer.tracing():
        x = tracer.input("x", torch.float32, [2])
        with _placement.capturing(tracer, options):
            function(x)
    found = [re.search(r'"ipu":\s*"(\d+)"', line) for line in str(tracer.builder.finish()).splitlines()[1:]]
    return [each and int(each[1]) for each in found]


def blocks(*ids):
    def function(x):
        Block.useAutoId()
        for each in ids:
            with Block(*each):
                x = x.sin()
        return x

    return function


def on_ipus(*ipus):
    return blocks(*((None, ipu) for ipu in ipus))


def nested(x):
    with Block("a", 0):
        x = poptorch.BlockFunction("b", 1)(torch.sin)(x.sin()).sin()
    Block.start("b")
    return poptorch.for_loop(2, poptorch.BeginBlock(torch.sin, ipu_id=0), [x.sin()])


ABC = blocks(("a",), ("b", 3), ("c",))
BEGUN = nn.Sequential(nn.Tanh(), poptorch.BeginBlock(nn.Tanh()), nn.Tanh())


@pytest.mark.parametrize(
    ("function", "strategy", "expected"),
    [
        (on_ipus(0, 1, 0), None, [0, 1, 0]),
        (nested, None, [0, 1, 0, 1, 0, 0]),
        (BEGUN, PipelinedExecution(AutoStage.AutoIncrement), [None, 1, 1]),
        (blocks((), (), ("0",)), ShardedExecution(AutoStage.AutoIncrement), [0, 1, 0]),
        (ABC, PipelinedExecution("a", "b", "c"), [0, 3, 2]),
        (ABC, ShardedExecution(Stage("a", "b").ipu(1), ["c"]), [1, 1, 1]),
        (ABC, poptorch.SerialPhasedExecution(Phase(Stage("a"), Stage("b")).ipus(0, 1), "c"), [0, 1, 0]),
        (ABC, poptorch.ParallelPhasedExecution("a", ["b"], Phase("c")), [0, 3, 0]),
    ],
)
def test_ops_are_tagged_with_their_ipus(function, strategy, expected):
    assert ipus_of(function, options_for(pickle.loads(pickle.dumps(strategy)))) == expected


@pytest.mark.parametrize(
    ("function", "options", "kind", "words"),
    [
        (lambda x: on_ipus(0)(x).cos(), options_for(), poptorch.Error, "No active Block.*test_placement.py"),
        (lambda x: on_ipus(0)(on_ipus(0)(x).cos()), options_for(), poptorch.Error, "No active Block"),
        (blocks(()), options_for(), AssertionError, "no IPU was specified"),
        (ABC, options_for(ShardedExecution("a", "b")), AssertionError, "Unknown Block"),
        (ABC, options_for(poptorch.ParallelPhasedExecution(["a", "b"], "c")), poptorch.Error, "even phases"),
        (on_ipus(0, 1, 0), options_for(iterations=2), poptorch.Error, r"number of pipeline stages \(3\)"),
        (on_ipus(0, 2), options_for(), poptorch.Error, "must reserve a minimum of 4"),
        (on_ipus(0, 63), options_for().replicationFactor(2), poptorch.Error, "Too many IPUs requested"),
    ],
)
def test_mistakes_are_named(function, options, kind, words):
    with pytest.raises(kind, match=words):
        ipus_of(function, options)


def test_the_checks_pass_at_their_limits():
    assert ipus_of(on_ipus(0, 2), options_for(iterations=2).autoRoundNumIPUs()) == [0, 2]
    assert ipus_of(on_ipus(0, 1), options_for(ShardedExecution(), iterations=1)) == [0, 1]
    assert ipus_of(on_ipus(0, 0), options_for(iterations=1).useIpuModel(True)) == [0, 0]
    options = options_for()
    options.Training.gradientAccumulation(2)
    with pytest.raises(poptorch.Error, match=r"gradientAccumulation must be .* pipeline stages \(3\)"):
        ipus_of(on_ipus(0, 1), options, is_training=True)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: PipelinedExecution("a", ["b", "a"]), "more than one stage"),
        (lambda: poptorch.SerialPhasedExecution("a", "a"), "more than one stage"),
        (lambda: PipelinedExecution("a").stage("b"), "Unknown Block"),
        (lambda: PipelinedExecution(AutoStage.SameAsIpu, "a"), "must be strings"),
        (lambda: Phase("a", Stage("b")), "either Stages or block IDs"),
        (lambda: Phase("a").ipus(0, 1), "1 stages but got 2 IPUs"),
        (lambda: poptorch.SerialPhasedExecution("a").phase(1), "no phase 1"),
        (lambda: Block(ipu_id=-1), "from 0 up"),
    ],
)
def test_a_wrong_strategy_asserts(make, words):
    with pytest.raises(AssertionError, match=words):
        make()


def test_begin_block_is_shown_refused_twice_and_removed(capsys):
    model = nn.Sequential(nn.Tanh(), nn.Sequential(nn.Linear(1, 1)))
    plain = repr(model)
    assert poptorch.BeginBlock(model[1][0], "b", 1) is model[1][0]
    shown = plain.replace("Linear", "BeginBlock(user_id=b, ipu_id=1) Linear")
    poptorch.print(pickle.loads(pickle.dumps(model)))
    assert capsys.readouterr().out == shown + "\n"
    assert "BeginBlock(user_id=b, ipu_id=1)" in repr(poptorch.inferenceModel(model))
    with pytest.raises(poptorch.Error, match="already been assigned to a block"):
        poptorch.BeginBlock(model[1][0])
    poptorch.removeBlocks(model)
    assert _placement.describe(model) == plain


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 3), nn.Linear(3, 1)

    def forward(self, x):
        return poptorch.identity_loss(self.last(self.first(x).tanh()), "mean")


def test_a_pipelined_model_trains_as_the_plain_one_does():
    torch.manual_seed(0)
    plain, x = Model(), torch.randn(6, 3)
    split = copy.deepcopy(plain)
    poptorch.BeginBlock(split.last, ipu_id=1)
    for model in (plain, split):
        options = poptorch.Options()
        options.Training.gradientAccumulation(3)
        poptorch.trainingModel(model, options)(x)
    torch.testing.assert_close(dict(split.state_dict()), dict(plain.state_dict()), rtol=0, atol=0)
