"""Calling an executor: batch arithmetic, arguments, results, types and the loss."""

import collections
import dataclasses
import functools
import io
import logging
import pickle
import types

import numpy as np
import pytest
import torch
from modules import Lambda, Regression, assert_same_bits, assert_same_state, batch, train_eagerly, with_twin
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch
from poptorch import CommGroupType, Options, OutputMode, inferenceModel, trainingModel

Pair = collections.namedtuple("Pair", "first second")
X = torch.arange(6.0).view(2, 3)


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    value: torch.Tensor
    note: str = ""


@pytest.fixture
def warnings():
    found, logger, handler = [], logging.getLogger("poptorch::python"), logging.Handler(logging.WARNING)
    handler.emit = lambda record: found.append(record.getMessage())
    logger.addHandler(handler)
    yield found
    logger.removeHandler(handler)


def batched(iterations=1, accumulation=1, replicas=1):
    options = Options().deviceIterations(iterations).replicationFactor(replicas)
    options.Training.gradientAccumulation(accumulation)
    return options


def test_wrapping_copies_the_root_and_freezes_the_options():
    model, options = Lambda(lambda self, x: x * self.scale + self.training, scale=2), Options()
    executor = inferenceModel(model, options)
    model.scale = 3
    assert_close(executor(X), X * 2 + 1)
    assert executor.model is model and executor.scale == 3 and inferenceModel(executor).model is model
    assert executor.options is not options and repr(executor) == repr(model)
    for frozen in options, executor.options:
        with pytest.raises(AttributeError, match="Can't modify frozen Options"):
            frozen.deviceIterations(2)
    assert_close(inferenceModel(model).eval()(X), X * 3)


@pytest.mark.parametrize("wrap", [lambda model: model.net.forward, lambda model: lambda x: model(x), functools.partial])
def test_a_function_of_a_module_sees_its_training(wrap):
    model, (x, target) = Regression(), batch()
    executor = inferenceModel(wrap(model))
    executor(x)
    trainingModel(model)(x, target)
    assert_close(executor(x), model(x))


def test_a_module_has_one_trainer_at_a_time():
    model = Regression()
    first = trainingModel(model)
    with pytest.raises(RuntimeError, match="already been wrapped"):
        trainingModel(model)
    first.destroy()
    trainingModel(model)


def test_hooks_run_only_while_compiling():
    model, events = Regression(), []
    model.register_forward_hook(lambda *_: events.append("forward"))
    handles = [
        poptorch.registerPreCompileHook(lambda: events.append("before")),
        poptorch.registerPostCompileHook(lambda: events.append("after")),
    ]
    executor = inferenceModel(model)
    executor(X), executor(X)
    for handle in handles:
        handle.remove()
    executor.destroy()
    executor(X)
    assert events == ["before", "forward", "after", "forward"]
    with pytest.raises(RuntimeError, match="must be callable"):
        poptorch.registerPreCompileHook(3)


def test_a_call_makes_an_update_in_each_device_iteration():
    (model, twin), (x, target) = with_twin(Regression()), batch(24)
    y, losses = trainingModel(model, batched(2, 3, 2))(x, target)
    for rows in zip(x.chunk(2), target.chunk(2), strict=True):
        last = [twin(*chunk) for chunk in zip(*(each.chunk(6)[-2:] for each in rows), strict=True)]
        train_eagerly(twin, *rows, micro_batches=6)
    assert_close((y, losses), (torch.cat([y for y, _ in last]), torch.stack([loss for _, loss in last])))
    assert_same_state(model, twin)


