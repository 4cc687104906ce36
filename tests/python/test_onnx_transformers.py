"""Attention, norms, ONNX Runtime's fused ops, and the fusing of layers that an exporter took apart."""

import copy
import json
import math
import warnings
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from huggingface_hub import hf_hub_download
from model_zoo import sentence
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn import functional as F

LAYERS = ("attention", "batch_norm", "gelu", "gelu_tanh", "layer_norm", "rms_norm", "softmax")
ONE_HEAD = {"num_heads": 1, "kv_num_heads": 1}
random = np.random.default_rng(0)


def f(*shape):
    return random.standard_normal(shape).astype(np.float32)


def i32(values):
    return np.array(values, np.int32)


def sizes(value):
    return [None, *value.shape[1:]] if value.ndim == 3 else value.shape


def model_of(op, inputs, outputs, opset, attributes):
    """One node, whose inputs of 3 axes have an open first one. `outputs` has a 1 for each that is read."""
    domain, _, op = op.rpartition(".")
    feed = {f"x{at}": value for at, value in enumerate(inputs) if value is not None}
    names = [f"y{at}" if is_read == "1" else "" for at, is_read in enumerate(outputs)]
    operands = [f"x{at}" if value is not None else "" for at, value in enumerate(inputs)]
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), sizes(value))
        for name, value in feed.items()
    ]
    node = helper.make_node(op, operands, names, domain=domain, **attributes)
    results = [onnx.ValueInfoProto(name=name) for name in names if name]
    if op == "MultiHeadAttention":
        # ONNX Runtime cannot infer the type of the scores.
        results[-1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    graph = helper.make_graph([node], op, declared, results)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def by_onnx_runtime(model, feed):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)


@pytest.fixture
def run(poptorch, tmp_path):
    def outputs(model, feed, status=0):
        onnx.save(model, tmp_path / "model.onnx")
        np.savez(tmp_path / "in.npz", **feed)
        done = poptorch("run", "model.onnx", "--input", "in.npz", "--output", "out.npz", status=status)
        if status:
            return done.stderr
        with np.load(tmp_path / "out.npz") as saved:
            return [saved[output.name] for output in model.graph.output]

    return outputs


def assert_close(found, expected, tolerance=2e-5):
    for value, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(value, wanted, rtol=tolerance, atol=tolerance, strict=True)


def row(op, inputs, outputs="1", opset=17, **attributes):
    return pytest.param(op, inputs, outputs, opset, attributes, id=op.rpartition(".")[2])


def ms(op, *arguments, **attributes):
    return row(f"com.microsoft.{op}", *arguments, **attributes)


def attention_rows():
    words = i32([[1, 1, 1, 0, 1], [0, 1, 1, 1, 0]])
    masks = [None, words, i32([5, 2]), i32([5, 4, 0, 2]), i32(f(2, 3, 5) > -1)]
    for mask, causal in product(masks, [0, 1]):
        inputs = [f(2, 3, 6), f(6, 24), f(24), mask, f(2, 2, 2, 2, 4)]
        yield ms("Attention", inputs, "11", num_heads=2, unidirectional=causal)
    yield ms("Attention", [f(2, 5, 6), f(6, 20), f(20), words], num_heads=2, qkv_hidden_sizes=[4, 4, 12], scale=0.3)
    yield ms("Attention", [f(2, 5, 6), f(6, 12), f(12), words, None, f(1, 2, 5, 5)], num_heads=2)
    for mask, causal in product([None, words, i32([5, 2])], [0, 1]):
        inputs = [f(2, 3, 8), f(2, 3, 8), f(2, 3, 8), f(24), mask, f(2, 1, 3, 5), f(2, 2, 2, 4), f(2, 2, 2, 4)]
        yield ms("MultiHeadAttention", inputs, "111", num_heads=2, unidirectional=causal, mask_filter_value=-3.0)
    yield ms("MultiHeadAttention", [f(2, 3, 8), f(2, 5, 8), f(2, 5, 6), f(22), words], num_heads=2)
    yield ms("MultiHeadAttention", [f(2, 3, 8), f(2, 2, 5, 4), f(2, 2, 5, 4), f(24)], num_heads=2)
    yield ms("MultiHeadAttention", [f(2, 3, 8), f(2, 3, 8), f(2, 3, 8), None, None, f(1, 2, 3, 3)], "1111", num_heads=2)


