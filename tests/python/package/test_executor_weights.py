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