@pytest.mark.parametrize(
    ("mode", "period", "select"),
    [
        (OutputMode.All, None, lambda x: x),
        (OutputMode.EveryN, 2, lambda x: x[1::2]),
        (OutputMode.Final, None, lambda x: x[-1:]),
        (OutputMode.Sum, None, lambda x: x.sum(0, keepdim=True)),
    ],
)
def test_output_modes_join_micro_batches(mode, period, select):
    x = torch.randn(8, 3)
    executor = inferenceModel(lambda x: (x * 2, x.sum(), torch.ones(1)), batched(4).outputMode(mode, period))
    doubled, sums, ones = executor(x)
    assert_close(doubled, select(x.view(4, 2, 3) * 2).flatten(0, 1))
    assert_close(sums, select(x.view(4, 6).sum(1)).squeeze(0))
    assert_close(ones, select(torch.ones(4)))


@pytest.mark.parametrize("x", [torch.ones(3, 2), torch.tensor(1.0)])
def test_a_batch_must_divide(x):
    with pytest.raises(AssertionError, match="Invalid batch dimension"):
        inferenceModel(torch.relu, batched(2))(x)


def test_arguments_are_bound_to_the_signature():
    def function(a, b=2, /, c=X, *rest, d=None, **extra):
        return a * b + c + sum(rest) + (0 if d is None else d) + extra.get("e", 0)

    executor = inferenceModel(function)
    for args, kwargs in [((X,), {}), ((X + 1, 2), {"d": None}), ((X,), {"c": -X}), ((X, 2, X * 5), {})]:
        assert_close(executor(*args, **kwargs), function(*args, **kwargs))
    executor = inferenceModel(function)
    assert_close(executor(X, X, X, X, 4, e=X, d=X), function(X, X, X, X, 4, e=X, d=X))
    assert_close(executor(X, -X, X * 2, X * 3, 4, d=X * 4, e=X * 5), function(X, -X, X * 2, X * 3, 4, d=X * 4, e=X * 5))


def test_keywords_may_come_in_any_order():
    def function(a, scale, b, *, c, **extra):
        return a * scale + 10 * b + 100 * c + 1000 * extra["d"]

    executor, (a, b, c, d) = inferenceModel(function), torch.randn(4, 3)
    executor(a, d=a, c=a, scale=2, b=a)
    for found in executor(a, d=d, c=c, scale=2, b=b), executor(a, scale=2, b=b, c=c, d=d), executor(a, 2, b, c=c, d=d):
        assert_close(found, function(a, 2, b, c=c, d=d))
    with pytest.raises(poptorch.Error, match="Value mismatch for scale"):
        executor(a, d=d, c=c, scale=3, b=b)
    with pytest.raises(poptorch.Error, match="Missing arguments: d. Unexpected arguments: e"):
        executor(a, e=d, c=c, scale=2, b=b)


def test_an_argument_may_have_the_name_of_a_weight():
    model = Lambda(lambda self, *, mask: mask - self.mask, mask=X * 3)
    assert_close(inferenceModel(model)(mask=X), X * -2)


def test_nested_inputs_and_outputs_keep_their_types(warnings):
    def function(pair, table, record):
        ordered = collections.OrderedDict(z=pair.first + table["a"][0], y=[None, "text", table["b"]])
        return Pair(ordered, (Record(record.value - pair.second, record.note), torch.max(record.value, 0)))

    executor = inferenceModel(function)
    executor(Pair(X, X), {"a": [X, 1], "b": X}, Record(X, "n"))
    a, b, c, d, e = torch.randn(5, 2, 3)
    found = executor(Pair(a, b), {"b": d, "a": [c, 1]}, Record(e, "n"))
    assert type(found) is Pair and type(found.first) is collections.OrderedDict and list(found.first) == ["z", "y"]
    record, greatest = found.second
    assert found.first["y"][:2] == [None, "text"] and record.note == "n"
    assert_close([found.first["z"], found.first["y"][2], record.value, greatest.values], [a + c, d, e - b, e.amax(0)])
    assert len(warnings) == 1 and "table is a dict" in warnings[0]


