"""`poptorch export` against ONNX Runtime, and weights as safetensors files against PyTorch."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import parser
from safetensors.torch import load_file, save_file
from torch import nn


def runtime(path):
    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path)


def initializers(path):
    return {tensor.name for tensor in onnx.load(path).graph.initializer}


# Each is a body for `x` [batch, 4, length, 6] and `y` of this rank, with an opset and an op that the export must have.
GRAPHS = {
    "conv": (
        4,
        18,
        "Conv",
        """w = Constant<value = float[1,4,2,2] {1,2,3,4,5,6,7,8,-1,-2,-3,-4,-5,-6,-7,-8}>()
        y = Conv<auto_pad = "SAME_LOWER", strides = [2,2]>(x, w)""",
    ),
    "overhanging pool": (4, 22, "MaxPool", "y = MaxPool<kernel_shape=[2,2], strides=[3,3], ceil_mode=1>(x)"),
    "old softmax": (4, 11, "Softmax", "y = Softmax<axis = 3>(x)"),
    "split": (4, 13, "Split", "a, b = Split<axis = 1>(x) y = Sub(a, b)"),
    "resize": (
        4,
        19,
        "Resize",
        's = Constant<value = float[4] {1,1,1.5,2}>() y = Resize<mode = "linear">(x, "", s)',
    ),
    "shape arithmetic": (
        2,
        18,
        "Reshape",
        """n = Shape<end = 1>(x) rest = Constant<value = int64[1] {-1}>()
        s = Concat<axis = 0>(n, rest) y = Reshape(x, s)""",
    ),
    "attention": (4, 23, "Softmax", "y = Attention<is_causal = 1>(x, x, x)"),
    "attention that is fused on import": (
        4,
        18,
        "Softmax",
        """k = Transpose<perm = [0,1,3,2]>(x) two = Constant<value = float {2}>() products = MatMul(x, k)
        scores = Div(products, two) p = Softmax(scores) y = MatMul(p, x)""",
    ),
    "sequence": (
        4,
        18,
        "Slice",
        "at = Constant<value = int64 {1}>() parts = SplitToSequence<axis = 1>(x) y = SequenceAt(parts, at)",
    ),
    "top k": (4, 18, "TopK", "k = Constant<value = int64[1] {2}>() y, at = TopK(x, k)"),
    "einsum": (3, 18, "Einsum", 'y = Einsum<equation = "bhid,bhjd->bij">(x, x)'),
}
NEED_SHAPES = {"attention", "sequence"}


@pytest.mark.parametrize("case", GRAPHS)
def test_a_graph_keeps_its_results_at_any_size(case, poptorch, tmp_path):
    rank, opset, op, body = GRAPHS[case]
    signature = f"(float[batch,4,length,6] x) => (float[{','.join('?' * rank)}] y)"
    text = f'<ir_version: 10, opset_import: ["": {opset}]> g {signature} {{ {body} }}'
    onnx.save(parser.parse_model(text), tmp_path / "model.onnx")
    done = poptorch("export", "model.onnx", "--output", "out.onnx", status=int(case in NEED_SHAPES))
    sizes = [(1, 5), (3, 9)]
    if case in NEED_SHAPES:
        assert "only for fixed shapes" in done.stderr and "--shape" in done.stderr
        assert not (tmp_path / "out.onnx").exists()
        poptorch("export", "model.onnx", "--output", "out.onnx", "--shape", "x=3,4,9,6")
        sizes = sizes[1:]
    assert op in {node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node}
    for batch, length in sizes:
        inputs = {"x": np.random.default_rng(0).standard_normal((batch, 4, length, 6), np.float32)}
        expected = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)[0]
        found = runtime(tmp_path / "out.onnx").run(None, inputs)[0]
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, strict=True)


def test_loops_branches_and_random_ops_run(poptorch, tmp_path):
    text = """<ir_version: 10, opset_import: ["": 18]> g (float[3] x, bool up) => (float[3] y, float[500] noise) {
        trips = Constant<value = int64 {40}>()
        noise = RandomNormal<shape = [500], mean = 3.0, scale = 0.5>()
        total = Loop(trips, "", x) <body = b (int64 i, bool go, float[3] v) => (bool on, float[3] w) {
            on = Identity(go) t = Tanh(v) w = Add(t, x) }>
        y = If(up) <then_branch = a () => (float[3] p) { p = Exp(total) },
                    else_branch = c () => (float[3] q) { q = Neg(total) }>
    }"""
    onnx.save(parser.parse_model(text), tmp_path / "model.onnx")
    poptorch("export", "model.onnx", "--output", "out.onnx")
    assert {"Loop", "If"} <= {node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node}
    for up in [False, True]:
        inputs = {"x": np.float32([-1, 0.1, 2]), "up": np.array(up)}
        y, noise = runtime(tmp_path / "out.onnx").run(None, inputs)
        np.testing.assert_allclose(y, onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["y"], inputs)[0], 1e-5)
        assert abs(noise.mean() - 3) < 0.25 and 0.3 < noise.std() < 0.7


def test_the_demo_saves_a_model_that_runs_the_same_elsewhere(poptorch, tmp_path):
    poptorch("demo", "--save", "digits.onnx")
    assert {"conv1.weight", "norm2.running_var", "head.bias"} <= initializers(tmp_path / "digits.onnx")
    for rows in [1, 5]:
        image = np.random.default_rng(rows).random((rows, 1, 8, 8), np.float32)
        np.save(tmp_path / "x.npy", image)
        poptorch("run", "digits.onnx", "--input", "x.npy", "--output", "out.npz")
        found = runtime(tmp_path / "digits.onnx").run(["logits"], {"image": image})[0]
        np.testing.assert_allclose(found, np.load(tmp_path / "out.npz")["logits"], atol=1e-4)


class Tied(nn.Module):
    """Has a tied weight, a batch norm, a buffer of integers, and a buffer that its `state_dict` leaves out."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(7, 4), nn.BatchNorm1d(4), nn.Linear(4, 7)
        self.head.weight = self.embed.weight
        self.register_buffer("order", torch.randperm(7))
        self.register_buffer("shift", torch.linspace(0, 1, 4), persistent=False)
        nn.init.normal_(self.norm.running_mean)

    def forward(self, x):
        return self.head(self.norm(self.embed(self.order[x]) + self.shift))


