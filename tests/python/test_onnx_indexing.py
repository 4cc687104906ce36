"""Elementwise functions, reductions, sorting, indexing and shapes: what the `onnx` package's node cases leave out.

An operand that is an array becomes an input with open dimensions, and any other a constant.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

RANDOM = np.random.default_rng(0)
INF, NAN, END = np.inf, np.nan, 2**63 - 1


@dataclass
class Row:
    op: str
    opset: int
    operands: tuple
    attributes: dict
    outputs: int
    expected: list | None


def row(op, opset, *operands, outputs=1, expected=None, **attributes):
    """Without an `expected` array, ONNX Runtime gives the results."""
    return Row(op, opset, operands, attributes, outputs, None if expected is None else [expected])


def floats(*shape):
    return np.asarray(RANDOM.standard_normal(shape), np.float32)


def ints(low, high, *shape):
    return RANDOM.integers(low, high, shape)


def f32(values):
    return np.array(values, np.float32)


def f16(values):
    return np.array(values, np.float16)


def model_of(rows):
    nodes, inputs, outputs = [], {}, []
    for at, each in enumerate(rows):
        names = ["" if value is None else f"x{at}_{number}" for number, value in enumerate(each.operands)]
        for name, value in zip(names, each.operands, strict=True):
            if isinstance(value, np.ndarray):
                inputs[name] = value
            elif name:
                constant = np.array(value, np.int64 if np.size(value) == 0 else None)
                nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(constant)))
        made = [f"y{at}_{number}" for number in range(each.outputs)]
        nodes.append(helper.make_node(each.op, names, made, **each.attributes))
        outputs += map(helper.make_empty_tensor_value_info, made)
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
        for name, value in inputs.items()
    ]
    graph, opsets = helper.make_graph(nodes, "rows", declared, outputs), [helper.make_opsetid("", rows[0].opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), inputs


def expected_of(each):
    if each.expected is not None:
        return each.expected
    model, inputs = model_of([each])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def run(poptorch, folder, rows, status=0):
    model, inputs = model_of(rows)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "in.npz", **inputs)
    return poptorch(
        "run", "model.onnx", *(["--input", "in.npz"] if inputs else []), "--output", "out.npz", status=status
    )


def functions():
    wide = f32([0, -0.0, 1e-20, 0.5, -0.999, 1, -1, 2.5, -40, 1e4, -1e30, INF, -INF, NAN])
    circular = ["Sin", "Cos", "Tan", "Asin", "Acos", "Atan"]
    for op in [*circular, *(f"{name}h" for name in circular), "Round", "Sign", "Log1p", "Expm1"]:
        function = getattr(np, op.lower().replace("a", "arc", 1) if op[0] == "A" else op.lower())
        for x in [wide, wide.astype(np.float64)]:
            with np.errstate(all="ignore"):
                yield row(op, 29, x, expected=function(x.astype(np.float64)).astype(x.dtype))
    for dtype in [np.int8, np.uint8, np.int32, np.int64, np.uint64]:
        limits = np.iinfo(dtype)
        a, b = np.array([[limits.min], [limits.max], [0], [7]], dtype), np.array([1, 3, 7, limits.max], dtype)
        yield from [row("Mod", 13, a, b), row("Sign", 13, a), row("BitwiseXor", 18, a, b), row("BitwiseNot", 18, a)]
        yield row("Mod", 13, a, b, fmod=1, expected=np.fmod(a, b))
        yield row("Max", 13, a, b, expected=np.maximum(a, b))
        yield row("Clip", 13, a, None, dtype(5))
    yield row("Shrink", 9, np.arange(-4, 5, dtype=np.int32), lambd=1.5, bias=0.5)
    yield row("IsInf", 20, wide, detect_negative=0, detect_positive=0)
    yield row("Pow", 15, f16([1.001, 2]), f32([3001, 0.5]), expected=f16([float(f16(1.001)) ** 3001, 2**0.5]))
    yield row("Pow", 15, np.array([3, -2, 9]), np.array([3, 5, 0], np.int32))
    yield row("Clip", 11, f32([-7, 3, 9]), None, np.float32(6), expected=f32([-7, 3, 6]))
    yield row("Clip", 7, f32([-7, 3, 9]), max=6.0, expected=f32([-7, 3, 6]))
    yield row("Clip", 13, f32([-7, 3, 9]), np.float32(4), np.float32(2), expected=f32([2, 2, 2]))
    signalling = np.array([0x7F800001, 1], np.int32)
    yield row("BitCast", 26, signalling.view(np.float32), to=TensorProto.INT32, expected=signalling)


def reductions():
    for name in ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]:
        x = np.abs(floats(3, 4, 5)) if name == "LogSum" else floats(3, 4, 5)
        yield row(f"Reduce{name}", 11, x, axes=[-1, 0], keepdims=0)
        yield row(f"Reduce{name}", 18, x, [1], noop_with_empty_axes=1)
        yield row(f"Reduce{name}", 18, x, keepdims=0)
        yield row(f"Reduce{name}", 18, ints(1, 5, 3, 4).astype(np.int32), [0]) if name != "LogSumExp" else None
    yield row("ReduceL2", 18, f16([300, 400]), expected=f16([500]))
    yield row("ReduceL1", 18, f32([-3, 4]), np.zeros(0, np.int64), noop_with_empty_axes=1, expected=f32([3, 4]))
    yield row("ReduceSum", 18, f32([-3, 4]), np.zeros(0, np.int64), noop_with_empty_axes=1, expected=f32([-3, 4]))
    extremes = f32([[-INF, -INF], [INF, 1], [900, -INF]])
    yield row("ReduceLogSumExp", 18, extremes, [1], keepdims=0, expected=f32([-INF, INF, 900]))
    for exclusive, reverse, x in itertools.product([0, 1], [0, 1], [floats(3, 300), ints(-9, 9, 4, 1), floats(2, 0)]):
        yield row("CumSum", 14, x, -1, exclusive=exclusive, reverse=reverse)
    yield row("CumSum", 14, np.ones(4096, np.float16), 0, expected=f16(np.arange(1, 4097)))


def sorting():
    ties = ints(0, 4, 3, 4, 5).astype(np.float32)
    for axis, flag in itertools.product([0, -2, 2], [0, 1]):
        yield row("ArgMax", 12, ties, axis=axis, select_last_index=flag, keepdims=flag)
        yield row("ArgMin", 13, ties.astype(np.int32), axis=axis, select_last_index=flag)
        yield row("Hardmax", 11 + 2 * flag, ties, axis=axis)
        yield row("TopK", 11, ties, [2], axis=axis, largest=flag, outputs=2)
        yield row("Unique", 11, ints(0, 2, 5, 3, 1 + 2 * flag).astype(np.float32), axis=axis, sorted=flag, outputs=4)
    for op in ["ArgMax", "ArgMin"]:
        yield row(op, 13, f32([1, NAN, -5, NAN, 5]), expected=np.array([1]))
    yield from [row("TopK", 9, ties, k=3, outputs=2), row("TopK", 10, ties, [0], outputs=2), row("Hardmax", 7, ties)]
    yield from [row("Unique", 11, ints(-9, 9, 40), sorted=0, outputs=4), row("Unique", 11, floats(0), outputs=4)]
    yield row("Unique", 11, f32([NAN, 1, NAN]), expected=f32([1, NAN]))
    yield from [row("NonZero", 13, x) for x in [ties, f32([0, -0.0, NAN]), np.zeros((2, 3), bool), floats(0, 2)]]
    yield from [row("Compress", 11, ties, ints(0, 2, 3) > 0, axis=-1), row("Compress", 9, ties, ints(0, 2, 50) > 0)]


def indexing():
    x = floats(3, 4, 5)
    yield row("Gather", 13, x, -1, axis=-1, expected=x[..., -1])
    for axis, shape in [(0, (6, 4, 5)), (1, (2, 7, 3)), (-1, (3, 1, 2)), (1, (3, 0, 5))]:
        picks = ints(-x.shape[axis], x.shape[axis], *shape)
        yield row("GatherElements", 13, x, picks.astype(np.int32), axis=axis)
        for reduction in ["add", "mul", "max", "min"]:
            yield row("ScatterElements", 18, x, picks, floats(*shape), axis=axis, reduction=reduction)
    yield row("Scatter", 9, x > 0, np.array([[[2, 0]]]), np.array([[[True, False]]]), axis=1)
    for batch, shape in [(0, (2, 6, 1)), (0, (6, 2)), (0, (3,)), (1, (3, 2, 2)), (2, (3, 4, 1)), (0, (0, 2))]:
        picks = ints(-3, 3, *shape)
        yield row("GatherND", 13, x, picks, batch_dims=batch)
        updates = floats(*shape[:-1], *x.shape[shape[-1] :])
        yield row("ScatterND", 18, x, picks, updates, reduction="max") if batch == 0 else None
    large = np.array([END, -END - 1, -1])
    picks, updates = np.array([0, 1, 2]), np.array([END - 1, -END, 0])
    yield row(
        "ScatterElements", 29, large, picks, updates, reduction="mean", expected=np.array([END - 1, -END - 1, -1])
    )
    yield row("ReverseSequence", 10, x, np.array([3, 0, 1, 2]))
    yield row("ReverseSequence", 10, x, np.array([4, 1, 3]), batch_axis=0, time_axis=1)


def shapes():
    x = floats(3, 1, 6)
    for axis in [0, 1, -1]:
        yield row("OneHot", 11, ints(-6, 6, 2, 3), 4, f32([-1, 3]), axis=axis)
    yield row("OneHot", 9, np.array([-1, 1]), 2, f32([0, 1]), expected=f32([[0, 0], [0, 1]]))
    for upper, k in itertools.product([0, 1], [-9, -1, 2]):
        yield row("Trilu", 14, floats(2, 4, 5), np.array(k), upper=upper)
    yield row("Trilu", 14, f32([[1, 2], [NAN, 4]]), expected=f32([[1, 2], [0, 4]]))
    yield from [row("EyeLike", 9, floats(3, 5), k=k, dtype=TensorProto.INT64) for k in [-1, 4, 9]]
    yield from [row("Range", 11, *bounds) for bounds in [(0, 70_000, 1), (9, -2, -4), (3, 3, 1), (3, 0, 1)]]
    yield row("Range", 11, *f32([0, 0.3, 0.1]), expected=f32([0, 0.1, 0.2]))
    yield from [row("Tile", 13, x, repeats) for repeats in [[2, 3, 1], [1, 1, 1], [1, 0, 2]]]
    yield row("Slice", 9, x, starts=[1, -4], ends=[99, -1], axes=[0, 2])
    yield row("Slice", 13, x, [-1, 9], [-END, 0], [-1, 0], [-4, -1])
    yield from [row("Split", 7, x, axis=2, split=[1, 0, 5], outputs=3), row("Split", 11, x, axis=-1, outputs=2)]
    yield row("Split", 18, floats(7), num_outputs=3, outputs=3)
    yield from [row("Squeeze", 7, x, axes=[1]), row("Squeeze", 11, x), row("Unsqueeze", 11, x, axes=[-1, 0])]


@pytest.mark.parametrize("family", [functions, reductions, sorting, indexing, shapes])
def test_results(poptorch, tmp_path, family):
    everything = sorted(filter(None, family()), key=lambda each: each.opset)
    for _, group in itertools.groupby(everything, key=lambda each: each.opset):
        rows = list(group)
        run(poptorch, tmp_path, rows)
        with np.load(tmp_path / "out.npz") as found:
            for at, each in enumerate(rows):
                for number, expected in enumerate(expected_of(each)):
                    value, settings = found[f"y{at}_{number}"], {"err_msg": str(each), "strict": True}
                    if expected.dtype.kind == "f":
                        np.testing.assert_allclose(value, expected, rtol=1e-5, atol=1e-5, **settings)
                    else:
                        np.testing.assert_array_equal(value, expected, **settings)


OUT_OF_RANGE = "is out of range for an axis of size"


@pytest.mark.parametrize(
    ("each", "message"),
    [
        (row("GatherND", 13, floats(3, 4), np.array([[0, 4]])), f"index 4 {OUT_OF_RANGE} 4"),
        (row("GatherND", 13, floats(3, 4), np.array([[0], [4], [0]]), batch_dims=1), f"index 4 {OUT_OF_RANGE} 4"),
        (row("ScatterND", 13, floats(3, 4), np.array([[1, -5]]), floats(1)), f"index -5 {OUT_OF_RANGE} 4"),
        (row("GatherElements", 13, floats(3, 4), np.array([[4]]), axis=1), f"index 4 {OUT_OF_RANGE} 4"),
        (row("TensorScatter", 24, floats(1, 4, 2), floats(1, 2, 2), np.array([3])), f"index 4 {OUT_OF_RANGE} 4"),
        (row("TensorScatter", 24, floats(1, 4, 2), floats(1, 2, 2), np.array([-1])), OUT_OF_RANGE),
        (row("ReverseSequence", 10, floats(3, 1), np.array([4])), OUT_OF_RANGE),
        (row("ReverseSequence", 10, floats(3, 1), np.array([-1])), OUT_OF_RANGE),
        (row("Mod", 13, np.array([1]), np.array([0])), "divided by zero"),
        (row("TopK", 11, floats(3), [4], outputs=2), "must be one number from 0 to 3"),
        (row("Range", 11, 0, 5, 0), "never end"),
        (row("Split", 13, floats(6), [7, -1], outputs=2), "cannot be cut into 2 parts"),
        (row("Split", 13, floats(7), outputs=2), "cannot be cut into 2 parts"),
        (row("ScatterND", 16, floats(3), [[1]], floats(1), reduction="max"), "ScatterND with reduction=max"),
        (row("BitShift", 11, np.uint8([1]), np.uint8([1]), direction="UP"), "BitShift with direction=UP"),
    ],
    ids=lambda value: getattr(value, "op", ""),
)
def test_bad_values_are_errors(poptorch, tmp_path, each, message):
    assert message in run(poptorch, tmp_path, [each], status=1).stderr


PAIRS = np.array([[0, 1], [-1, 2], [0, 1]])


@pytest.mark.parametrize(
    ("each", "function"),
    [
        (row("Gather", 13, floats(2, 3), -1, axis=-1), lambda w: w[:, -1]),
        (row("GatherND", 13, floats(2, 3, 2), PAIRS.tolist()), lambda w: w[PAIRS[:, 0], PAIRS[:, 1]]),
        (row("ReduceL2", 18, f32([[0, 0], [3, 4]]), [1]), lambda w: w.norm(dim=1, keepdim=True)),
        (row("ReduceLogSumExp", 18, f32([[90, 91, -99]]), [1]), lambda w: w.logsumexp(1, keepdim=True)),
        (row("CumProd", 26, f32([2, 0, 3, 0]), 0, reverse=1), lambda w: w.flip(0).cumprod(0).flip(0)),
        (row("TopK", 11, floats(2, 5), [2], outputs=2), lambda w: w.topk(2).values),
        (row("Tile", 13, floats(2, 3), [2, 2]), lambda w: w.repeat(2, 2)),
        (row("Compress", 11, floats(3, 2), [True, False, True], axis=0), lambda w: w[[0, 2]]),
    ],
    ids=lambda value: getattr(value, "op", ""),
)
def test_gradients_are_pytorchs(poptorch, tmp_path, each, function):
    weight = torch.tensor(each.operands[0], requires_grad=True)
    result = function(weight)
    factors = floats(1, *result.shape)
    (result * torch.tensor(factors)).sum().backward()

    model, _ = model_of([each])
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(each.operands[0], "x0_0"))
    graph.input[0].CopyFrom(helper.make_tensor_value_info("factors", TensorProto.FLOAT, factors.shape))
    graph.node.append(helper.make_node("Mul", ["y0_0", "factors"], ["terms"]))
    graph.node.append(helper.make_node("ReduceSum", ["terms"], ["loss"], keepdims=0))
    del graph.output[1:]
    graph.output[0].name = "loss"
    onnx.save(model, tmp_path / "model.onnx")
    np.save(tmp_path / "factors.npy", factors)
    sgd = ["--optimizer", "sgd", "--lr", 1, "--steps", 1]
    poptorch("train", "model.onnx", "--input", "factors.npy", "--loss", "output:loss", *sgd, "--save", "new.onnx")
    trained = numpy_helper.to_array(onnx.load(tmp_path / "new.onnx").graph.initializer[0])
    np.testing.assert_allclose(each.operands[0] - trained, weight.grad, atol=2e-5)
