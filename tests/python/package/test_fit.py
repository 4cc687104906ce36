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
    assert model.cycleCount() == pytest.approx(plan.seconds * 1.33e9, rel=1e-6)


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