def test_hugging_face_outputs_and_caches_have_real_tensors():
    from transformers import DynamicCache
    from transformers.modeling_outputs import CausalLMOutputWithPast

    def function(x):
        cache = DynamicCache()
        cache.update(x + 1, x + 2, 0)
        return CausalLMOutputWithPast(logits=x * 2, past_key_values=cache)

    executor = inferenceModel(function)
    first, second = executor(X[None, None]), executor(-X[None, None])
    for found, x in (first, X[None, None]), (second, -X[None, None]):
        assert found.loss is None and found.logits is found["logits"] is found[0]
        layer = found.past_key_values.layers[0]
        assert_close([found.logits, layer.keys, layer.values], [x * 2, x + 1, x + 2])
        assert found.past_key_values.get_seq_length() == 2


def test_an_argument_that_the_model_fills_is_left_as_it_was(warnings):
    def function(x, cache):
        cache.latest, cache.is_empty = x + 1, False
        return cache

    cache = types.SimpleNamespace(is_empty=True)
    found = inferenceModel(function)(X, cache)
    assert_close(vars(found), {"latest": X + 1, "is_empty": False})
    assert vars(cache) == {"is_empty": True} and "the caller will not see" in warnings[0]


@pytest.mark.filterwarnings("error::UserWarning")
def test_what_was_given_to_torch_compile_is_captured_as_written():
    def backend(*_):
        raise AssertionError("Dynamo ran")

    model = Regression()
    assert_close(inferenceModel(torch.compile(model, backend=backend))(X), model(X))


def test_a_custom_parser_takes_a_class_apart():
    class Hidden:
        def __init__(self, tensor):
            self.get = lambda: tensor

    class Parser(poptorch.ICustomArgParser):
        def yieldTensors(self, struct):
            yield struct.get()

        def reconstruct(self, original_structure, tensor_iterator):
            return Hidden(next(tensor_iterator))

    poptorch.registerCustomArgParser(Hidden, Parser())
    executor = inferenceModel(lambda hidden: [Hidden(hidden.get() + 1)])
    for x in X, -X:
        assert_close(executor(Hidden(x))[0].get(), x + 1)
    poptorch.registerCustomArgParser(Hidden, None)
    executor = inferenceModel(lambda hidden: hidden.get())
    executor(Hidden(X))
    with pytest.raises(poptorch.Error, match="Value mismatch for hidden"):
        executor(Hidden(X))


def test_awkward_inputs_are_converted_with_one_warning(warnings):
    executor = inferenceModel(lambda x: x + 1)
    for x in [X, X.t().contiguous().t(), X.clone().requires_grad_(), nn.Parameter(X), torch._neg_view(X)] * 2:
        assert_close(executor(x), x.detach() + 1)
    assert len(warnings) == 2 and "not contiguous" in warnings[0] and "requires_grad" in warnings[1]


@pytest.mark.parametrize("grouping", [CommGroupType.Consecutive, CommGroupType.Orthogonal])
def test_changed_inputs_are_written_back(grouping):
    def function(x, counts, zeroed):
        x[0].mul_(2)
        counts.add_(2**40)
        zeroed.zero_()

    options = batched(2, 1, 4).inputReplicaGrouping(2, grouping).outputMode(OutputMode.Final)
    x, counts, zeroed = torch.randn(3, 8).t(), torch.arange(4), torch.ones(4, dtype=torch.float64)
    expected = x.clone()
    expected[::2] *= 2
    assert inferenceModel(function, options)(x, counts, zeroed) is None
    assert_close([x, counts, zeroed], [expected, torch.arange(4) + 2**40, torch.zeros(4, dtype=torch.float64)])


def test_a_changed_input_may_not_alias_another():
    x, executor = X.clone(), inferenceModel(lambda a, b: a.add_(1) + b)
    with pytest.raises(poptorch.Error, match="share memory"):
        executor(x, x)
    assert_close(x, X)