def grouped_rows():
    def grouped(length, room, totals, packed=False, more=(), **attributes):
        batch = len(totals)
        new = [f(batch, length, 128), None, None] if packed else [f(batch, length, width) for width in (64, 32, 32)]
        past = [f(batch, 2, room, 16), f(batch, 2, room, 16)] if room is not None else [None, None]
        inputs = [*new, *past, i32(totals) - 1, i32(max(totals)), *more]
        return ms("GroupQueryAttention", inputs, "111", num_heads=4, kv_num_heads=2, **attributes)

    angles = [f(9, 8), f(9, 8)]
    yield grouped(4, None, [4, 4])
    yield grouped(4, 0, [4, 2], packed=True, softcap=1.5, scale=0.4)
    yield grouped(1, 5, [6, 3], more=angles, do_rotary=1)
    yield grouped(1, 8, [6, 3], more=angles, do_rotary=1, rotary_interleaved=1, local_window_size=2)
    yield grouped(3, 4, [7], more=angles, do_rotary=1, local_window_size=3, packed=True)
    yield grouped(3, 4, [7], more=[*angles, np.array([[1, 5, 2]])], do_rotary=1)
    yield grouped(3, 0, [3], more=[*angles, np.array([[2, 3, 4]])], do_rotary=1)
    yield grouped(4, 6, [4], more=[None, None, None, f(1, 4, 4, 4), f(4)])
    yield grouped(1, 5, [6, 3], smooth_softmax=1)
    yield grouped(3, 0, [3, 3], causal=0)


def other_rows():
    for opset, op, axis in product([11, 13], ["Softmax", "LogSoftmax"], [{}, {"axis": 0}, {"axis": -2}]):
        yield row(op, [f(2, 3, 4)], opset=opset, **axis)
    yield row("LayerNormalization", [f(2, 3, 4), f(3, 4), f(3, 4)], "111", opset=11, axis=1)
    yield row("LayerNormalization", [f(2, 3, 4) + 30, f(4)], "101")
    yield row("SimplifiedLayerNormalization", [f(2, 3, 4), f(4)], "11", opset=14, epsilon=0.1)
    yield ms("SkipLayerNormalization", [f(2, 3, 4), f(1, 3, 4), f(4), f(4), f(4)], "1001")
    yield ms("SkipLayerNormalization", [f(2, 3, 4), f(3, 4), f(4)], epsilon=0.1)
    yield ms("SkipSimplifiedLayerNormalization", [f(2, 3, 4), f(2, 3, 4), f(4), f(4)], "1001", epsilon=0.1)
    ids, tables = i32([[3, 0, 1], [2, 2, 4]]), [f(5, 4), f(6, 4), f(2, 4), f(4), f(4)]
    yield ms("EmbedLayerNormalization", [ids, ids % 2, *tables, i32([[1, 1, 0], [1, 0, 0]])], "111")
    yield ms("EmbedLayerNormalization", [ids, None, *tables[:2], None, *tables[3:], None, ids[:1]], "11")
    for interleaved, ids in product([0, 1], [np.array([2]), np.array([[4, 0, 1], [1, 2, 3]])]):
        yield ms("RotaryEmbedding", [f(2, 3, 8), ids, f(6, 2), f(6, 2)], interleaved=interleaved)
        settings = {"interleaved": interleaved, "rotary_embedding_dim": 4, "num_heads": 2}
        yield ms("RotaryEmbedding", [f(2, 2, 3, 6), ids, f(6, 2), f(6, 2)], **settings)
    for op, bias in [("Gelu", []), ("QuickGelu", []), ("FastGelu", []), ("FastGelu", [f(4)]), ("BiasGelu", [f(4)])]:
        yield ms(op, [f(3, 4), *bias])
    yield ms("FusedMatMul", [f(2, 4, 3), f(5, 4)], transA=1, transB=1, alpha=0.5)
    yield ms("FusedMatMul", [f(3, 2, 6, 4), f(5, 2, 6, 4)], transBatchA=1, transBatchB=1, transB=1)
    for name, *values in [("Relu",), ("Softsign",), ("Softplus",), ("Elu", 0.5), ("ThresholdedRelu", 0.5)]:
        given = {"activation_alpha": values[0]} if values else {}
        yield ms("FusedGemm", [f(3, 4), f(5, 4), f(5)], transB=1, activation=name, **given)
    yield ms("FusedGemm", [f(3, 4), f(4, 5)], activation="Selu", activation_alpha=1.5, activation_gamma=1.2)
    for name, *values in [("Tanh",), ("Sigmoid",), ("Clip", -1.0, 2.0), ("HardSigmoid", 0.3, 0.4), ("LeakyRelu", 0.2)]:
        given = {"activation_params": values} if values else {}
        inputs = [f(1, 2, 4, 4), f(3, 2, 3, 3), f(3), f(1, 3, 4, 4)]
        yield ms("FusedConv", inputs, pads=[1, 1, 1, 1], activation=name, **given)


