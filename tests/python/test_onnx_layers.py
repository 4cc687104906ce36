"""Recurrent layers, products, losses, random ops and quantisation, beside ONNX Runtime, PyTorch and NumPy."""

import copy
import logging
import warnings

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization
from torch import nn
from torch.nn import functional as F

MICROSOFT = "com.microsoft"
rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def reseeded():
    rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


def floats(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def codes(dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def scales(*shape, size=0.02):
    return np.asarray(rng.uniform(size / 2, size, shape), np.float32)


def model_of(nodes, inputs, stored, outputs, opset=21):
    """Every dimension of the inputs is open."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
        for name, value in inputs.items()
    ]
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in stored.items()]
    graph = helper.make_graph(nodes, "test", declared, map(helper.make_empty_tensor_value_info, outputs), initializers)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def one_op(op, operands, *, given=1, outputs=1, opset=21, **attributes):
    """A model and its inputs, which are the first few operands. The others are initializers."""
    names = ["" if value is None else f"x{at}" for at, value in enumerate(operands)]
    named = [(name, np.asarray(value)) for name, value in zip(names, operands, strict=True) if name]
    inputs, results = dict(named[:given]), [f"y{at}" for at in range(outputs)]
    node = helper.make_node(op, names, results, **attributes)
    return model_of([node], inputs, dict(named[given:]), results, opset), inputs


def in_onnx_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Without this, its products of bytes saturate on some processors.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def in_reference(model, inputs):
    return ReferenceEvaluator(model).run(None, inputs)


@pytest.fixture
def run(poptorch, tmp_path):
    """The outputs of a model, or with a `status` of 1 the error."""

    def outputs(model, inputs, status=0):
        onnx.save(model, tmp_path / "model.onnx")
        np.savez(tmp_path / "in.npz", **inputs)
        given = ["--input", "in.npz"] if inputs else []
        done = poptorch("run", "model.onnx", *given, "--output", "out.npz", "--threads", 1, status=status)
        if status:
            return " ".join(done.stderr.split())
        with np.load(tmp_path / "out.npz") as saved:
            return [saved[output.name] for output in model.graph.output]

    return outputs


@pytest.fixture
def agree(run):
    def check(model, inputs, oracle=in_onnx_runtime, tolerance=2e-5):
        for found, expected in zip(run(model, inputs), oracle(model, inputs), strict=True):
            close = tolerance if found.dtype.kind == "f" else 0
            np.testing.assert_allclose(found, expected, rtol=close, atol=close, strict=True)

    return check


@pytest.fixture
def train(poptorch, tmp_path, logged_losses):
    """The losses of plain SGD on model.onnx, with all rows in each step; or with a `status` of 1 the error."""

    def losses(x, y, steps=4, status=0):
        np.savez(tmp_path / "data.npz", x=x, y=y)
        files = "--input data.npz --labels y --save trained.onnx --log log.jsonl --threads 1"
        flags = f"--no-shuffle --loss mse --optimizer sgd --lr 0.3 --batch-size {len(x)} --epochs {steps}"
        done = poptorch(*f"train model.onnx {files} {flags}".split(), status=status)
        return " ".join(done.stderr.split()) if status else logged_losses()

    return losses


def losses_in_torch(forward, weights, x, y, steps=4):
    losses = []
    for _ in range(steps):
        loss = F.mse_loss(forward(torch.tensor(x)), torch.tensor(y))
        gradients = torch.autograd.grad(loss, weights)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.data -= 0.3 * gradient
        losses.append(loss.item())
    return losses


def recurrent_operands(op, directions, steps=5, batch=4, features=3, size=6):
    width, state = size * {"RNN": 1, "GRU": 3, "LSTM": 4}[op], (directions, batch, size)
    weights = [floats(directions, width, features) / 2, floats(directions, width, size) / 2]
    optional = [floats(directions, 2 * width), np.array([5, 1, 0, 3], np.int32), floats(*state)]
    optional += [floats(*state), floats(directions, 3 * size)] if op == "LSTM" else []
    return [floats(steps, batch, features), *weights, *optional]


RECURRENT = [
    ("RNN", {}),
    ("RNN", {"activations": ["Softsign", "Elu"], "activation_alpha": [0.7], "direction": "bidirectional"}),
    ("RNN", {"activations": ["ThresholdedRelu"], "activation_alpha": [0.3], "clip": 1.5, "direction": "reverse"}),
    ("GRU", {"direction": "bidirectional"}),
    ("GRU", {"direction": "bidirectional", "linear_before_reset": 1, "clip": 0.8}),
    ("GRU", {"activations": ["HardSigmoid", "ScaledTanh"], "activation_alpha": [.3, .9], "activation_beta": [.4, 2.]}),
    ("LSTM", {"direction": "bidirectional"}),
    ("LSTM", {"direction": "reverse", "input_forget": 1, "clip": 0.6}),
    ("LSTM", {"activations": ["Tanh", "LeakyRelu", "Affine"], "activation_alpha": [.2, .5], "activation_beta": [.1]}),
    ("LSTM", {"activations": ["HardSigmoid", "Softplus", "Relu"], "clip": 1.0}),
]  # fmt: skip


@pytest.mark.parametrize(("op", "attributes"), RECURRENT)
def test_recurrent_layers_follow_onnx_runtime_in_both_layouts(agree, op, attributes):
    operands = recurrent_operands(op, 2 if attributes.get("direction") == "bidirectional" else 1)
    settings = {"outputs": 3 if op == "LSTM" else 2, "hidden_size": 6, **attributes}
    agree(*one_op(op, operands[:3], opset=7, **settings))
    every_step, *last = in_onnx_runtime(*one_op(op, operands, opset=14, **settings))
    turned = [value.swapaxes(0, 1) if at in (0, 5, 6) else value for at, value in enumerate(operands)]
    expected = [every_step.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in last)]
    agree(*one_op(op, turned, given=8, layout=1, **settings), oracle=lambda *_: expected)


@pytest.mark.parametrize("length", [-1, 6])
def test_a_length_outside_the_sequence_stops_the_step(run, length):
    operands = recurrent_operands("GRU", 1)
    operands[4][1] = length
    assert "out of" in run(*one_op("GRU", operands, given=5, hidden_size=6), status=1)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(8, 5, batch_first=True)
        self.rnn = nn.RNN(5, 2, batch_first=True)

    def forward(self, x):
        x, (_, cell) = self.lstm(x)
        return self.rnn(self.gru(x)[0])[0] + cell[1, :, None, :2]


@pytest.mark.parametrize("dynamo", [False, True])
def test_recurrent_layers_train_as_in_pytorch(train, tmp_path, dynamo):
    model, x, y = Tagger(), floats(4, 2, 3), floats(4, 2, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"input_names": ["x"], "dynamo": dynamo, "optimize": False, "verbose": False}
        torch.onnx.export(copy.deepcopy(model).eval(), (torch.tensor(x),), tmp_path / "model.onnx", **options)
    np.testing.assert_allclose(train(x, y), losses_in_torch(model, list(model.parameters()), x, y), rtol=1e-4)


EQUATIONS = [
    ("bij,bjk", [(2, 3, 4), (2, 4, 5)]),
    ("aB, Bc,cA", [(2, 3), (3, 4), (4, 5)]),
    ("...ij,...jk->...ki", [(5, 1, 2, 3), (4, 3, 2)]),
    ("i...i,i", [(3, 2, 3), (3,)]),
    ("iiji->ji", [(3, 3, 2, 3)]),
    ("ij,ij->i", [(3, 4), (3, 4)]),
    ("ij,jk->ik", [(3, 1), (4, 2)]),
    ("i,j,,k->kij", [(2,), (3,), (), (1,)]),
    ("abc,cd,be,af->fd", [(2, 3, 4), (4, 5), (3, 2), (2, 6)]),
    ("ij,jk", [(2, 0), (0, 3)]),
    ("ii", [(4, 4)]),
]


@pytest.mark.parametrize(("equation", "shapes"), EQUATIONS)
def test_einsum_is_numpys(agree, equation, shapes):
    for dtype in (np.float32, np.int64):
        operands = [np.asarray(floats(*shape) * 2, dtype) for shape in shapes]
        expected = [np.asarray(np.einsum(equation, *operands))]
        agree(*one_op("Einsum", operands, equation=equation), oracle=lambda *_, expected=expected: expected)


@pytest.mark.parametrize(("tokens", "groups"), [(2, 5), (23, 4)])
@pytest.mark.parametrize("crowded", [False, True])
def test_grouped_products_hold_however_rows_are_shared_out(agree, tokens, groups, crowded):
    x, weights, bias = floats(tokens, 3), floats(groups, 3, 5), floats(groups, 5)
    chosen = rng.choice(groups, (tokens, 2), p=[0.02] * (groups - 1) + [1.02 - 0.02 * groups] if crowded else None)
    expected = [np.einsum("mk,mskn->msn", x, weights[chosen]) + bias[chosen]]
    agree(*one_op("GroupedMatMul", [x, weights, chosen, bias], given=3, opset=29), oracle=lambda *_: expected)


@pytest.mark.parametrize("attributes", [{}, {"ignore_index": -100}])
def test_an_ignored_label_is_left_out_of_the_mean(run, attributes):
    operands = [np.zeros((2, 2), np.float32), np.array([0, -100])]
    assert run(*one_op("SoftmaxCrossEntropyLoss", operands, given=2, **attributes)) == pytest.approx([np.log(2)])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_weighted_losses_are_pytorchs_and_refuse_labels_of_no_class(agree, run, reduction):
    scores, labels, weights = floats(3, 4, 2), np.array([[0, 3], [1, 2], [2, 1]], np.int32), scales(4, size=2)
    # What is ignored may hold anything.
    scores[1, :, 1] = -np.inf
    settings = {"reduction": reduction, "ignore_index": 2}
    for op, loss in [("SoftmaxCrossEntropyLoss", F.cross_entropy), ("NegativeLogLikelihoodLoss", F.nll_loss)]:
        expected = [loss(torch.tensor(scores), torch.tensor(labels).long(), torch.tensor(weights), **settings).numpy()]
        case = one_op(op, [scores, labels, weights], given=2, **settings)
        agree(*case, oracle=lambda *_, expected=expected: expected)
        assert "label" in run(*one_op(op, [scores, labels - 1, weights], given=2, **settings), status=1)


@pytest.mark.parametrize("mode", [False, True])
def test_dropout_takes_its_ratio_and_mode_from_inputs(run, mode):
    x = floats(100, 100)
    y, mask = run(*one_op("Dropout", [x, np.float32(0.25), mode], given=3, outputs=2))
    assert mask.mean() == (pytest.approx(0.75, abs=0.02) if mode else 1)
    np.testing.assert_allclose(y, x * mask / (0.75 if mode else 1), rtol=1e-6)


def test_a_dropout_whose_mask_is_read_drops_in_a_training_step(train, tmp_path):
    x = np.ones((100, 100), np.float32)
    nodes = [
        helper.make_node("Dropout", ["x"], ["dropped", "mask"], ratio=0.25),
        helper.make_node("Where", ["mask", "dropped", "bias"], ["y"]),
    ]
    onnx.save(model_of(nodes, {"x": x}, {"bias": np.zeros(100, np.float32)}, ["y"], 10), tmp_path / "model.onnx")
    assert train(x, 0 * x, steps=1) == pytest.approx([1 / 0.75], abs=0.03)


def test_random_ops_have_their_laws_and_draw_apart(run):
    x, logits = np.full((200, 100), 0.3, np.float16), np.array([[0, -np.inf, np.log(3), -np.inf]], np.float32)
    nodes = [
        helper.make_node("RandomNormal", [], ["a"], shape=[200, 100], mean=2.0, scale=3.0, seed=1.0),
        helper.make_node("RandomNormalLike", ["x"], ["b"], dtype=TensorProto.DOUBLE),
        helper.make_node("RandomUniform", [], ["c"], shape=[200, 100], low=-1.0, high=3.0),
        helper.make_node("RandomUniformLike", ["x"], ["d"]),
        helper.make_node("Bernoulli", ["x"], ["e"], dtype=TensorProto.INT8),
        helper.make_node("Multinomial", ["logits"], ["f"], sample_size=20000),
    ]
    inputs = {"x": x, "logits": logits}
    draws = run(model_of(nodes, inputs, {}, "abcdef"), inputs)
    assert [each.dtype.str[1:] for each in draws] == ["f4", "f8", "f4", "f2", "i1", "i4"]
    assert (draws[3].max() < 1, np.unique(draws[5]).tolist(), draws[5].shape) == (True, [0, 2], (1, 20000))
    rows = np.array([each.ravel() for each in draws], np.float64)
    deviations = np.sqrt([9, 1, 16 / 12, 1 / 12, 0.21, 0.75])
    np.testing.assert_allclose((rows.mean(1) - [2, 0, 1, 0.5, 0.3, 1.5]) / deviations, 0, atol=0.03)
    np.testing.assert_allclose(rows.std(1), deviations, rtol=0.03)
    np.testing.assert_allclose(np.corrcoef(rows), np.eye(6), atol=0.03)


@pytest.mark.parametrize(("mode", "shortest", "skips"), [("TF", 1, 0), ("IDF", 2, 1), ("TFIDF", 1, 3)])
def test_ngrams_are_counted_as_in_onnx_runtime(agree, mode, shortest, skips):
    pool = [3, -1, 7, *[3, 3, 7, 0, 0, -1, 5, 3], *[3, 3, 7, 0, 0, 0, 7, 0, 3]]
    settings = {"pool_int64s": pool, "ngram_counts": [0, 3, 11], "ngram_indexes": rng.permutation(10).tolist()}
    settings |= {"min_gram_length": shortest, "max_gram_length": 3, "max_skip_count": skips, "mode": mode}
    for shape in [(4, 60), (2,)]:
        x = rng.choice([3, -1, 7, 0, 5, 9], shape)
        agree(*one_op("TfIdfVectorizer", [x], weights=scales(10, size=2).tolist(), **settings))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("shape", "grain"), [((), {}), ((7,), {"axis": -2}), ((3, 3, 5), {"block_size": 3})])
def test_quantising_and_back_follows_onnx_runtime(agree, dtype, shape, grain):
    # Powers of two make many ties, and the largest values saturate.
    inputs = {"x": np.round(floats(3, 7, 5) ** 9 * 8) / 8}
    stored = {"scale": np.float32(2.0 ** rng.integers(-2, 1, shape)), "zero": rng.integers(0, 7, shape).astype(dtype)}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"], **grain),
        helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"], **grain),
    ]
    agree(model_of(nodes, inputs, stored, ["y", "q"] if np.dtype(dtype).kind in "iu" else ["y"]), inputs, tolerance=0)


NARROW = "int2 uint2 int4 uint4 float4_e2m1fn float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"


@pytest.mark.parametrize("name", NARROW.split())
def test_narrow_initializers_hold_every_value_of_their_type(agree, run, name):
    count = 1 << next(int(digit) for digit in name if digit.isdigit())
    values = (np.arange(count + 1) % count).astype(np.uint8).view(getattr(ml_dtypes, name))
    expected = [values.astype(np.float32)]
    agree(*one_op("Cast", [values], given=0, to=TensorProto.FLOAT), oracle=lambda *_: expected, tolerance=0)
    assert "bits or fewer" in run(*one_op("Identity", [values], given=0), status=1)


@pytest.mark.parametrize("depth", [3, 500, 3001])
@pytest.mark.parametrize("given", [1, 4])
def test_integer_products_are_exact_at_any_depth(agree, depth, given):
    a, b = codes(np.uint8, 2, 3, depth) | 0xE0, codes(np.int8, depth, 5) & 0x7F | 0x60
    rows, columns = np.array([0, 1, 255], np.uint8), np.array([-128, -127, 0, 127, 5], np.int8)
    expected = [((a - np.int64(rows)[:, None]) @ (b - np.int64(columns))).astype(np.int32)]
    model, inputs = one_op("MatMulInteger", [a, b, rows, columns], given=given)
    agree(model, inputs, oracle=lambda *_: expected)
    model.graph.node.append(helper.make_node("Cast", ["y0"], ["z"], to=TensorProto.FLOAT))
    model.graph.output[0].name = "z"
    agree(model, inputs, oracle=lambda *_: [expected[0].astype(np.float32)], tolerance=0)


@pytest.mark.parametrize(("channels", "groups", "taps"), [(4, 4, 3), (200, 2, 3), (2, 1, 19)])
def test_integer_convolutions_are_exact_at_any_depth(agree, channels, groups, taps):
    x, filters = codes(np.uint8, 2, channels, 20, 19) | 0xF0, codes(np.uint8, 4, channels // groups, taps, taps) | 0xF0
    zeros = np.array([0, 1, 2, 250], np.uint8)
    wide = [torch.tensor(x - 1.0), torch.tensor(filters - np.float64(zeros)[:, None, None, None])]
    expected = [F.conv2d(*wide, stride=2, padding=1, groups=groups).int().numpy()]
    case = one_op("ConvInteger", [x, filters, np.uint8(1), zeros], group=groups, strides=[2, 2], pads=[1] * 4)
    agree(*case, oracle=lambda *_: expected)


def quantised(*shape, dtype=np.uint8, size=0.02):
    return [codes(dtype, *shape), scales(size=size), codes(dtype) // 4 + dtype(96 if dtype == np.uint8 else 0)]


def per_column(*shape, axis=-1):
    return [codes(np.int8, *shape) // 2, scales(shape[axis]), np.zeros(shape[axis], np.int8)]


FUSED = {
    "QLinearAdd": lambda: ([*quantised(3, 9), *quantised(9), *quantised()[1:]], {}),
    "QLinearMul": lambda: ([*quantised(3, 9), *quantised(3, 1), *quantised()[1:]], {}),
    "QLinearSigmoid": lambda: ([*quantised(40, dtype=np.int8), np.float32(1 / 256), np.int8(-128)], {}),
    "QLinearLeakyRelu": lambda: ([*quantised(40), *quantised()[1:]], {"alpha": 0.2}),
    "QLinearSoftmax": lambda: ([*quantised(3, 2, 5), np.float32(1 / 256), np.uint8(0)], {"axis": 1, "opset": 13}),
    "QLinearGlobalAveragePool": lambda: ([*quantised(2, 3, 4, 5), *quantised()[1:]], {"channels_last": 1}),
    "QLinearAveragePool": lambda: (
        [*quantised(2, 5, 4, 3), *quantised()[1:]],
        {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "channels_last": 1},
    ),
    "QAttention": lambda: (
        [codes(np.uint8, 2, 3, 8), codes(np.int8, 8, 24) // 2, floats(24), scales(), scales(24), np.int32([3, 2])],
        {"num_heads": 2},
    ),
    "QLinearConcat": lambda: ([*quantised()[1:], *quantised(2, 3), *quantised(2, 5)], {"axis": 1}),
    "QGemm": lambda: (
        [*quantised(7, 3), *per_column(5, 7, axis=0), codes(np.int8, 5).astype(np.int32)],
        {"transA": 1, "transB": 1, "alpha": 0.5},
    ),
    "DynamicQuantizeMatMul": lambda: ([floats(2, 3, 7), *per_column(7, 5), floats(5)], {}),
    "MatMulIntegerToFloat": lambda: (
        [codes(np.uint8, 3, 7), codes(np.int8, 7, 5) // 2, scales(), scales(5), np.uint8(9), None, floats(5)],
        {},
    ),
}


@pytest.mark.parametrize("op", FUSED)
def test_onnx_runtimes_own_quantised_ops(agree, op):
    operands, attributes = FUSED[op]()
    model, inputs = one_op(op, operands, domain=MICROSOFT)
    model.graph.node[0].attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
    agree(model, inputs)


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "floats"), (8, "packed"), (2, None)])
def test_products_with_weights_of_few_bits(agree, bits, zeros):
    zeros = {None: None, "packed": codes(np.uint8, 5, -(-3 * bits // 8)), "floats": scales(5, 3, size=9)}[zeros]
    operands = [floats(2, 3, 40), codes(np.uint8, 5, 3, 2 * bits), scales(5, 3), zeros, None, floats(5)]
    agree(*one_op("MatMulNBits", operands, domain=MICROSOFT, K=40, N=5, bits=bits, block_size=16))


@pytest.mark.parametrize("word", [TensorProto.UINT8, TensorProto.UINT32])
@pytest.mark.parametrize("packing", [{"bits": 7}, {"radix": 5, "group_size": 27}, {"radix": 3, "group_size": 2}])
def test_packing_follows_the_reference(agree, word, packing):
    x = rng.integers(0, packing.get("radix", 128), (2, 100, 3), np.uint8)
    case = one_op("Pack", [x], opset=29, axis=1, output_type=word, **packing)
    agree(*case, oracle=in_reference)
    agree(*one_op("Unpack", [*in_reference(*case), np.int64(100)], opset=29, axis=1, **packing), oracle=lambda *_: [x])


BLOCKS = {
    "q1_0": (128, 18), "q2_0": (64, 18), "q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24),
    "q8_0": (32, 34), "q8_1": (32, 36), "q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176),
    "q6_k": (256, 210), "q8_k": (256, 292), "iq4_nl": (32, 18), "iq4_xs": (256, 136), "tq2_0": (256, 66),
    "mxfp4": (32, 17),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", BLOCKS)
def test_gguf_blocks_follow_the_reference(agree, name):
    elements, size = BLOCKS[name]
    settings = {"opset": 29, "format": f"gguf:{name}", "shape": [3, 2 * elements]}
    agree(*one_op("DequantizePacked", [codes(np.uint8, 6 * size)], **settings), oracle=in_reference, tolerance=1e-7)


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_files_from_onnx_runtimes_quantiser(agree, tmp_path, form):
    nodes = [
        helper.make_node("Conv", ["x", "filters", "bias"], ["a"], pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Add", ["b", "x"], ["c"]),
        helper.make_node("MaxPool", ["c"], ["d"], kernel_shape=[2, 2]),
        helper.make_node("GlobalAveragePool", ["d"], ["e"]),
        helper.make_node("Flatten", ["e"], ["f"]),
        helper.make_node("Gemm", ["f", "first", "bias"], ["g"], transB=1),
        helper.make_node("MatMul", ["g", "second"], ["y"]),
    ]
    stored = {"filters": floats(4, 4, 3, 3), "bias": floats(4), "first": floats(4, 4), "second": floats(4, 3)}
    inputs, files = {"x": floats(5, 4, 6, 6)}, [tmp_path / "floats.onnx", tmp_path / "codes.onnx"]
    onnx.save(onnx.shape_inference.infer_shapes(model_of(nodes, inputs, stored, ["y"], 17)), files[0])

    class Batches(list):
        def get_next(self):
            return self.pop() if self else None

    logging.disable(logging.WARNING)
    if form == "dynamic":
        quantization.quantize_dynamic(*files, weight_type=quantization.QuantType.QUInt8)
    else:
        settings = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(*files, Batches([inputs]), per_channel=True, reduce_range=True, **settings)
    logging.disable(logging.NOTSET)
    agree(onnx.load(files[1]), inputs)


def fake_quantised(path, between, x, weight):
    nodes = [
        helper.make_node("MatMul", ["x", "weight"], ["product"]),
        helper.make_node("QuantizeLinear", ["product", "scale", "zero"], ["codes"]),
        between,
        helper.make_node("DequantizeLinear", ["moved", "scale", "zero"], ["values"]),
        helper.make_node("Add", ["values", "bias"], ["y"]),
    ]
    stored = {"weight": weight, "scale": np.float32([0.02]), "zero": np.int8([20]), "bias": np.zeros(6, np.float32)}
    onnx.save(model_of(nodes, {"x": x}, stored, ["y"]), path / "model.onnx")


def test_gradients_pass_straight_through_quantising_and_leave_its_scale(train, tmp_path):
    x, y, weight = floats(6, 4), floats(6, 6), floats(4, 6)
    fake_quantised(tmp_path, helper.make_node("Transpose", ["codes"], ["moved"]), x, weight)
    weights = [torch.tensor(weight, requires_grad=True), torch.zeros(6, requires_grad=True)]

    def forward(x):
        return torch.fake_quantize_per_tensor_affine(x @ weights[0], 0.02, 20, -128, 127).T + weights[1]

    np.testing.assert_allclose(train(x, y), losses_in_torch(forward, weights, x, y), rtol=1e-5)


def test_a_gradient_that_integers_would_lose_is_an_error(train, tmp_path):
    x = floats(6, 4)
    fake_quantised(tmp_path, helper.make_node("Abs", ["codes"], ["moved"]), x, floats(4, 6))
    assert "no gradient can pass through the quantised integers" in train(x, floats(6, 6), status=1)


def test_training_says_that_quantised_weights_stay_fixed(poptorch, tmp_path):
    x, nodes = floats(6, 4), [helper.make_node("DequantizeLinear", ["codes", "scale"], ["matrix"])]
    nodes.append(helper.make_node("Gemm", ["x", "matrix", "bias"], ["y"]))
    stored = {"codes": codes(np.int8, 4, 3), "scale": scales(3), "bias": floats(3)}
    onnx.save(model_of(nodes, {"x": x}, stored, ["y"]), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=x, y=floats(6, 3))
    done = poptorch("train", "model.onnx", "--input", "data.npz", "--labels", "y", "--save", "trained.onnx")
    assert "quantised weights are not trained" in done.stderr
    saved = {each.name: numpy_helper.to_array(each) for each in onnx.load(tmp_path / "trained.onnx").graph.initializer}
    assert [name for name, value in stored.items() if (saved[name] != value).any()] == ["bias"]


REFUSED = [
    ("RNN", [(2, 1, 3), (1, 4, 3), (1, 4, 4)], {"activations": ["Gelu"]}, "RNN with the activation Gelu"),
    ("GRU", [(2, 1, 3), (1, 4, 3), (1, 4, 4)], {"hidden_size": 4}, "the input's weights must be f32[1, 12, 3]"),
    ("Einsum", [(2, 3)], {"equation": "ij->k"}, "`k` must be in an operand"),
    ("Einsum", [(2, 3), (4,)], {"equation": "ij,j"}, "has size 4, but its label has 3"),
    ("QuantizeLinear", [(2, 3), (2,)], {}, "its scale must have one element or the shape [3]"),
    ("QuantizeLinear", [(2,), ()], {"output_dtype": TensorProto.FLOAT8E5M2}, "floats of 8 bits or fewer"),
    ("DequantizePacked", [(2,)], {"format": "gguf:iq1_s", "shape": [256]}, "format=gguf:iq1_s"),
]


@pytest.mark.parametrize(("op", "shapes", "attributes", "message"), REFUSED)
def test_what_cannot_run_is_named(run, op, shapes, attributes, message):
    assert message in run(*one_op(op, [floats(*shape) for shape in shapes], opset=29, **attributes), status=1)