def test_outputs_are_fresh_plain_tensors():
    executor = inferenceModel(lambda x: (x, x.view(6), x + 1))
    first, second = executor(X), executor(-X)
    assert_close([first, second], [(X, X.view(6), X + 1), (-X, -X.view(6), 1 - X)])
    assert type(first[0]) is torch.Tensor and first[0].data_ptr() != X.data_ptr()
    with pytest.raises(poptorch.Error, match="cannot be called explicitly"):
        first[2].backward()
    assert b"poptorch" not in pickle.dumps(first)
    torch.save(first, file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=True), first)


def test_types_are_those_of_poptorch():
    executor = inferenceModel(lambda *xs: [x + x for x in xs])
    given = [torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.int16, torch.int8, torch.uint8]
    returned = [torch.float32, torch.float32, torch.float16, torch.int32, torch.int16, torch.int8, torch.uint8]
    assert_close(executor(*map(X.to, given)), [(X * 2).to(dtype) for dtype in returned])


def test_int64_is_wide_inside_and_checked_on_the_way_out():
    executor = inferenceModel(lambda x, y: x - y)
    assert_close(executor(torch.tensor([2**40 + 5]), torch.tensor([2**40])), torch.tensor([5], dtype=torch.int32))
    assert executor(torch.tensor([0]), torch.tensor([2**31])).item() == -(2**31)
    with pytest.raises(poptorch.Error, match="2147483648.*int32"):
        executor(torch.tensor([2**31]), torch.tensor([0]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_wide_and_brain_weights_train_as_float32(dtype):
    model, twin = with_twin(Regression().to(dtype))
    model.unused = nn.Parameter(torch.randn(3, dtype=dtype))
    unused, (x, target) = model.unused.detach().clone(), batch()
    assert_close(trainingModel(model)(x, target), train_eagerly(twin.float(), x, target))
    assert_same_bits(model.unused.detach(), unused)
    assert_same_state(model.net, twin.to(dtype).net, rtol=2**-8 if dtype == torch.bfloat16 else 1e-6, atol=1e-7)


def test_empty_tensors_work():
    model = Lambda(lambda self, x: (self.net(x), torch.cat([self.empty, x]).long()), net=nn.Linear(3, 2), empty=X[:0])
    y, joined = inferenceModel(model, batched(2))(X[:0])
    assert_close([y, joined], [torch.empty(0, 2), torch.empty(0, 3, dtype=torch.int32)])


def test_the_loss_need_not_be_returned_or_reduced():
    def function(self, x, target):
        self.loss = F.mse_loss(self.net(x), target, reduction="none")
        return self.net(x)

    (model, twin), (x, target) = with_twin(Lambda(function, net=nn.Linear(3, 2))), batch()
    trainingModel(model)(x, target)
    train_eagerly(Lambda(lambda self, *inputs: (self.twin(*inputs), self.twin.loss), twin=twin), x, target)
    assert_same_state(model, twin)


def test_exactly_one_loss_must_remain():
    def both(self, x, target):
        return F.mse_loss(self.net(x), target) + 2 * F.l1_loss(self.net(x), target)

    (model, twin), inputs = with_twin(Lambda(both, net=nn.Linear(3, 2))), batch()
    with pytest.raises(poptorch.Error, match="Multiple independent losses"):
        trainingModel(model)(*inputs)
    with pytest.raises(poptorch.Error, match="Couldn't find a loss"):
        trainingModel(model.net)(inputs[0])
    trainingModel(Lambda(lambda self, *xs: poptorch.identity_loss(self.model(*xs), "none"), model=model))(*inputs)
    train_eagerly(twin, *inputs)
    assert_same_state(model, twin)


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        ([X], [X[:1]], r"Shape mismatch for a: expected torch.Size\(\[2, 3\]\) but got torch.Size\(\[1, 3\]\)"),
        ([X], [X.half()], "Data type mismatch for a: expected torch.float32 but got torch.float16"),
        ([X], [3], "Type mismatch for a: expected <class 'torch.Tensor'> but got <class 'int'>"),
        ([X], [X, X], "Type mismatch for b"),
        ([X, (X,)], [X, [X]], "Type mismatch for b: expected <class 'tuple'> but got <class 'list'>"),
        ([X, [X]], [X, [X, X]], "Length mismatch for b: expected 1 but got 2"),
        ([X, [X]], [X, [X[0]]], r"Shape mismatch for b\[0\]"),
        ([X, 1], [X, 2], "Value mismatch for b: expected 1 but got 2"),
        ([X, 1], [X, True], "Type mismatch for b"),
        ([X, 0.0], [X, -0.0], "Value mismatch for b"),
        ([X, np.ones(3)], [X, np.zeros(3)], "Value mismatch for b"),
        ([X, {"p": X}], [X, {"q": X}], "Keys mismatch for b. Missing arguments: p. Unexpected arguments: q"),
        ([X, X], [X, X, X], "Number of positional arguments mismatch: expected 2 but got 3"),
    ],
)
def test_a_later_call_must_be_like_the_first(first, later, message):
    executor = inferenceModel(lambda a, b=None, *rest: a + 1)
    executor(*first)
    with pytest.raises(poptorch.Error, match=message):
        executor(*later)
    assert_close(executor(*first), X + 1)