@pytest.mark.parametrize("op, inputs, outputs, opset, attributes", [*attention_rows(), *grouped_rows(), *other_rows()])
def test_an_op_gives_what_onnx_runtime_gives(run, op, inputs, outputs, opset, attributes):
    model, feed = model_of(op, inputs, outputs, opset, attributes)
    assert_close(run(model, feed), by_onnx_runtime(model, feed))


@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 12), (13, 1 / 4)])
def test_softmax_with_no_axis_follows_its_opset(run, opset, share):
    found = run(*model_of("Softmax", [np.zeros((2, 3, 4), np.float32)], "1", opset, {}))
    assert_close(found, [np.full((2, 3, 4), share, np.float32)], 1e-7)


def test_what_onnx_runtime_has_only_for_gpus_follows_its_definition(run):
    x = f(2, 3, 4, 5)
    for bias, is_inner in [(f(2, 1, 1, 5), 1), (f(4, 5), 0)]:
        found = run(
            *model_of("com.microsoft.BiasSoftmax", [x, bias], "1", 17, {"axis": 3, "is_inner_broadcast": is_inner})
        )
        assert_close(found, [torch.tensor(x + bias).softmax(-1).numpy()])
    packed = f(2, 5, 2, 3, 4)
    expected = F.scaled_dot_product_attention(*torch.tensor(packed).permute(3, 0, 2, 1, 4)).transpose(1, 2).flatten(2)
    for inputs in [[packed], [packed[:, :, :, 0].reshape(2, 5, 8), packed[:, :, :, 1:]]]:
        found = run(*model_of("com.microsoft.MultiHeadAttention", inputs, "1", 17, {"num_heads": 2}))
        assert_close(found, [expected.numpy()])


def test_grouped_attention_norms_its_queries_and_keys(run):
    operands, scales = [f(1, 3, 8) for _ in range(3)], [f(8), f(8)]
    inputs = [*operands, None, None, i32([2]), i32(3), *[None] * 7, *scales]
    found = run(*model_of("com.microsoft.GroupQueryAttention", inputs, "1", 17, {**ONE_HEAD, "k_norm_epsilon": 0.5}))
    q, k, v, of_q, of_k = map(torch.tensor, operands + scales)
    q, k = F.rms_norm(q, [8], of_q, 1e-6), F.rms_norm(k, [8], of_k, 0.5)
    assert_close(found, [F.scaled_dot_product_attention(q, k, v, is_causal=True).numpy()])


