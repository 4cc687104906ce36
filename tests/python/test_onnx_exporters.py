"""What each of PyTorch's exporters writes: it runs as in ONNX Runtime, and trains as in PyTorch."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

EXPORTERS = {
    "dynamo": {"optimize": False},
    "dynamo-optimised": {"optimize": True},
    "script": {"dynamo": False},
    "script-opset-9": {"dynamo": False, "opset_version": 9, "keep_initializers_as_inputs": True},
    "script-unfolded": {"dynamo": False, "do_constant_folding": False},
    "script-training": {"dynamo": False, "do_constant_folding": False, "training": torch.onnx.TrainingMode.TRAINING},
}
STEPS, RATE = 3, 0.05


class Perceptron(nn.Module):
    """Has a layer that is applied twice, equal parameters, a scalar one, and a number equal to that."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.last = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 4, bias=False)
        self.norms = nn.ModuleList([nn.LayerNorm(8), nn.LayerNorm(8)])
        self.slopes = nn.ModuleList([nn.PReLU(8), nn.PReLU(8)])
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        x = F.gelu(self.first(x))
        for norm, slope in zip(self.norms, self.slopes, strict=True):
            x = slope(norm(self.twice(x)))
        x = F.silu(x) + F.leaky_relu(x) + F.elu(x) + F.softplus(x) + F.hardswish(x) + F.hardsigmoid(x) + x.clamp(min=0)
        return self.last(torch.where(x > 1, x.tanh(), x / 2.0)) / self.temperature