def test_constants_are_compared_by_value_even_if_changed_in_place():
    class Settings:
        scale = 1

    settings, sizes, array = Settings(), [float("nan")], np.ones(2)
    settings.scale = 2
    executor = inferenceModel(lambda x, settings, sizes, array: x * settings.scale)
    executor(X, settings, sizes, array)
    assert_close(executor(X, settings, [float("nan")], np.ones(2)), X * 2)
    for name, change in [("array", lambda: array.fill(2)), ("sizes", sizes.clear), ("settings", vars(settings).clear)]:
        change()
        with pytest.raises(poptorch.Error, match=f"mismatch for {name}"):
            executor(X, settings, sizes, array)


def test_recompiling_carries_weights_optimizer_and_modes():
    (model, twin), captures = with_twin(Regression(nn.Linear(3, 2, bias=False), nn.BatchNorm1d(2))), []
    model.register_forward_pre_hook(lambda *_: captures.append(1))
    optimizer, eager = (torch.optim.AdamW(each.parameters(), lr=0.1) for each in (model, twin))
    trainer = trainingModel(model, Options().recompileForNewShapes(), optimizer)
    for step, rows in enumerate([4, 6, 4, 8, 6, 6]):
        optimizer.param_groups[0]["lr"] = eager.param_groups[0]["lr"] = 0.1 / (step + 1)
        trainer.setOptimizer(optimizer)
        inputs = batch(rows)
        assert_close(trainer(*inputs), train_eagerly(twin, *inputs, optimizer=eager))
        model.eval()
    assert_same_state(model, twin)
    assert len(captures) == 3 and not model.net.training


def test_recompiling_carries_the_random_state_and_keeps_few_programs():
    captures = []

    def function(x, key):
        captures.append(key)
        return torch.rand_like(x)

    fixed, changing = (inferenceModel(function, Options().randomSeed(1).recompileForNewShapes()) for _ in range(2))
    expected = [fixed(X, None) for _ in range(19)]
    assert_same_bits([changing(X, key) for key in [*range(17), 1, 0]], expected)
    assert captures == [None, *range(17), 0]


def test_a_failed_recompilation_leaves_the_old_program():
    (model, twin), inputs = with_twin(Regression()), batch()
    trainer = trainingModel(model, Options().recompileForNewShapes())
    trainer(*inputs), train_eagerly(twin, *inputs)
    with pytest.raises(RuntimeError):
        trainer(torch.ones(4, 5), inputs[1])
    assert_close(trainer(*inputs), train_eagerly(twin, *inputs))


