"""Files as exporters write them: where their tensors are, which of them train, and batch sizes that are built in."""

import copy
import json
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, external_data_helper, helper, numpy_helper
from torch import nn
from torch.nn import functional as F

SGD = "--optimizer sgd --lr 0.1 --momentum 0.9 --weight-decay 0.1"
TRAIN = "train model.onnx --input data.npz --labels labels --save trained.onnx --log log.jsonl --no-shuffle"
WORDS, WIDTH = 11, 8


def randoms(*shape):
    return torch.randn(shape).numpy()


def build(text, opset=18, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in initializers.items())
    return model


def trace(model, inputs, path, **settings):
    """Exports by TorchScript's exporter, which is quick."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model.eval(), tuple(inputs.values()), path, input_names=[*inputs], dynamo=False, **settings)


def losses_in_torch(model, inputs, labels, batch, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
    losses = []
    for *rows, wanted in [*zip(*(data.split(batch) for data in (*inputs.values(), labels)), strict=True)] * 2:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(*rows).flatten(0, -2), wanted.flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.fixture
def run(poptorch, tmp_path):
    """The first output of a file."""

    def first(inputs, *flags, model="model.onnx"):
        np.savez(tmp_path / "inputs.npz", **inputs)
        poptorch("run", model, "--input", "inputs.npz", "--output", "out.npz", *flags)
        return next(iter(np.load(tmp_path / "out.npz").values()))

    return first


@pytest.fixture
def inspect(poptorch, tmp_path):
    def report(model=None, *flags, status=0):
        if model is not None:
            onnx.save(model, tmp_path / "model.onnx")
        return json.loads(poptorch("inspect", "model.onnx", "--json", *flags, status=status).stdout)

    return report


@pytest.fixture
def follows_pytorch(poptorch, logged_losses, tmp_path):
    """Trains model.onnx for two epochs, and checks the losses and the saved file. Returns the warnings."""

    def check(model, inputs, labels, batch=3, flags=""):
        np.savez(tmp_path / "data.npz", labels=labels, **inputs)
        done = poptorch(*f"{TRAIN} {SGD} --epochs 2 --batch-size {batch} {flags}".split())
        model = copy.deepcopy(model)
        np.testing.assert_allclose(logged_losses(), losses_in_torch(model, inputs, labels, batch), rtol=2e-4)
        onnx.checker.check_model(tmp_path / "trained.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "trained.onnx")
        rows = session.get_inputs()[0].shape[0]
        first = {name: data[: rows if isinstance(rows, int) else 2] for name, data in inputs.items()}
        found = session.run(None, {name: data.numpy() for name, data in first.items()})[0]
        np.testing.assert_allclose(found, model.eval()(*first.values()).detach(), rtol=2e-3, atol=2e-4)
        return done.stderr

    return check


def into_constant_nodes(model):
    nodes = [helper.make_node("Constant", [], [each.name], value=each) for each in model.graph.initializer]
    nodes += model.graph.node
    del model.graph.initializer[:], model.graph.node[:]
    model.graph.node.extend(nodes)


def into_float_lists(model):
    for tensor in model.graph.initializer:
        tensor.float_data.extend(numpy_helper.to_array(tensor).ravel())
        tensor.ClearField("raw_data")


def sparse(value, name, flat):
    indices = np.flatnonzero(value) if flat else np.argwhere(value)
    parts = numpy_helper.from_array(value[value != 0], name), numpy_helper.from_array(indices)
    return helper.make_sparse_tensor(*parts, value.shape)


def into_sparse(model):
    for number, tensor in enumerate(model.graph.initializer):
        stored = sparse(numpy_helper.to_array(tensor), tensor.name, flat=number % 2)
        if number < 3:
            model.graph.sparse_initializer.append(stored)
        else:
            model.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], sparse_value=stored))
    del model.graph.initializer[:]


def external(**settings):
    return lambda model: external_data_helper.convert_model_to_external_data(model, size_threshold=0, **settings)


@pytest.mark.parametrize(
    "changes",
    [
        [],
        [into_constant_nodes],
        [into_float_lists],
        [external(location="weights.bin")],
        [external(all_tensors_to_one_file=False)],
        [into_constant_nodes, external(convert_attribute=True)],
    ],
    ids=["raw", "constants", "float lists", "one data file", "many data files", "external constants"],
)
def test_weights_train_wherever_they_are_stored(changes, follows_pytorch, tmp_path):
    model = nn.Sequential(nn.Linear(80, 90), nn.Tanh(), nn.Linear(90, WORDS))
    inputs, labels = {"x": torch.randn(6, 4, 80)}, torch.randint(WORDS, (6, 4))
    trace(model, inputs, tmp_path / "model.onnx", dynamic_axes={"x": {0: "batch"}})
    file = onnx.load(tmp_path / "model.onnx")
    for change in changes:
        change(file)
    onnx.save(file, tmp_path / "model.onnx")
    assert follows_pytorch(model, inputs, labels) == ""


def test_sparse_tensors_are_their_dense_values(run, tmp_path):
    values = {name: randoms(3, 4) * (randoms(3, 4) > 0) for name in "abcde"}
    model = build("g (float[3,4] x) => (float[3,4] y) { p = Mul(x, a)  y = Sum(p, b, c, d, e) }", **values)
    into_sparse(model)
    onnx.save(model, tmp_path / "model.onnx")
    x = randoms(3, 4)
    np.testing.assert_allclose(run({"x": x}), x * values.pop("a") + sum(values.values()), atol=1e-6)


def test_a_sparse_index_outside_the_shape_is_named(poptorch, tmp_path):
    model = build("g (float[2] x) => (float[2] y) { y = Mul(x, w) }")
    model.graph.sparse_initializer.append(sparse(np.float32([0, 0, 1]), "w", flat=True))
    model.graph.sparse_initializer[0].dims[0] = 2
    onnx.save(model, tmp_path / "model.onnx")
    assert "`w` has the index [2]" in poptorch("inspect", "model.onnx", status=1).stdout


def test_external_data_in_subgraphs(run, tmp_path):
    w, x = randoms(40, 40), randoms(1, 40)
    model = build("""g (float[1,40] x, bool c) => (float[1,40] y) {
        y = If(c) <then_branch = t () => (float[1,40] a) { a = MatMul(x, w) },
                   else_branch = e () => (float[1,40] b) { b = Neg(x) }> }""")
    model.graph.node[0].attribute[0].g.initializer.append(numpy_helper.from_array(w, "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="w.bin")
    assert (tmp_path / "w.bin").stat().st_size == w.nbytes
    np.testing.assert_allclose(run({"x": x, "c": np.array(True)}), x @ w, atol=1e-4)


def test_a_half_file_trains_as_float_does_and_stays_half(poptorch, logged_losses, tmp_path):
    model = nn.Sequential(nn.Linear(20, 30), nn.GELU(), nn.LayerNorm(30), nn.Linear(30, 500)).half()
    inputs, labels = {"x": torch.randn(64, 20).half()}, torch.randint(500, (64,))
    trace(model, inputs, tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", labels=labels, **inputs)
    poptorch(*f"{TRAIN} --epochs 2 --batch-size 16".split())
    model = model.float()
    expected = losses_in_torch(model, {"x": inputs["x"].float()}, labels, 16, torch.optim.AdamW(model.parameters()))
    np.testing.assert_allclose(logged_losses(), expected, rtol=2e-4)
    for saved in onnx.load(tmp_path / "trained.onnx").graph.initializer:
        assert saved.data_type == TensorProto.FLOAT16
        np.testing.assert_allclose(numpy_helper.to_array(saved), model.state_dict()[saved.name], atol=1e-3)


POSITIONS = np.arange(4, dtype=np.float32)[:, None] * np.float32([1, 0.1, 0.01, 0.001])
HALVES = np.full((4, 4), 0.5, np.float32)


@pytest.mark.parametrize(
    ("nodes", "fixed"),
    [
        ("y = Resize(h, , t)", np.float32([1, 1, 2])),
        ("r = Range(zero, t, one)  y = Add(h, r)", np.float32(4)),
        ("c = Greater(h, t)  y = Where(c, h, x)", randoms(4)),
        ("q = QuantizeLinear(h, t)  y = DequantizeLinear(q, t)", np.float32([0.1, 0.2, 0.3, 0.4])),
        ("y = Add(h, t)", np.triu(np.full((4, 4), -1e9, np.float32), 1)),
        ("y = Mul(h, t)", np.tril(np.ones((4, 4), np.float32))),
        ("y = Mul(h, t)", np.cos(POSITIONS)),
        ("y = Add(h, t)", np.sin(POSITIONS)),
        ("a = Mul(h, t)  y = Cos(a)", POSITIONS[1]),
        ("c = Cast <to = 9> (t)  y = Where(c, h, x)", HALVES),
        ("y = Pow(h, t)", HALVES),
    ],
)
def test_settings_masks_and_tables_are_not_trained(nodes, fixed, inspect):
    text = f"g (float[1,4,4] x) => (float[1,4,n] y) {{ h = MatMul(x, w)  {nodes} }}"
    report = inspect(build(text, w=randoms(4, 4), t=fixed, zero=np.float32(0), one=np.float32(1)))
    assert [weight["name"] for weight in report["weights"]] == ["w"]


def test_a_weight_that_is_also_compared_or_shapes_the_data_stays_one_weight(inspect):
    text = """g (float[4] x) => (float[n] y, int64[1] k) {
        h = Mul(x, w)  c = Greater(h, t)  m = Where(c, h, t)
        s = ReduceSum(m)  k = Cast <to = 7> (s)  y = Tile(m, k) }"""
    report = inspect(build(text, w=randoms(4), t=randoms(4)))
    assert [weight["name"] for weight in report["weights"]] == ["w", "t"]


class Language(nn.Module):
    """Attention that folds the batch into its heads and its positions, with a tied head, a mask and a class token."""

    def __init__(self):
        super().__init__()
        self.words, self.first = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.randn(1, 1, WIDTH))
        self.attention, self.norm = nn.MultiheadAttention(WIDTH, 2, batch_first=True), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.words.weight
        nn.init.normal_(self.words.weight, std=0.3)
        # The exporter's optimiser would drop a bias of zeros.
        nn.init.normal_(self.attention.out_proj.bias)

    def forward(self, ids, mask):
        x = torch.cat([self.first.expand(len(ids), -1, -1), self.words(ids)], 1)
        hidden = torch.cat([torch.zeros(len(ids), 1), (1 - mask.float()) * -1e4], 1)
        return self.head(self.norm(x + self.attention(x, x, x, key_padding_mask=hidden)[0]))[:, 1:]


def sentences(length):
    inputs = {"ids": torch.randint(WORDS, (7, length)), "mask": torch.randint(2, (7, length))}
    return inputs, torch.randint(WORDS, (7, length)).where(inputs["mask"].bool() | (torch.arange(length) == 0), -100)


@pytest.mark.parametrize(
    ("exporter", "rows", "length"),
    [("folded", 1, 5), ("folded", 2, WORDS), ("unfolded", 4, 4), ("dynamo", 1, WORDS), ("dynamo", 2, 5)],
)
def test_a_language_model_of_fixed_batch_trains_on_any(exporter, rows, length, follows_pytorch, run, tmp_path):
    model, (inputs, labels) = Language().eval(), sentences(length)
    example = {name: data[:rows] for name, data in inputs.items()}
    if exporter == "dynamo":
        torch.onnx.export(model, (*example.values(),), tmp_path / "model.onnx", optimize=rows == 1, verbose=False)
    else:
        trace(model, example, tmp_path / "model.onnx", do_constant_folding=exporter == "folded")
    np.testing.assert_allclose(run(inputs, "--batch-size", 3), model(*inputs.values()).detach(), atol=1e-5)
    said = follows_pytorch(model, inputs, labels)
    assert ("trained as one again" in said) == (exporter == "folded")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 4, batch_first=True, bidirectional=True), nn.Linear(8, WORDS)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


@pytest.mark.parametrize("rows", [1, 2])
def test_a_recurrent_model_of_fixed_batch_trains_on_any(rows, follows_pytorch, tmp_path):
    model, x = Tagger(), torch.randn(7, 4, 3)
    trace(model, {"x": x[:rows]}, tmp_path / "model.onnx")
    follows_pytorch(model, {"x": x}, torch.randint(WORDS, (7, 4)))


def test_a_duplicated_embedding_draws_a_warning(inspect):
    text = "g (int64[n] x) => (float[n,5] y) { h = Gather(words, x)  y = Gemm <transB = 1> (h, head) }"
    words = randoms(5, 3)
    assert any("trained apart (`words`)" in said for said in inspect(build(text, words=words, head=words))["warnings"])


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.offsets = function, nn.Parameter(torch.zeros(2, 1, 1))

    def forward(self, x):
        return self.function(x, self.offsets)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, _: x.softmax(0), "combines the rows"),
        (lambda x, _: x.reshape(6, 4).cumsum(0), "combines the rows"),
        (lambda x, _: x.flip(0), "combines the rows"),
        (lambda x, _: x[1:], "combines the rows"),
        (lambda x, _: x[[1, 0]], "combines the rows"),
        (lambda x, _: x.reshape(-1)[[13, 1]], "combines the rows"),
        (lambda x, _: x.flatten(1) @ x.flatten(1).T, "combines the rows"),
        (lambda x, _: x.reshape(3, 2, 4), "built into its reshape `/Reshape`"),
        (lambda x, offsets: x + offsets, "built into its add"),
        (lambda x, _: x.transpose(0, 1).reshape(6, 4), "interleaves the rows"),
        (lambda x, _: x + torch.randn(2, 3, 4), "random numbers"),
    ],
)
def test_a_batch_that_cannot_be_lifted_is_refused(function, reason, poptorch, inspect, tmp_path):
    trace(Apply(function), {"x": torch.randn(2, 3, 4)}, tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", randoms(5, 3, 4))
    assert reason in poptorch("run", "model.onnx", "--input", "x.npy", "--output", "out.npz", status=1).stderr
    assert any(found["to"] == "batch" and reason in found["message"] for found in inspect()["obstacles"])


def test_a_size_built_into_an_open_batch_is_named_and_lifted(poptorch, inspect, run, tmp_path):
    text = "g (float[n,2,3] x) => (float[n,6] y) { [flat] y = Reshape(x, sizes) }"
    (found,) = (each for each in inspect(build(text, sizes=np.int64([4, 6])))["obstacles"] if each["to"] == "batch")
    assert "`flat`" in found["message"] and "--exported-batch 4" in found["message"]
    x = randoms(7, 2, 3)
    np.testing.assert_array_equal(run({"x": x}, "--exported-batch", 4), x.reshape(7, 6))
    said = poptorch("run", "model.onnx", "--input", "inputs.npz", "--output", "out.npz", status=1).stderr
    assert "`flat`" in said and "--exported-batch" in said


def test_weights_that_no_gradient_reaches_draw_a_warning(poptorch, inspect, tmp_path):
    text = """g (float[n,3] x) => (float[n,3] y) {
        h = MatMul(x, w)  g = MatMul(x, gate)  c = Greater(g, x)  y = Where(c, h, x) }"""
    report = inspect(build(text, w=randoms(3, 3), gate=randoms(3, 3)))
    assert report["can_train"] and "no gradient reaches `gate`" in report["warnings"][0]
    np.savez(tmp_path / "data.npz", x=randoms(4, 3), labels=np.arange(4) % 3)
    assert "does not depend on `gate`" in poptorch(*TRAIN.split()).stderr


def test_inspect_describes_a_model(inspect, tmp_path):
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 2))
    trace(model, {"x": torch.randn(2, 3)}, tmp_path / "model.onnx", dynamic_axes={"x": {0: "n"}}, opset_version=17)
    report = inspect()
    assert (report["can_run"], report["can_train"], report["obstacles"]) == (True, True, [])
    assert report["opsets"] == {"ai.onnx": 17} and report["ops"]["Gemm"] == 2
    assert report["inputs"] == [{"name": "x", "dtype": "f32", "shape": ["n", 3]}]
    assert {each["name"]: each["bytes"] for each in report["weights"]} == {
        name: weight.nbytes for name, weight in model.named_parameters()
    }
    assert sorted(each["name"] for each in report["buffers"]) == ["1.running_mean", "1.running_var"]


def test_inspect_lists_every_obstacle_as_harmless_text(poptorch, inspect, tmp_path):
    text = "g (float[n,40] x) => (float[n,40] y) { a = MatMul(x, w)  b = Odd(a)  y = Relu <speed = 1> (b) }"
    model = build(text, w=randoms(40, 40))
    model.graph.node[1].op_type = model.graph.node[0].input[1] = model.graph.initializer[0].name = "\x1b[2J\nruns  yes"
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="gone.bin")
    (tmp_path / "gone.bin").unlink()
    report = inspect(status=1)
    assert report["can_run"] is False and report["parameters"] == 1600
    for found, expected in zip(report["obstacles"], ["gone.bin", "[2J", "`speed`"], strict=True):
        assert found["to"] == "run" and expected in found["message"]
    table = poptorch("inspect", "model.onnx", status=1).stdout
    assert "\x1b" not in table and "\nruns  yes" not in table and r"\u{1b}[2J\nruns  yes" in table