@pytest.mark.parametrize(
    ("rule", "decays", "heads"),
    [("gated_delta", 2, (4, 2, 0)), ("gated_delta", 16, (2, 2, 4)), ("gated", 8, (2, 2, 0)), ("delta", 0, (2, 2, 0))],
)
def test_linear_attention_in_chunks_is_the_recurrence(run, rule, decays, heads):
    length, states = 150, heads[2] or heads[1]
    keys = F.normalize(torch.tensor(f(2, length, 2, 4)), dim=-1).flatten(2).numpy()
    decay = np.where(f(2, length, decays) > 2, -np.inf, -abs(f(2, length, decays)) / 9) if decays else None
    beta = abs(np.tanh(f(2, length, states))) if "delta" in rule else None
    inputs = [f(2, length, 4 * heads[0]), keys, f(2, length, 3 * states), f(2, states, 4, 3), decay, beta]
    attributes = dict(zip(["q_num_heads", "kv_num_heads", "v_num_heads"], heads, strict=True), update_rule=rule)
    model, feed = model_of("LinearAttention", inputs, "11", 29, attributes)
    assert_close(run(model, feed), ReferenceEvaluator(model).run(None, feed))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Attention", [f(1, 2, 4)] * 3, {}, "need `q_num_heads`"),
        ("Attention", [f(1, 3, 2, 4), f(1, 2, 2, 4), f(1, 2, 2, 4)], {}, "3 heads must be a multiple of the 2"),
        ("Attention", [f(1, 1, 2, 4)] * 3, {"qk_matmul_output_mode": 4}, "qk_matmul_output_mode=4"),
        ("SwiGLU", [f(2, 3), f(3)], {}, "must have shape [2, 3]"),
        ("LinearAttention", [f(1, 2, 4)] * 3, {"q_num_heads": 1, "kv_num_heads": 1}, "lacks the input `decay`"),
        ("com.microsoft.Attention", [f(1, 2, 4), f(4, 12)], {"num_heads": 1, "do_rotary": 1}, "`do_rotary` set"),
        ("com.microsoft.GroupQueryAttention", [*[f(1, 2, 8)] * 3, None, None, i32([2]), i32(2)], ONE_HEAD, "index 3"),
        ("com.microsoft.FusedGemm", [f(2, 2), f(2, 2)], {"activation": "Swish"}, "activation=Swish"),
    ],
)
def test_a_bad_node_is_refused_with_its_cause(run, op, inputs, attributes, message):
    assert message in run(*model_of(op, inputs, "1", 29, attributes), status=1)