def test_anchors_give_gradients_updates_and_inner_tensors():
    (model, twin), (x, target), options = with_twin(Regression()), batch(), Options()
    model.net[0].bias.requires_grad_(False), twin.net[0].bias.requires_grad_(False)
    names = ["Gradient___net.0.weight", "UpdatedVar___net.2.bias", "net.1/relu:0", "Gradient___x"]
    for name in names:
        options.anchorTensor(name.upper(), name)
    trainer, hidden = trainingModel(model, options), twin.net[:2](x)
    trainer(x, target)
    train_eagerly(twin, x.requires_grad_(), target)
    expected = [twin.net[0].weight.grad, twin.net[2].bias.detach(), hidden, x.grad]
    assert_close([trainer.getAnchoredTensor(name.upper()) for name in names], expected)
    assert {*names[:3], "x"} < {*trainer.getTensorNames()} and "UpdatedVar___net.0.bias" not in trainer.getTensorNames()


@pytest.mark.parametrize(("accumulation", "replicas"), [(2, 1), (1, 2)])
def test_an_update_is_anchored_with_accumulation_or_replicas(accumulation, replicas):
    (model, twin), inputs, options = with_twin(Regression()), batch(), batched(1, accumulation, replicas)
    options.anchorTensor("new", "UpdatedVar___net.0.weight")
    options.anchorTensor("old", "net.0.weight")
    trainer = trainingModel(model, options)
    for _ in range(2):
        old = twin.net[0].weight.repeat(replicas, 1)
        trainer(*inputs), train_eagerly(twin, *inputs, micro_batches=2)
        found = [trainer.getAnchoredTensor(name) for name in ("old", "new")]
        assert_close(found, [old, twin.net[0].weight.repeat(replicas, 1)])
    for name, mode, message in [("net.0.weight", OutputMode.All, "OutputMode.Final"), ("x", None, "names nothing")]:
        options = batched(1, accumulation, replicas)
        options.anchorTensor("new", f"UpdatedVar___{name}", mode)
        with pytest.raises(poptorch.Error, match=message):
            trainingModel(Regression(), options)(*inputs)


@pytest.mark.parametrize(
    ("reduction", "tail", "count"),
    [
        ("mean", lambda loss: (0 * loss, loss + 1), 1),
        ("none", torch.mean, 1),
        ("mean", lambda loss: (loss, loss.detach().half().view(1)), 0),
        ("none", lambda loss: loss * 2, 0),
        ("mean", lambda loss: poptorch.identity_loss(loss * 1, "sum"), 0),
    ],
)
def test_arithmetic_after_the_loss_is_not_trained_on_and_warns_once(reduction, tail, count, warnings):
    def function(self, x, tail=tail):
        return tail(F.mse_loss(self.net(x), x, reduction=reduction))

    model, twin = with_twin(Lambda(function, net=nn.Linear(3, 3)))
    trainer = trainingModel(model, Options().recompileForNewShapes())
    twin.function = functools.partial(function, tail=torch.sum)
    for x in X, X[:1]:
        trainer(x), train_eagerly(twin, x)
    assert_same_state(model, twin)
    assert ["poptorch.identity_loss" in each for each in warnings] == [True] * count


def test_an_anchor_has_its_own_output_mode():
    options = batched(4)
    options.anchorTensor("last", "x", OutputMode.Final)
    executor = inferenceModel(lambda x: x + 1, options)
    executor(torch.arange(4.0))
    assert_close(executor.getAnchoredTensor("last"), torch.tensor([3.0]))


