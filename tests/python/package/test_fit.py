"""The search for options under which a model fits."""

import copy

import pytest
import torch
from torch import nn

import poptorch


class Net(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))

    def forward(self, x, target=None):
        # The view builds the number of rows into the graph.
        y = self.layers(x.view(x.shape[0], -1))
        return y if target is None else nn.functional.mse_loss(y, target)


def trainer(net, options=None):
    return poptorch.trainingModel(net, options, torch.optim.SGD(net.parameters(), 0.1, momentum=0.9))


def on_one_tile():
    options = poptorch.Options()
    options._Popart.set("tiles_per_ipu", 1)
    return options


def assert_trains_as_eager(net, options, x):
    eager, model = copy.deepcopy(net), trainer(net, options)
    optimizer = torch.optim.SGD(eager.parameters(), 0.1, momentum=0.9)
    for _ in range(3):
        model(x, x)
        optimizer.zero_grad()
        eager(x, x).backward()
        optimizer.step()
    torch.testing.assert_close(dict(net.state_dict()), dict(eager.state_dict()))
    return model


def test_a_model_that_needs_several_ipus_trains_under_its_plan():
    net, x = Net(128, 6), torch.randn(16, 128)
    model = trainer(net, on_one_tile())
    plan = poptorch.fit(model, (x,), {"target": x})
    assert not model.isCompiled() and "2 IPUs" in str(plan).splitlines()[1] and "Runners-up" in str(plan)
    assert plan.micro_batch_size * plan.options.Training.gradient_accumulation == 16
    model.destroy()
    model = assert_trains_as_eager(net, plan.options.logCycleCount(True), x)
    assert model.cycleCount() == pytest.approx(plan.seconds * 1.325e9, rel=1e-6)


def test_inference_on_a_fixed_number_of_ipus():
    net, x = Net(256, 4), torch.randn(32, 256)
    plan = poptorch.fit(poptorch.inferenceModel(net, on_one_tile()), x, ipus=4)
    assert "4 IPUs" in str(plan) and plan.micro_batch_size * plan.options.device_iterations == 32
    torch.testing.assert_close(poptorch.inferenceModel(net, plan.options)(x), net(x))


def test_a_budget_on_the_cpu():
    net, x = Net(32, 8), torch.randn(4096, 32)
    model = trainer(net)
    plain = poptorch.fit(model, (x, x), max_memory=2**40)
    plan = poptorch.fit(model, (x, x), max_memory=plain.peak_bytes // 4)
    assert plain.micro_batch_size == 4096 > plan.micro_batch_size and plan.peak_bytes <= plain.peak_bytes // 4
    model.destroy()
    assert_trains_as_eager(net, plan.options, x)


def test_what_cannot_fit_is_an_error():
    x = torch.randn(4, 512)
    model = trainer(Net(512, 2), on_one_tile())
    with pytest.raises(poptorch.Error, match=r"(?s)nothing fits.*In the way is .*512,512"):
        poptorch.fit(model, (x, x))
    with pytest.raises(poptorch.Error, match="nothing fits in 1000 bytes"):
        poptorch.fit(trainer(Net(512, 2)), (x, x), max_memory=1000)
    with pytest.raises(TypeError, match="trainingModel"):
        poptorch.fit(Net(512, 2), (x, x))


class Scored(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Dropout(0.1), nn.Linear(256, 4))
        self.loss = loss

    def forward(self, x, labels, mask):
        logits = self.layers(x)
        return (logits, self.loss(logits, labels, mask)) if self.training else logits


def masked(logits, labels, mask):
    losses = nn.functional.cross_entropy(logits, labels, reduction="none")
    return poptorch.identity_loss((losses * mask).sum() / mask.sum(), "none")


@pytest.mark.parametrize(
    ("loss", "label", "is_cut"),
    [
        (lambda logits, labels, _: nn.functional.cross_entropy(logits, labels), 1, True),
        (lambda logits, labels, _: nn.functional.cross_entropy(logits, labels), -100, False),
        (lambda logits, labels, _: nn.functional.cross_entropy(logits, labels, reduction="sum"), 1, False),
        (masked, 1, False),
    ],
)
def test_a_batch_is_cut_only_if_the_loss_is_a_plain_mean(loss, label, is_cut):
    net, call = Scored(loss), (torch.randn(2048, 8), torch.tensor([label, 2] * 1024), torch.ones(2048))
    model = trainer(net)
    budget = poptorch.fit(model, call, max_memory=2**40).peak_bytes // 8
    if is_cut:
        plan = poptorch.fit(model, call, max_memory=budget)
        model.destroy()
        assert plan.micro_batch_size < 2048 == len(trainer(net, plan.options)(*call)[0])
    else:
        with pytest.raises(poptorch.Error, match="1 x 2048 rows"):
            poptorch.fit(model, call, max_memory=budget)


def test_rows_that_affect_each_other_stay_together():
    net, x = nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 8), nn.Softmax(0)), torch.randn(4096, 8)
    with pytest.raises(poptorch.Error, match="1 x 4096 rows"):
        poptorch.fit(poptorch.inferenceModel(net), x, max_memory=200_000)
    assert poptorch.fit(poptorch.inferenceModel(net[:2]), x, max_memory=1_000_000).micro_batch_size < 4096