class Transformer(nn.Module):
    """Each layer that is fused again, in each of its common spellings."""

    FUSED = (("attention", 4), ("gelu", 1), ("gelu_tanh", 2), ("layer_norm", 2), ("rms_norm", 1), ("softmax", 1))

    def __init__(self):
        super().__init__()
        self.first, self.qkv, self.last = nn.Linear(8, 8), nn.Linear(8, 24), nn.Linear(8, 8)
        self.norm = nn.LayerNorm(8)
        self.gains = nn.ParameterList(torch.randn(8) for _ in range(3))
        self.register_buffer("mask", torch.ones(5, 5).tril(-1).bool())

    def forward(self, x):
        x = F.gelu(self.norm(self.first(x)))
        wide = x.to(torch.float32)
        x = self.gains[0] * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        q, k, v = self.qkv(x).view(-1, 5, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind()
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        y = y + (q @ k.transpose(2, 3) / 2).masked_fill(self.mask, -math.inf).softmax(-1) @ v
        y = y + torch.where(self.mask, k @ q.transpose(2, 3) * 0.3, -1e9).softmax(-1) @ v
        y = y + (torch.tanh(v @ k.transpose(2, 3) / 3) * 2 + self.mask.float()).softmax(-1) @ v
        x = F.gelu(y.transpose(1, 2).flatten(2), approximate="tanh")
        mean = x.mean(1, keepdim=True)
        x = self.gains[1] * ((x - mean) / ((x - mean).pow(2).mean(1, keepdim=True) + 0.1).sqrt()) + self.gains[2]
        x = self.last(0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
        terms = (x - x.amax(-1, keepdim=True)).exp()
        return terms / terms.sum(-1, keepdim=True)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def exported(poptorch, tmp_path):
    """Writes model.onnx with an open batch, and counts the layers in the graph that it is imported as."""

    def write(model, x, **options):
        options = {"dynamo": False, "opset_version": 14, **options}
        batch = {"dynamic_shapes": [{0: "batch"}]} if options["dynamo"] else {"dynamic_axes": {"x": {0: "batch"}}}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                model, (x,), tmp_path / "model.onnx", input_names=["x"], verbose=False, **batch, **options
            )
        ops = json.loads(poptorch("inspect", "model.onnx", "--json").stdout)["imported_ops"]
        return {name: ops[name] for name in LAYERS if name in ops}

    return write


@pytest.fixture
def trains_like(poptorch, tmp_path):
    """Checks the outputs of model.onnx, as ONNX Runtime gives them after three steps, against the module's."""

    def check(module, x):
        module, y = copy.deepcopy(module), torch.randn_like(module(x))
        np.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
        flags = f"--loss mse --optimizer sgd --lr 0.3 --batch-size {len(x)} --epochs 3 --no-shuffle --threads 1"
        poptorch(*f"train model.onnx --input data.npz --labels y --save trained.onnx {flags}".split())
        optimizer = torch.optim.SGD(module.train().parameters(), lr=0.3)
        for _ in range(3):
            optimizer.zero_grad()
            F.mse_loss(module(x), y).backward()
            optimizer.step()
        trained = onnx.load(tmp_path / "trained.onnx")
        assert_close(by_onnx_runtime(trained, {"x": x.numpy()}), [module.eval()(x).detach().numpy()])
        return module, {tensor.name: numpy_helper.to_array(tensor) for tensor in trained.graph.initializer}

    return check


@pytest.mark.parametrize("options", [{}, {"dynamo": True, "opset_version": 18, "optimize": False}])
def test_layers_are_fused_again_and_all_in_front_of_them_train(exported, trains_like, options):
    model, x = Transformer().eval(), torch.randn(3, 5, 8)
    assert exported(model, x, **options) == dict(Transformer.FUSED)
    module, weights = trains_like(model, x)
    assert (module.first.bias - model.first.bias).abs().max() > 1e-3
    for name in ["first.bias", "norm.weight", "gains.0", "gains.1", "gains.2"]:
        assert_close([weights[name]], [module.get_parameter(name).detach().numpy()])


def test_a_file_that_onnx_runtime_optimised_runs_and_trains(exported, trains_like, tmp_path):
    model, x = Transformer().eval(), torch.randn(3, 5, 8)
    exported(model, x)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "model.onnx")
    onnxruntime.InferenceSession((tmp_path / "model.onnx").read_bytes(), options)
    ops = {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}
    assert {"FusedMatMul", "Gelu", "FastGelu", "LayerNormalization"} <= ops
    trains_like(model, x)


class SharedHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights, self.mask = nn.Parameter(torch.randn(4, 16) / 2), torch.ones(5, 5).tril(-1).bool()

    def forward(self, x):
        query = (x @ self.weights).view(-1, 5, 4, 4).transpose(1, 2)
        return F.scaled_dot_product_attention(query, query[:, :2], query[:, 2:], self.mask, enable_gqa=True)


def test_attention_trains_with_shared_heads_and_queries_that_see_nothing(trains_like, tmp_path):
    module = SharedHeads()
    text = """<ir_version: 10, opset_import: ["": 23]> attend (float[n, 5, 4] x) => (float[n, 4, 5, 4] y) {
        shape = Constant<value_ints = [-1, 5, 4, 4]>()
        product = MatMul(x, weights)
        heads = Reshape(product, shape)
        query = Transpose<perm = [0, 2, 1, 3]>(heads)
        key, value = Split<axis = 1, num_outputs = 2>(query)
        y = Attention(query, key, value, mask)
    }"""
    model = onnx.parser.parse_model(text)
    for name, value in [("weights", module.weights.detach()), ("mask", module.mask)]:
        model.graph.initializer.append(numpy_helper.from_array(value.numpy(), name))
    onnx.save(model, tmp_path / "model.onnx")
    trains_like(module, torch.randn(3, 5, 4))


def centred(x, axis=-1):
    return x - x.mean(axis, keepdim=True)


def normal(x, axis=-1, power=2):
    return x / (x.pow(power).mean(axis, keepdim=True) + 1e-5).sqrt()


def with_probabilities(x):
    probabilities = (x @ x.transpose(1, 2)).softmax(-1)
    return probabilities @ x + probabilities


