"""What the exporters record of a module, or fail to: training follows PyTorch, or warns."""

import json
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper, parser
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F


@pytest.fixture
def write(tmp_path):
    def export(module, x, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(module.eval(), (x,), tmp_path / "model.onnx", input_names=["x"], verbose=False, **options)

    return export


@pytest.fixture
def train(poptorch, tmp_path):
    """Trains model.onnx and the module alike, and returns the warnings and the saved weights."""

    def both(module, x):
        y = torch.randn_like(module(x))
        np.savez(tmp_path / "data.npz", x=x, y=y)
        flags = f"--loss mse --optimizer sgd --lr 0.1 --batch-size {len(x)} --steps 3 --no-shuffle --threads 1"
        done = poptorch(*f"train model.onnx --input data.npz --labels y --save w.safetensors {flags}".split())
        optimizer = torch.optim.SGD(module.train().parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            F.mse_loss(module(x), y).backward()
            optimizer.step()
        return done.stderr, load_file(tmp_path / "w.safetensors")

    return both


@pytest.fixture
def build(tmp_path):
    def save(text, **tensors):
        model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')
        model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in tensors.items())
        onnx.save(model, tmp_path / "model.onnx")

    return save


def randoms(*shape):
    return torch.rand(shape).numpy() + np.float32(0.5)


class Normalised(nn.Module):
    """Has the formula of a batch norm, and is none."""

    def __init__(self):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(4))
        self.register_buffer("m", torch.randn(4))
        self.register_buffer("v", torch.rand(4) + 1)

    def forward(self, x):
        return (x - self.m) / torch.sqrt(self.v + 1e-5) * self.gain + self.shift


class MaskedWords(nn.Module):
    """Is tied as BERT is, with a second name for the output layer's bias that nothing reads."""

    def __init__(self):
        super().__init__()
        self.words, self.norm, self.head = nn.Embedding(7, 4, padding_idx=2), Normalised(), nn.Module()
        self.head.dense, self.head.decoder = nn.Linear(4, 4), nn.Linear(4, 7)
        self.head.decoder.weight, self.head.bias = self.words.weight, self.head.decoder.bias

    def forward(self, x):
        return self.head.decoder(self.head.dense(self.norm(self.words(x))))


def test_padding_ties_and_fixed_statistics_are_honoured(write, train, poptorch, tmp_path):
    module, x = MaskedWords(), torch.tensor([2, 0, 5, 2, 6, 1])
    write(module, x[:3], optimize=False, output_names=["y"])
    said, saved = train(module, x)
    assert said == ""
    torch.testing.assert_close(saved, dict(module.state_dict()))

    published = {name: value for name, value in module.state_dict().items() if "decoder" not in name}
    save_file(published, tmp_path / "published.safetensors")
    poptorch("export", "model.onnx", "--weights", "published.safetensors", "--output", "out.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "out.onnx").run(None, {"x": x[:3].numpy()})
    np.testing.assert_allclose(found, module(x[:3]).detach(), atol=1e-5)


@pytest.mark.parametrize(("shape", "warning"), [((3,), "trained as a batch norm"), ((1, 3), "trained as written")])
def test_a_batch_norms_formula_draws_a_warning_where_nothing_is_recorded(shape, warning, build, poptorch):
    text = """g (float[n,3] x) => (float[n,3] y) { e = Constant<value = float {0.001}>()
        d = Sub(x, m)  a = Add(v, e)  s = Sqrt(a)  q = Div(d, s)  o = Mul(q, weight)  y = Add(o, bias) }"""
    build(text, **{name: randoms(*shape) for name in ["m", "v", "weight", "bias"]})
    (said,) = json.loads(poptorch("inspect", "model.onnx", "--json").stdout)["warnings"]
    assert warning in said and "(`m`, `v`)" in said


def test_a_folded_batch_norm_is_not_tied_to_its_layer(write, poptorch, tmp_path):
    layers = [nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.InstanceNorm1d(2, track_running_stats=True)]
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(6, 2), nn.BatchNorm1d(2))
    write(module, torch.zeros(2, 2, 3))
    absent, altered = poptorch("export", "model.onnx", "--output", "out.safetensors").stderr.split("warning")[1:]
    saved = load_file(tmp_path / "out.safetensors")
    for layer, norm in ["01", "45"]:
        assert f"`{layer}.weight`" in altered and f"{layer}.weight" in saved
        assert all(f"`{norm}.{leaf}`" in absent and f"{norm}.{leaf}" not in saved for leaf in ["weight", "bias"])

    def load(name, status):
        save_file({name: module.state_dict()[name]}, tmp_path / "one.safetensors")
        flags = ["--weights", "one.safetensors", "--partial-weights", "--output", "out.onnx"]
        return poptorch("export", "model.onnx", *flags, status=status).stderr

    assert "`1.bias` is not in the model" in load("1.bias", 1)
    assert "folded a batch norm into `0.weight`" in load("0.weight", 0)
    assert "running statistics, which are not updated (`2`)" in poptorch("inspect", "model.onnx").stdout