class Convolutional(nn.Module):
    """No batch norm follows a convolution directly, so that no exporter folds one away."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1), nn.ReLU6(), nn.BatchNorm2d(4, momentum=0.3), nn.MaxPool2d(3, 2, 1)
        )
        self.block = nn.Sequential(
            nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=2, bias=False), nn.Tanh(), nn.BatchNorm2d(4), nn.Sigmoid()
        )
        self.plain = nn.BatchNorm2d(4, affine=False)
        self.head = nn.Linear(12, 4)

    def forward(self, x):
        x = self.stem(F.pad(x, (1, 0, -1, 2), value=0.5))
        x = self.plain(x + self.block(x))
        left, right = F.avg_pool2d(x, 2).chunk(2, 1)
        pooled = torch.cat([F.adaptive_avg_pool2d(x, 1).view(x.size(0), -1), (left * right).flatten(1)], 1)
        return F.log_softmax(self.head(pooled), 1)


def write(model, x, exporter, folder):
    settings = EXPORTERS[exporter]
    is_dynamo = settings.get("dynamo", True)
    open_batch = {"dynamic_shapes": [{0: "batch"}]} if is_dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model, (x,), folder / "model.onnx", input_names=["x"], output_names=["y"], verbose=False,
            **settings, **open_batch,
        )  # fmt: skip


def in_onnx_runtime(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})[0]


def check_run(poptorch, folder, x):
    np.save(folder / "x.npy", x.numpy())
    poptorch("run", "model.onnx", "--input", "x.npy", "--output", "out.npz")
    with np.load(folder / "out.npz") as found:
        np.testing.assert_allclose(found["y"], in_onnx_runtime(folder / "model.onnx", x), rtol=1e-4, atol=1e-5)


def train_both(poptorch, folder, model, x, steps, rate):
    """Trains the file and the module on one batch, and returns the module's losses."""
    labels = torch.arange(len(x)) % 4
    np.save(folder / "x.npy", x.numpy())
    np.save(folder / "labels.npy", labels.numpy())
    poptorch(
        "train", "model.onnx", "--input", "x.npy", "--labels", "labels.npy", "--loss", "cross-entropy",
        "--optimizer", "sgd", "--lr", rate, "--batch-size", len(x), "--steps", steps, "--no-shuffle",
        "--log", "log.jsonl", "--save", "trained.onnx",
    )  # fmt: skip
    onnx.checker.check_model(folder / "trained.onnx", full_check=True)
    optimizer, losses = torch.optim.SGD(model.train().parameters(), lr=rate), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def saved_tensors(folder):
    initializers = onnx.load(folder / "trained.onnx").graph.initializer
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in initializers}


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(("module", "shape"), [(Perceptron, (6,)), (Convolutional, (2, 7, 7))])
def test_small_models(module, shape, exporter, poptorch, logged_losses, tmp_path):
    model, x = module().eval(), torch.randn(8, *shape)
    write(model, x[:3], exporter, tmp_path)
    check_run(poptorch, tmp_path, x)

    expected = train_both(poptorch, tmp_path, model, x, STEPS, RATE)
    np.testing.assert_allclose(logged_losses(), expected, rtol=1e-4)
    with torch.no_grad():
        found = in_onnx_runtime(tmp_path / "trained.onnx", x)
        np.testing.assert_allclose(found, model.eval()(x).numpy(), rtol=1e-3, atol=1e-4)
    saved = saved_tensors(tmp_path)
    for name, value in model.state_dict().items():
        if "running" in name:
            np.testing.assert_allclose(saved[name], value.numpy(), rtol=1e-4, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(("name", "exporter"), [("resnet18", "dynamo"), ("mobilenet_v2", "script-unfolded")])
def test_torchvision_models(name, exporter, poptorch, logged_losses, tmp_path):
    settings = {"dropout": 0.0} if name == "mobilenet_v2" else {}
    model, x = torchvision.models.get_model(name, num_classes=4, **settings).eval(), torch.randn(8, 3, 64, 64)
    write(model, x[:2], exporter, tmp_path)
    check_run(poptorch, tmp_path, x)
    expected = train_both(poptorch, tmp_path, model, x, 2, 1e-4)
    np.testing.assert_allclose(logged_losses(), expected, rtol=2e-3)


@pytest.mark.parametrize("exporter", ["dynamo", "script-training"])
def test_dropout_drops_in_training_mode_and_follows_the_seed(exporter, poptorch, logged_losses, tmp_path):
    model, x = nn.Sequential(nn.Linear(3, 16), nn.Dropout(0.5), nn.Linear(16, 4)).train(), torch.randn(8, 3)
    write(model, x, exporter, tmp_path)
    np.save(tmp_path / "x.npy", x.numpy())
    np.save(tmp_path / "labels.npy", np.arange(8) % 4)
    expected = model.eval()(x).detach().numpy()
    poptorch("run", "model.onnx", "--input", "x.npy", "--output", "out.npz")
    with np.load(tmp_path / "out.npz") as found:
        assert not np.allclose(found["y"], expected, atol=1e-3)

    def losses(seed):
        poptorch(
            "train", "model.onnx", "--input", "x.npy", "--labels", "labels.npy", "--loss", "cross-entropy",
            "--optimizer", "sgd", "--lr", 1e-30, "--batch-size", 8, "--steps", 3, "--no-shuffle", "--seed", seed,
            "--log", "log.jsonl", "--save", "trained.onnx",
        )  # fmt: skip
        return logged_losses()

    # The weights and the rows stay as they are, so only the mask can move the loss.
    first = losses(1)
    assert len(set(first)) == 3 and first == losses(1) and first != losses(2)
    onnx.checker.check_model(tmp_path / "trained.onnx", full_check=True)
    np.testing.assert_allclose(in_onnx_runtime(tmp_path / "trained.onnx", x), expected, rtol=1e-4, atol=1e-5)


def test_a_registered_buffer_is_not_trained(poptorch, tmp_path):
    class Centred(nn.Linear):
        def forward(self, x):
            return super().forward(x - self.centre)

    model, x = Centred(3, 4).eval(), torch.randn(4, 3)
    model.register_buffer("centre", torch.randn(3))
    write(model, x, "dynamo-optimised", tmp_path)
    train_both(poptorch, tmp_path, model, x, STEPS, RATE)
    saved = saved_tensors(tmp_path)
    np.testing.assert_array_equal(saved["centre"], model.centre.numpy())
    np.testing.assert_allclose(saved["weight"], model.weight.detach().numpy(), atol=1e-6)