def with_deviation(x):
    deviation = (x.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()
    return x / deviation + deviation


def masked_and_normed(x):
    return (x @ x.transpose(1, 2) + x[:, :1]).softmax(-1) @ F.layer_norm(x, [4])


def in_half(x):
    half = x.half()
    scores = half @ half.transpose(1, 2) / 8
    return (scores.softmax(-1, dtype=torch.float32).half() @ F.gelu(normal(half.float()).half())).float()


@pytest.mark.parametrize(
    ("function", "opset", "layers"),
    [
        (lambda x: x * 0.5 * (1 + torch.erf(x / 1.4)), 14, {}),
        (lambda x: x * 0.4 * (1 + torch.erf(x / math.sqrt(2))), 14, {}),
        (lambda x: x.abs() * 0.5 * (1 + torch.erf(x / math.sqrt(2))), 14, {}),
        (lambda x: x * 0.5 * (1 + torch.tanh(0.7978845608 * (x + 0.045 * x**3))), 14, {}),
        (lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), 14, {"gelu_tanh": 1}),
        (lambda x: F.gelu(x * 3) * 2, 14, {"gelu": 1}),
        (lambda x: normal(x, power=4), 14, {}),
        (lambda x: normal(centred(x, 1)), 14, {"rms_norm": 1}),
        (with_deviation, 14, {}),
        (with_probabilities, 14, {"softmax": 1}),
        (lambda x: (x @ x.transpose(1, 2)).softmax(1) @ x, 14, {"softmax": 1}),
        (masked_and_normed, 11, {"attention": 1, "layer_norm": 1}),
        (in_half, 14, {"attention": 1, "gelu": 1, "rms_norm": 1}),
    ],
)
def test_only_the_real_formula_with_no_other_reader_is_fused(exported, run, tmp_path, function, opset, layers):
    x = torch.randn(3, 4, 4)
    assert exported(Function(function), x, opset_version=opset) == layers
    found = run(onnx.load(tmp_path / "model.onnx"), {"x": x.numpy()})
    assert_close(found, [function(x).numpy()], 3e-3 if function is in_half else 2e-5)


class SpeltOutBatchNorm(nn.Module):
    """Statistics under names that do not give them away."""

    def __init__(self, form):
        super().__init__()
        self.form, self.conv = form, nn.Conv1d(2, 3, 1)
        self.scale, self.bias = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3))
        self.register_buffer("m", torch.randn(3))
        self.register_buffer("v", torch.rand(3) + 0.5)

    def forward(self, x):
        x, m, v, scale, bias = self.conv(x), *(each.view(3, 1) for each in (self.m, self.v, self.scale, self.bias))
        if self.form == "frozen":
            gain = scale * (v + 1e-3).rsqrt()
            return x * gain + (bias - m * gain)
        if self.training:
            return F.batch_norm(x, self.m, self.v, self.scale, self.bias, True, eps=1e-3)
        return (
            (x - m) / (v + 1e-3).sqrt() * scale + bias
            if self.form == "plain"
            else (x - m) * (scale / (v + 1e-3).sqrt()) + bias
        )


@pytest.mark.parametrize(
    ("form", "layers"), [("plain", {"batch_norm": 1}), ("gain", {"batch_norm": 1}), ("frozen", {})]
)
def test_the_statistics_of_a_spelt_out_batch_norm_are_not_trained(exported, trains_like, form, layers):
    model, x = SpeltOutBatchNorm(form).eval(), torch.randn(4, 2, 3)
    assert exported(model, x, do_constant_folding=False) == layers
    module, weights = trains_like(model, x)
    assert_close([weights["m"], weights["v"]], [module.m.numpy(), module.v.numpy()])


def test_a_downloaded_sentence_encoder_runs_at_three_lengths(poptorch, tmp_path):
    """The file is read where Hugging Face's cache has it, behind a symbolic link."""
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path)
    for length in (5, 17, 128):
        inputs = {name: value.numpy() for name, value in sentence(length).items()}
        np.savez(tmp_path / "in.npz", **inputs)
        poptorch("run", path, "--input", "in.npz", "--output", "out.npz")
        (expected,) = session.run(["last_hidden_state"], inputs)
        found = np.load(tmp_path / "out.npz")["last_hidden_state"]
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3, strict=True)