class Bounded(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)
        values = {"power": [1.5, 2.0], "root": [3.0], "bound": 0.1, "threshold": [0.2]}
        for name, value in values.items():
            setattr(self, name, nn.Parameter(torch.tensor(value)))

    def forward(self, x):
        x = self.layer(x)
        return (x.abs() + 1).pow(self.power).pow(1 / self.root) + x.clamp(max=self.bound) * (x > self.threshold) ** 1.0


@pytest.mark.parametrize("folds", [False, True])
def test_exponents_and_bounds_of_a_traced_module_train_or_draw_a_warning(folds, write, train):
    module, x = Bounded(), torch.randn(8, 3)
    write(module, x, dynamo=False, do_constant_folding=folds)
    said, saved = train(module, x)
    if folds:
        assert "may be parameters, and are not trained (`onnx::Clip_" in said
    else:
        torch.testing.assert_close(saved, dict(module.state_dict()))


def test_a_batch_norm_that_onnx_runtime_folded_draws_a_warning(write, poptorch, tmp_path):
    write(
        nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)),
        torch.zeros(1, 2, 3, 3),
        dynamo=False,
        do_constant_folding=False,
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "folded.onnx")
    onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    assert "trains without them (`ConvBnFusion_W_" in poptorch("inspect", "folded.onnx").stdout


def test_an_array_for_an_initializer_draws_a_warning(build, poptorch, tmp_path):
    build("g (float[n,3] x, float[3,4] w) => (float[n,4] y) { y = MatMul(x, w) }", w=randoms(3, 4))
    np.savez(tmp_path / "in.npz", x=randoms(2, 3), w=randoms(3, 4))
    said = poptorch("run", "model.onnx", "--input", "in.npz", "--output", "out.npz").stderr
    assert "array `w` of `in.npz` is not used" in said


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("rows", "function", "reason"),
    [
        (1, lambda x: x - x[:1], "`/Slice` may tell the rows apart"),
        (1, lambda x: x - x[-1:], "`/Slice` may tell the rows apart"),
        (1, lambda x: x[:, 0].tril(), "`/Trilu` may tell the rows apart"),
        (1, lambda x: x.tril()[:, :1], None),
        (4, lambda x: x.transpose(0, 1).contiguous().view(len(x), 4, 4), "`/Reshape` leaves in doubt"),
    ],
)
def test_a_batch_whose_size_hides_its_use_is_not_lifted(rows, function, reason, write, poptorch, tmp_path):
    x = torch.randn(7, 4, 4)
    write(Function(function), x[:rows], dynamo=False, output_names=["y"])
    np.save(tmp_path / "x.npy", x)
    command = ["run", "model.onnx", "--input", "x.npy", "--output", "out.npz", "--batch-size", 7]
    done = poptorch(*command, status=int(bool(reason)))
    if reason:
        assert reason in done.stderr
    else:
        np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], function(x))


def test_a_reshape_that_runs_the_rows_together_is_named(build, poptorch, logged_losses, tmp_path):
    x, w, labels = randoms(6, 3), randoms(3, 4), np.arange(6) % 4
    build("g (float[n,3] x) => (float[n,4] y) { h = MatMul(x, w)  [flat] y = Reshape(h, s) }", w=w, s=np.int64([1, -1]))
    np.savez(tmp_path / "data.npz", x=x, labels=labels)
    command = [
        "train",
        "model.onnx",
        "--input",
        "data.npz",
        "--labels",
        "labels",
        "--save",
        "o.onnx",
        "--log",
        "log.jsonl",
    ]
    for said in [poptorch(*command, status=1).stderr, poptorch("inspect", "model.onnx").stdout]:
        assert "`flat`" in said and "--exported-batch 1" in said
    poptorch(*command, "--exported-batch", 1, "--batch-size", 6)
    np.testing.assert_allclose(logged_losses(), [F.cross_entropy(torch.tensor(x @ w), torch.tensor(labels))], 1e-5)


def test_an_lstm_is_exported_with_its_batch_open(write, poptorch, tmp_path):
    module, x = nn.LSTM(3, 4, batch_first=True), torch.randn(5, 2, 3)
    write(module, x[:3], optimize=False, dynamic_shapes=[{0: "batch"}])
    poptorch("export", "model.onnx", "--output", "out.onnx")
    found = onnxruntime.InferenceSession(tmp_path / "out.onnx").run(None, {"x": x.numpy()})[0]
    np.testing.assert_allclose(found, module(x)[0].detach(), atol=1e-5)


def test_a_declared_size_of_0_is_exported(build, poptorch, tmp_path):
    build("g (float[2,0] x) => (float[2,3] y) { y = MatMul(x, w) }", w=randoms(0, 3))
    poptorch("export", "model.onnx", "--output", "out.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "out.onnx").run(None, {"x": randoms(2, 0)})
    np.testing.assert_array_equal(found, torch.ones(2, 0) @ torch.ones(0, 3))
