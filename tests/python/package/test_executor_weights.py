"""Where the weights live, and what a capture leaves in the module."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from modules import Lambda, Regression, assert_same_bits, assert_same_state, batch, train_eagerly, with_twin
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poptorch
from poptorch import Options, inferenceModel, trainingModel


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, labels):
        scores = self.head(self.embedding(tokens).tanh())
        return scores, F.cross_entropy(scores, labels)


def counter():
    return Lambda(lambda self, x: x + self.count.add_(1), count=torch.zeros(1))


def trained_once():
    (model, twin), inputs = with_twin(Regression(nn.Linear(3, 2), nn.BatchNorm1d(2))), batch()
    trainer = trainingModel(model)
    trainer(*inputs), train_eagerly(twin, *inputs)
    return trainer, model, twin


def test_a_tied_embedding_stays_one_parameter(tmp_path):
    (model, twin), inputs = with_twin(Tied()), torch.randint(7, (2, 5))
    eager = torch.optim.AdamW(twin.parameters(), lr=0.1)
    trainer = trainingModel(model, optimizer=poptorch.optim.AdamW(model.parameters(), lr=0.1))
    evaluator = inferenceModel(model)
    for _ in range(2):
        assert_close(trainer(*inputs), train_eagerly(twin, *inputs, optimizer=eager))
        assert_close(evaluator(*inputs), twin(*inputs))
    trainer.save(tmp_path / "tied.poptorch")
    loaded = poptorch.load(tmp_path / "tied.poptorch")
    assert_close(loaded(*inputs), train_eagerly(twin, *inputs, optimizer=eager))
    assert_same_state(loaded, twin)
    for each in model, loaded.model:
        assert each.head.weight is each.embedding.weight and len(list(each.parameters())) == 1


def test_a_frozen_convolution_and_batch_norm_keep_their_bits():
    model = Regression(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 2))
    model(torch.randn(4, 2, 4, 4))
    model.net[:2].requires_grad_(False).eval()
    twin, frozen = copy.deepcopy(model), copy.deepcopy(model.net[:2].state_dict())
    optimizer, eager = (torch.optim.AdamW(each.parameters(), lr=0.1, weight_decay=0.5) for each in (model, twin))
    trainer = trainingModel(model, optimizer=optimizer)
    for _ in range(3):
        inputs = torch.randn(4, 2, 4, 4), torch.randn(4, 2)
        assert_close(trainer(*inputs), train_eagerly(twin, *inputs, optimizer=eager))
    trainer.copyWeightsToHost()
    assert_same_bits(model.net[:2].state_dict(), frozen)
    assert_same_state(model, twin)


def test_batch_norm_sees_each_of_four_accumulated_micro_batches():
    (model, twin), (x, target), options = (
        with_twin(Regression(nn.BatchNorm1d(3), nn.Linear(3, 2))),
        batch(12),
        Options(),
    )
    options.Training.gradientAccumulation(4)
    assert_close(trainingModel(model, options)(x, target), train_eagerly(twin, x, target, micro_batches=4))
    assert_same_state(model, twin)
    variance = torch.ones(3)
    for rows in x.chunk(4):
        variance = 0.9 * variance + 0.1 * rows.var(0, unbiased=True)
    assert_close(model.net[0].running_var, variance)
    assert model.net[0].num_batches_tracked == 4


def test_inference_sees_the_trained_weights_whenever_it_was_compiled():
    (model, twin), (x, target) = with_twin(Regression()), batch()
    early, part, trainer = inferenceModel(model), inferenceModel(model.net[0]), trainingModel(model)
    early(x), part(x)
    for _ in range(2):
        trainer(x, target), train_eagerly(twin, x, target)
        assert_close([early(x), part(x), inferenceModel(model)(x)], [twin(x), twin.net[0](x), twin(x)])
    trainer(x, target), train_eagerly(twin, x, target)
    early.copyWeightsToHost()
    assert_same_state(model, twin)


def test_two_trainers_of_shared_layers_take_turns():
    def pair(shared):
        return [Regression(shared, nn.Linear(4, 2)) for _ in range(2)]

    models, twins = with_twin(nn.ModuleList(pair(nn.Linear(3, 4))))
    trainers, inputs = [trainingModel(each) for each in models], batch()
    for which in [0, 1, 1, 0, 1]:
        assert_close(trainers[which](*inputs), train_eagerly(twins[which], *inputs))
    assert_same_state(models, twins)


def test_unreached_and_unlisted_parameters_keep_their_bits():
    model = Regression()
    model.unreached = nn.Parameter(torch.randn(3))
    before = copy.deepcopy(model.state_dict())
    listed = [model.unreached, *model.net[2].parameters()]
    trainingModel(model, optimizer=torch.optim.AdamW(listed, weight_decay=0.5))(*batch())
    changed = {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
    assert changed == {"net.2.weight", "net.2.bias"}


@pytest.mark.parametrize(
    "touch",
    [
        lambda model: model.net[0].weight.data,
        lambda model: model.net[0].weight + 0,
        lambda model: torch.cat(tensors=[model.net[0].weight]),
        lambda model: torch.tensor(model.net[1].running_mean.tolist()),
        lambda model: nn.Parameter(model.net[0].weight),
        lambda model: model.state_dict()["net.1.running_var"],
        lambda model: model.eval()(torch.ones(2, 3)),
        lambda model: copy.deepcopy(model).net[0].weight,
        lambda model: copy.deepcopy(model.net[1].running_var),
        lambda model: pickle.loads(pickle.dumps(model)).net[0].weight,
        lambda model: model.double().net[0].weight.float(),
    ],
)
def test_the_first_touch_fetches_the_weights(touch):
    trainer, model, twin = trained_once()
    found, expected = touch(model), touch(twin)
    assert type(found) is type(expected)
    assert_close(found, expected)
    assert not trainer.copyWeightsToHostIfNeeded()


def test_weights_are_fetched_in_place_and_only_when_needed():
    trainer, model, twin = trained_once()
    weight = model.net[0].weight
    model.zero_grad()
    assert weight.shape == (2, 3) and weight.requires_grad and weight.device.type == "cpu"
    assert trainer.copyWeightsToHostIfNeeded() and not trainer.copyWeightsToHostIfNeeded()
    assert model.net[0].weight is weight and type(weight) is nn.Parameter and not vars(weight)
    address = weight.data_ptr()
    trainer(*batch())
    assert b"poptorch" not in pickle.dumps(model) and weight.data_ptr() == address


def test_a_dropped_trainer_still_delivers_and_is_then_freed():
    trainer, model, twin = trained_once()
    weights = weakref.ref(trainer._runner.compiled.weights)
    gc.disable()
    try:
        del trainer
        assert_same_state(model, twin)
        assert weights() is None
    finally:
        gc.enable()


def test_edits_on_the_host_reach_the_device_only_when_copied():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    executor, old = inferenceModel(model), model(x).detach()
    executor(x)
    with torch.no_grad():
        model.bias += 1
    assert_close(executor(x), old)
    executor.copyWeightsToDevice()
    assert_close(executor(x), old + 1)
    model.bias = nn.Parameter(model.bias + 1)
    executor.copyWeightsToDevice()
    assert_close(executor(x), old + 2)
    other = nn.Linear(3, 2)
    executor.load_state_dict(other.state_dict())
    assert_close([executor(x), model(x)], [other(x)] * 2)


def test_an_edit_after_training_keeps_the_rest_of_the_training():
    (trainer, model, twin), inputs = trained_once(), batch()
    for each in model, twin:
        nn.init.ones_(each.net[1].bias)
    trainer.copyWeightsToDevice()
    assert_close(trainer(*inputs), train_eagerly(twin, *inputs))


def test_inference_keeps_its_buffers_until_they_are_asked_for():
    model = counter()
    executor = inferenceModel(model, Options().deviceIterations(2))
    assert [executor(torch.zeros(2)).tolist() for _ in range(2)] == [[1, 2], [3, 4]]
    executor.detachFromDevice()
    assert executor(torch.zeros(2)).tolist() == [5, 6] and model.count == 0
    executor.copyWeightsToHost()
    assert model.count == 6


def test_inference_in_train_mode_updates_statistics():
    (model, twin), x = with_twin(nn.BatchNorm1d(3)), torch.randn(8, 3)
    executor = inferenceModel(model, Options().deviceIterations(2))
    assert_close(executor(x), torch.cat([twin(rows) for rows in x.chunk(2)]))
    executor.copyWeightsToHost()
    assert_same_state(model, twin)


def test_replicas_have_buffers_of_their_own_if_allowed():
    with pytest.raises(poptorch.Error, match="does not support broadcasting buffers"):
        inferenceModel(counter(), Options().replicationFactor(2))(torch.zeros(2))
    executor = inferenceModel(counter(), Options().replicationFactor(2).broadcastBuffers(False).recompileForNewShapes())
    assert [executor(torch.zeros(rows)).tolist() for rows in (2, 4, 2)] == [[1, 1], [2] * 4, [3, 3]]


def test_only_named_buffers_are_copied():
    model = Lambda(lambda self, x: x + self.a + self.b, a=torch.zeros(1), b=torch.zeros(1))
    executor, plain = inferenceModel(model, Options().updatableNamedBuffers(["a"])), inferenceModel(model)
    executor(torch.zeros(1)), plain(torch.zeros(1))
    model.a += 1
    model.b += 10
    executor.copyNamedBuffersToDevice()
    assert executor(torch.zeros(1)) == 1
    with pytest.raises(poptorch.Error, match="No named buffers"):
        plain.copyNamedBuffersToDevice()


def test_training_goes_on_after_detaching_and_destroying():
    (model, twin), inputs = with_twin(Regression()), batch()
    eager = torch.optim.Adam(twin.parameters(), lr=0.1)
    trainer = trainingModel(model, optimizer=poptorch.optim.Adam(model.parameters(), lr=0.1))
    assert not trainer.isAttachedToDevice()
    for interruption in [lambda: None, trainer.detachFromDevice, trainer.destroy]:
        interruption()
        assert_same_state(model, twin)
        assert_close(trainer(*inputs), train_eagerly(twin, *inputs, optimizer=eager))
        assert trainer.isAttachedToDevice()
    with pytest.raises(poptorch.Error, match="already attached"):
        trainer.attachToDevice()
    trainer.detachFromDevice()
    with pytest.raises(poptorch.Error, match="not attached"):
        trainer.detachFromDevice()
    for each in model, twin:
        nn.init.ones_(each.net[0].bias)
    trainer.attachToDevice()
    assert_close(trainer(*inputs), train_eagerly(twin, *inputs, optimizer=eager))
    assert_same_state(model, twin)


def test_the_random_state_repeats_a_run():
    executor, x = inferenceModel(nn.Dropout(), Options().randomSeed(5)), torch.ones(64)
    first, state = executor(x), executor.rng_state
    second = executor(x)
    executor.rng_state = state
    executor.detachFromDevice()
    assert state[0] == 5 and torch.equal(executor(x), second) and not torch.equal(first, second)


def test_a_copy_of_an_executor_is_independent():
    (trainer, model, twin), inputs = trained_once(), batch()
    duplicate = copy.deepcopy(trainer)
    assert_same_state(model, twin)
    assert_close(duplicate(*inputs), train_eagerly(copy.deepcopy(twin), *inputs))
    assert_same_state(model, twin)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("normalised", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_a_capture_leaves_no_tensors_behind(normalised):
    def build():
        torch.manual_seed(1)
        return Regression(normalised(nn.Linear(3, 2)))

    model, twin, (x, target) = build(), build(), batch()
    assert_close(inferenceModel(model.net[0])(x), twin(x))
    assert_close(trainingModel(model)(x, target), train_eagerly(twin, x, target))
    assert type(model.net[0].weight) is torch.Tensor
    assert_close(model(x), twin(x))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("fails", [False, True])
def test_attributes_and_caches_are_restored(fails):
    def function(self, x):
        self.inner.latest = self.inner.cache["y"] = y = self.lstm(x)[0]
        self.inner.history[0].append(y)
        self.inner.calls += 1
        assert not fails
        return y

    inner = Lambda(None, cache={"y": None}, history=([],), calls=0)
    model, x = Lambda(function, inner=inner, lstm=nn.utils.weight_norm(nn.LSTM(3, 2), "weight_hh_l0")), torch.ones(2, 3)
    expected = model.lstm(x)[0]
    if fails:
        with pytest.raises(AssertionError):
            inferenceModel(model)(x)
    else:
        assert_close(inferenceModel(model)(x), expected)
    assert (inner.cache, inner.history, inner.calls, hasattr(inner, "latest")) == ({"y": None}, ([],), 1, False)
    assert {type(each) for each in model.lstm._flat_weights} <= {torch.Tensor, nn.Parameter}
    assert_close(model.lstm(x)[0], expected)


def test_tensors_that_share_memory_may_be_read_or_be_disjoint():
    def function(self, x):
        return poptorch.identity_loss(x * self.a * self.b, "sum")

    matrix, x = torch.randn(3, 2), torch.randn(3)
    overlapping = Lambda(function, a=nn.Parameter(matrix[:, 0]), b=matrix[:1, 0].expand(3))
    assert_close(inferenceModel(overlapping)(x), overlapping(x))
    with pytest.raises(poptorch.Error, match="share memory"):
        trainingModel(overlapping)(x)
    expected = matrix - 0.01 * x[:, None] * matrix.flip(1)
    columns = Lambda(function, a=nn.Parameter(matrix[:, 0]), b=nn.Parameter(matrix[:, 1]))
    trainer = trainingModel(columns)
    trainer(x)
    trainer.destroy()
    assert_close(matrix, expected)


@pytest.mark.parametrize(
    "replace",
    [
        lambda model: model.half().float(),
        lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
        lambda model: model.net.__setitem__(1, nn.Linear(3, 2)),
    ],
)
def test_inference_sees_the_training_of_replaced_tensors(replace):
    model, (x, target) = Regression(nn.BatchNorm1d(3), nn.Linear(3, 2)), batch()
    evaluator = inferenceModel(model.eval())
    evaluator(x), replace(model)
    trainer, twin = trainingModel(model.train()), copy.deepcopy(model)
    for _ in range(2):
        trainer(x, target), train_eagerly(twin.train(), x, target)
        assert_close(evaluator(x), twin.eval()(x))


@pytest.mark.parametrize("is_fetched", [False, True])
def test_a_new_layer_is_never_overwritten(is_fetched):
    (trainer, model, twin), inputs = trained_once(), batch()
    if is_fetched:
        model.state_dict()
    model.net[0], twin.net[0] = with_twin(nn.Linear(3, 2))
    for use in lambda: trainer(*inputs), trainer.copyWeightsToHost:
        with pytest.raises(poptorch.Error, match="has been replaced.*copyWeightsToDevice"):
            use()
        assert_same_state(model, twin)
    trainer.copyWeightsToDevice()
    assert_close(trainer(*inputs), train_eagerly(twin, *inputs))
    assert_same_state(model, twin)


def test_training_takes_up_new_buffers_and_equal_parameters():
    (trainer, model, twin), inputs = trained_once(), batch()
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    for value in 1.0, 2.0:
        for each in model, twin:
            each.net[1].running_mean = torch.full([2], value)
        trainer(*inputs), train_eagerly(twin, *inputs)
    assert_same_state(model, twin)


@pytest.mark.parametrize(("has_bias", "size", "message"), [(True, 2, "lost"), (False, 2, "gained"), (None, 5, "shape")])
def test_a_layer_of_another_form_is_refused(has_bias, size, message):
    model, x = Regression(nn.Linear(3, 2, bias=bool(has_bias))), torch.randn(4, 3)
    evaluator = inferenceModel(model)
    evaluator(x)
    model.net[0] = nn.Linear(3, size, bias=has_bias is False)
    with pytest.raises(poptorch.Error, match=message):
        evaluator.copyWeightsToDevice()
    trainingModel(model)(x, torch.randn(4, size))
    with pytest.raises(poptorch.Error, match=message):
        evaluator(x)
    evaluator.destroy()
    assert_close(evaluator(x), model(x))


def test_what_bypasses_the_lazy_copy_is_right_after_one():
    (trainer, model, twin), holder = trained_once(), torch.empty(0)
    weight, expected = model.net[0].weight, twin.net[0].weight.detach()
    holder.data, alias = weight, torch.Tensor(weight)
    trainer.copyWeightsToHostIfNeeded()
    assert_close([holder, alias, torch.as_tensor(weight, dtype=torch.double).float()], [expected] * 3)


def frozen_for_one_use(self, x):
    self.b.requires_grad_(False)
    y = self.b(self.a(x)) * (1 + self.b.weight.requires_grad)
    self.b.requires_grad_(True)
    return F.mse_loss(y, x)


def frozen_between_uses(self, x):
    y = self.b(x)
    self.b.weight.requires_grad = False
    y = self.b(self.a(y))
    self.b.weight.requires_grad = True
    return F.mse_loss(self.b(y), x)


def frozen_for_good(self, x):
    self.b.requires_grad_(False)
    return F.mse_loss(poptorch.for_loop(1, self.b, [self.a(x)])[0], x)


def moved_nowhere(self, x):
    self.a.to(x.device).float().cpu()
    self.b.to(x).weight.data = self.b.weight.data
    return F.mse_loss(self.b(self.a(x)), x)


@pytest.mark.parametrize("function", [frozen_for_one_use, frozen_between_uses, frozen_for_good, moved_nowhere])
def test_forward_may_freeze_and_move_layers(function):
    (model, twin), x = with_twin(Lambda(function, a=nn.Linear(3, 3), b=nn.Linear(3, 3))), torch.randn(4, 3)
    model.a.bias.grad = torch.ones(3)
    optimizer, eager = (torch.optim.SGD(each.parameters(), lr=0.1, weight_decay=0.5) for each in (model, twin))
    trainer = trainingModel(model, optimizer=optimizer)
    for _ in range(2):
        assert_close(trainer(x), train_eagerly(twin, x, optimizer=eager))
    assert_same_state(model, twin)
    assert all(each.requires_grad for each in model.parameters())


def test_a_double_module_may_move_to_its_input():
    model, twin = with_twin(Lambda(lambda self, x: F.mse_loss(self.to(x).a(x), x), a=nn.BatchNorm1d(3)).double())
    x = torch.randn(4, 3).double()
    assert_close(trainingModel(model)(x), train_eagerly(twin, x).float())
    assert_same_state(model, twin, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("is_on", "message"), [(False, "left with requires_grad=False"), (True, "too late")])
def test_a_flag_that_one_graph_cannot_follow_is_refused(is_on, message):
    def function(self, x):
        loss = F.mse_loss(self.a(x), x)
        self.a.bias.requires_grad_(is_on)
        return loss

    model = Lambda(function, a=nn.Linear(3, 3))
    model.a.bias.requires_grad_(not is_on)
    with pytest.raises(poptorch.Error, match=message):
        trainingModel(model)(torch.ones(4, 3))
    assert model.a.bias.requires_grad != is_on


def test_setting_data_rebinds_buffers_and_inputs():
    def function(self, x):
        previous, first = self.last.data, x.data
        self.last.data, self.older.data, x.data = x.clone(), previous, x * 2
        self.last.add_(1)
        return first - previous + self.older * x

    model, twin = with_twin(Lambda(function, last=torch.zeros(2), older=torch.zeros(2)))
    executor = inferenceModel(model)
    for x in torch.randn(3, 2):
        given, expected = x.clone(), x.clone()
        assert_close([executor(given), given], [twin(expected), expected])
    executor.copyWeightsToHost()
    assert_same_state(model, twin)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda self, x: setattr(self.count, "data", x.long()), "cannot become"),
        (lambda self, x: setattr(x, "data", x[:1]), "is given another type or shape"),
        (lambda self, x: setattr(self.count, "data", self.weight.data), "share memory"),
        (lambda self, x: setattr(self.weight, "data", x), "trained and also changed"),
        (lambda self, x: poptorch.cond(x[0] > 0, lambda: setattr(self.count, "data", x), [], list, []), "a branch"),
    ],
)
def test_data_that_cannot_be_set_is_refused(change, message):
    model = Lambda(lambda self, x: change(self, x), count=torch.zeros(2), weight=nn.Parameter(torch.ones(2)))
    with pytest.raises(poptorch.Error, match=message):
        trainingModel(model)(torch.ones(2))