def test_weights_pass_both_ways_between_pytorch_and_the_command(poptorch, export, tmp_path):
    x = torch.randint(7, (8,))
    export(Tied().eval(), x)
    np.savez(tmp_path / "data.npz", x=x, labels=(x + 1) % 7)

    def assert_runs_as(module, model, *flags):
        done = poptorch("run", model, "--input", "data.npz", "--output", "out.npz", *flags)
        np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], module.eval()(x).detach(), atol=1e-5)
        return done.stderr

    # As Hugging Face writes them: one name of a tied pair, another float type, and a wrapper's prefix.
    other = Tied()
    entries = {name: value for name, value in other.state_dict().items() if name != "head.weight"}
    entries = {name: value.double() if value.is_floating_point() else value for name, value in entries.items()}
    save_file(entries, tmp_path / "plain.safetensors")
    assert assert_runs_as(other, "model.onnx", "--weights", "plain.safetensors") == ""
    save_file({f"net.{name}": value for name, value in entries.items()} | {"spare": x}, tmp_path / "net.safetensors")
    warnings = assert_runs_as(other, "model.onnx", "--weights", "net.safetensors")
    assert "`net.*` are read as `*`" in warnings and "`spare` is not in the model" in warnings

    for flags in [(), ("--keep-nodes",)]:
        poptorch("export", "model.onnx", "--weights", "plain.safetensors", "--output", "new.onnx", *flags)
        assert {"norm.running_mean", "head.bias"} <= initializers(tmp_path / "new.onnx")
        for rows in [1, 8]:
            found = runtime(tmp_path / "new.onnx").run(None, {"x": x[:rows].numpy()})[0]
            np.testing.assert_allclose(found, other(x[:rows]).detach(), atol=1e-5)

    training = ["model.onnx", "--input", "data.npz", "--labels", "labels", "--steps", 3, "--batch-size", 8]
    poptorch("train", *training, "--save", "trained.onnx", "--save-weights", "trained.safetensors")
    poptorch("train", *training, "--save", "alone.safetensors")
    poptorch("export", "model.onnx", "--weights", "alone.safetensors", "--output", "again.safetensors")
    for name in ["trained", "alone", "again"]:
        trained = Tied()
        trained.load_state_dict(load_file(tmp_path / f"{name}.safetensors"))
        assert_runs_as(trained, "trained.onnx")

    del entries["head.bias"]
    save_file(entries, tmp_path / "short.safetensors")
    save_file(entries | {"norm.bias": torch.zeros(5), "extra": x}, tmp_path / "wrong.safetensors")
    run = ["run", "model.onnx", "--input", "data.npz", "--output", "none.npz", "--weights"]
    error = poptorch(*run, "wrong.safetensors", status=1).stderr
    for line in ["`head.bias` is missing", "`extra` is not in the model", "`norm.bias` is f32[5] but the model holds"]:
        assert line in error
    poptorch(*run, "short.safetensors", status=1)
    poptorch(*run, "wrong.safetensors", "--partial-weights", status=1)
    assert not (tmp_path / "none.npz").exists()
    assert "`head.bias` is missing" in poptorch(*run, "short.safetensors", "--partial-weights").stderr


def test_weights_that_the_exporter_folded_away_are_not_loaded_in_part(poptorch, tmp_path):
    module = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)).eval()
    torch.onnx.export(module, (torch.zeros(1, 2, 3),), tmp_path / "model.onnx", verbose=False)
    save_file(module.state_dict(), tmp_path / "w.safetensors")
    error = poptorch("export", "model.onnx", "--weights", "w.safetensors", "--output", "out.onnx", status=1).stderr
    assert "`1.running_mean` is not in the model" in error and "optimize=False" in error
    assert "`1.running_var`" in poptorch("export", "model.onnx", "--output", "out.safetensors").stderr