def test_counters_describe_the_last_call():
    executor = inferenceModel(lambda x, unused: x + 1, batched(4).outputMode(OutputMode.EveryN, 2))
    executor(torch.ones(4), torch.ones(4))
    counters = executor.getPerfCounters()
    lengths = {key: [len(times) for times in tensors] for key, tensors in counters.items()}
    assert lengths == {"input": [4, 0], "input_complete": [4, 0], "output": [2], "output_complete": [2]}
    spans = [counters["output_complete"][0][at] - counters["input"][0][2 * at] for at in range(2)]
    assert executor.getLatency() == pytest.approx((min(spans), max(spans), sum(spans) / 2))
    for least, greatest, mean in (
        executor.getHostIpuLatency(),
        executor.getComputeLatency(),
        executor.getIpuHostLatency(),
    ):
        assert 0 <= least <= mean <= greatest
    assert executor.compilationTime().total_seconds() > 0


def test_cycles_are_estimated_on_the_ipu_model():
    def executor(iterations):
        return inferenceModel(nn.Linear(3, 2), batched(iterations).useIpuModel(True).logCycleCount(True))

    once, twice = executor(1), executor(2)
    once.compile(X)
    with pytest.raises(poptorch.Error, match="run the model at least once"):
        once.cycleCount()
    once(X), twice(X.repeat(2, 1))
    assert twice.cycleCount() == 2 * once.cycleCount() > 0
    with pytest.raises(poptorch.Error, match="Cycle count logging is disabled"):
        inferenceModel(torch.relu).cycleCount()


@pytest.mark.parametrize(("kind", "groups"), [("Consecutive", [0, 0, 1, 1]), ("Orthogonal", [0, 1, 0, 1])])
def test_each_group_of_replicas_trains_its_own_slice(kind, groups):
    model = Lambda(lambda self, x: poptorch.identity_loss((x * self.w) ** 2, "sum"), w=nn.Parameter(torch.randn(2, 3)))
    trainer, x, w = trainingModel(model, batched(1, 1, 4)), torch.randn(4, 3), model.w.detach().clone().requires_grad_()
    trainer.w.replicaGrouping(CommGroupType[kind], 2, poptorch.VariableRetrievalMode.OnePerGroup)
    losses = ((x * w[groups]) ** 2).sum(1)
    assert_close(trainer(x), losses)
    assert_close(model.w, w - 0.01 * torch.autograd.grad(losses.sum() / 2, w)[0])


def test_replicas_with_one_input_may_have_slices_of_their_own():
    model = Lambda(lambda self, x: poptorch.identity_loss((x * self.w) ** 2, "sum"), w=nn.Parameter(torch.randn(4, 3)))
    options = batched(1, 1, 4).inputReplicaGrouping(2, CommGroupType.Consecutive)
    trainer, x, w = trainingModel(model, options), torch.randn(2, 3), model.w.detach().clone().requires_grad_()
    trainer.w.replicaGrouping(CommGroupType.NoGrouping, 0, poptorch.VariableRetrievalMode.OnePerGroup)
    losses = ((x[[0, 0, 1, 1]] * w) ** 2).sum(1)
    assert_close(trainer(x), losses)
    assert_close(model.w, w - 0.01 * torch.autograd.grad(losses.sum(), w)[0])


def test_a_grouped_parameter_may_hold_a_slice_for_every_replica():
    def trainer_of(slices):
        model = Lambda(lambda self, x: poptorch.identity_loss((x * self.w) ** 2, "sum"), w=nn.Parameter(slices))
        model.w.replicaGrouping(CommGroupType.Orthogonal, 2, poptorch.VariableRetrievalMode.AllReplicas)
        return trainingModel(model, batched(1, 1, 4))

    x, w, groups = torch.randn(4, 3), torch.randn(2, 3, requires_grad=True), [0, 1, 0, 1]
    trainer, losses = trainer_of(w.detach()[groups]), ((x * w[groups]) ** 2).sum(1)
    assert_close(trainer(x), losses)
    assert_close(trainer.w, (w - 0.01 * torch.autograd.grad(losses.sum() / 2, w)[0])[groups])
    with pytest.raises(poptorch.Error, match="replicas 0 and 2 share `w`"):
        trainer_of(torch.randn(4, 3))(x)
