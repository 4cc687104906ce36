"""The `onnx` package's own cases for every op that loads: each gives the right result, or is refused by name."""

import re
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case.node import collect_testcases

OPS = """
    Abs Add And AveragePool BatchNormalization Cast CastLike Ceil Celu Clip Concat Constant ConstantOfShape Conv Div
    Dropout Elu Equal Erf Exp Expand Flatten Floor Gather Gelu Gemm GlobalAveragePool GlobalMaxPool Greater
    GreaterOrEqual HardSigmoid HardSwish Identity IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax
    MatMul Max MaxPool Mean Min Mish Mul Neg NegativeLogLikelihoodLoss Not Or PRelu Pad Pow Reciprocal ReduceL1
    ReduceL2 ReduceLogSum ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Selu Shape
    Sigmoid Size Slice Softmax SoftmaxCrossEntropyLoss Softplus Softsign Split Sqrt Squeeze Sub Sum Swish Tanh
    Transpose Unsqueeze Where Xor
"""

# The only refusals that are expected.
LIMITS = re.compile(
    r"Dropout with training mode on and a mask|MaxPool with output 2|Loss with (reduction=(none|sum)|class weights)"
    r"|Pad with (mode=(edge|reflect|wrap)|the input `axes`)|Gemm with a first factor that is not a matrix"
)

# This case counts the overhang of a last window as padding. ONNX Runtime and PyTorch do not, and nor do we.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"

# These expect the very numbers of NumPy's generator, so only each element's two possible values can be checked.
DRAWN_BY_NUMPY = ("test_training_dropout", "test_training_dropout_default")


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]


def is_plain(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype.isbuiltin == 1 and value.dtype.kind in "biuf"


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def must_be_constant(op, position):
    """Whether an input decides a shape or a mode, which a compiled program cannot leave open."""
    shaped = op in ("Dropout", "Expand", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze") or op.startswith("Reduce")
    return op == "ConstantOfShape" or (shaped and position > 0) or (op == "Pad" and position in (1, 3))


def check(case, poptorch, folder):
    """Returns whether the case was compared: those with exotic types or within the known limits are not."""
    inputs, outputs = ([as_array(value) for value in values] for values in case.data_sets[0])
    if not all(map(is_plain, inputs + outputs)):
        return False
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    # A case states the opset in which its op last changed.
    model.opset_import[0].version = max(model.opset_import[0].version, 7)
    node, given = model.graph.node[0], dict(zip((each.name for each in model.graph.input), inputs, strict=True))
    if case.name == DISPUTED:
        outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, given)
    constants = [name for position, name in enumerate(node.input) if must_be_constant(node.op_type, position)]
    for name in list(given):
        # The command takes no data without rows.
        if name in constants or given[name].shape[:1] == (0,):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(given.pop(name)), name))
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "in.npz", **given)
    try:
        poptorch("run", "model.onnx", *(["--input", "in.npz"] if given else []), "--output", "out.npz")
    except AssertionError as failure:
        if LIMITS.search(str(failure)):
            return False
        raise AssertionError(f"{case.name}: {failure}") from None
    with np.load(folder / "out.npz") as found:
        if case.name in DRAWN_BY_NUMPY:
            is_kept = found[node.output[0]] != 0
            assert 0 < is_kept.sum() < is_kept.size
            outputs = [inputs[0] * is_kept / (1 - inputs[1])]
        for output, expected in zip(model.graph.output, outputs, strict=True):
            np.testing.assert_allclose(
                found[output.name], expected, rtol=case.rtol, atol=case.atol, err_msg=case.name, strict=True
            )
    return True


@pytest.mark.parametrize("op", OPS.split())
def test_node_cases(op, cases, poptorch, tmp_path):
    own = [case for case in cases if case.model.graph.node[0].op_type == op]
    assert sum(check(case, poptorch, tmp_path) for case in own) > 0
