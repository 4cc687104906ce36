"""Runs the `onnx` package's own node cases through the command. Each must give the right result, or be refused.

Usage: cargo xtask onnx-cases [PATTERN]

PATTERN is a regular expression, searched for in each case's name and in its ops' names.
"""

import argparse
import os
import pickle
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# These count the overhang of a last window as padding. ONNX Runtime and PyTorch do not, and nor do we.
DISPUTED = ("test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",)

# These hold NumPy's rounding noise, 1.9e-7, where the transform is exactly 0, and allow an error of only 1e-7. NumPy
# transforms f32 in f32, so their expected values are worked out again in f64.
NOISY = ("test_dft_inverse", "test_dft_inverse_opset19")

# These expect the very numbers of NumPy's generator, so only what each element may be can be checked.
DRAWN_BY_NUMPY = re.compile(r"test_(training_dropout(_default)?(_mask)?|bernoulli.*)")


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict
    outputs: dict
    rtol: float
    atol: float

    @property
    def ops(self):
        return {node.op_type for node in self.model.graph.node}


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def is_plain(value):
    """Whether it is a tensor of numbers of 8 bits or more, leaving out the 8-bit floats."""
    if not isinstance(value, np.ndarray | np.generic):
        return False
    return value.dtype.name == "bfloat16" or (value.dtype.isbuiltin == 1 and value.dtype.kind in "biuf")


def collect():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases(None)
    for case in found:
        graph = case.model.graph
        inputs, outputs = ([as_array(value) for value in values] for values in case.data_sets[0])
        are_tensors = all(each.type.HasField("tensor_type") for each in [*graph.input, *graph.output])
        if are_tensors and all(map(is_plain, inputs + outputs)):
            inputs = {each.name: np.asarray(value) for each, value in zip(graph.input, inputs, strict=True)}
            outputs = {each.name: np.asarray(value) for each, value in zip(graph.output, outputs, strict=True)}
            yield case.name, case.model, inputs, outputs, case.rtol, case.atol


def plain_cases():
    """The cases whose inputs and outputs are plain numeric tensors. Making them is slow, so they are kept."""
    kept = Path(sys.prefix) / f"node-cases-{onnx.__version__}.pickle"
    if not kept.exists():
        partial = kept.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(list(collect())))
        partial.replace(kept)
    return [Case(*fields) for fields in pickle.loads(kept.read_bytes())]


def through_f32(case):
    """The model and its inputs with every bf16 input and output cast to f32, as NumPy's files have no bf16."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, inputs = model.graph, dict(case.inputs)
    for each in graph.input:
        if each.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            wide = f"{each.name} as f32"
            graph.node.insert(0, helper.make_node("Cast", [wide], [each.name], to=TensorProto.BFLOAT16))
            inputs[wide] = inputs.pop(each.name).astype(np.float32)
            each.name, each.type.tensor_type.elem_type = wide, TensorProto.FLOAT
    for each in graph.output:
        if each.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            wide = f"{each.name} as f32"
            graph.node.append(helper.make_node("Cast", [each.name], [wide], to=TensorProto.FLOAT))
            each.name, each.type.tensor_type.elem_type = wide, TensorProto.FLOAT
    return model, inputs


def expected_outputs(case, found):
    expected = list(case.outputs.values())
    if case.name in DISPUTED:
        import onnxruntime

        return onnxruntime.InferenceSession(case.model.SerializeToString()).run(None, case.inputs)
    if case.name in NOISY:
        x = case.inputs["x"].astype(np.float64)
        y = np.fft.ifft(x[..., 0] + 1j * x[..., 1], axis=1)
        exact = np.stack([y.real, y.imag], -1).astype(np.float32)
        np.testing.assert_allclose(exact, expected[0], rtol=case.rtol, atol=1e-6, err_msg="not the case's transform")
        return [exact]
    if DRAWN_BY_NUMPY.fullmatch(case.name):
        x, *others = case.inputs.values()
        is_one = found[0] != 0
        assert 0 < is_one.sum() < is_one.size, "every draw is the same"
        return [x * is_one / (1 - others[0]), is_one][: len(expected)] if others else [is_one.astype(expected[0].dtype)]
    return expected


def compare(case, found):
    for name, value, expected in zip(case.outputs, found, expected_outputs(case, found), strict=True):
        rtol = case.rtol
        if expected.dtype.name == "bfloat16":
            # As in the package's own runner, which allows two units in the last place.
            expected, rtol = expected.astype(np.float32), max(rtol, 2**-6)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(value, expected, rtol=rtol, atol=case.atol, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(value, expected, err_msg=name, strict=True)


def check(case, binary, as_constants=False):
    """Returns `passed`, `refused` or `wrong`, and the reason."""
    model, inputs = through_f32(case)
    if as_constants:
        values = [onnx.numpy_helper.from_array(value, name) for name, value in inputs.items()]
        for value in values:
            model.graph.node.insert(0, helper.make_node("Constant", [], [value.name], value=value))
        del model.graph.input[:]
        inputs = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(model, folder / "model.onnx")
        np.savez(folder / "in.npz", **inputs)
        command = [binary, "run", "model.onnx", *(["--input", "in.npz"] if inputs else []), "--output", "out.npz"]
        done = subprocess.run([*command, "--threads", "1"], cwd=folder, capture_output=True, text=True, timeout=120)
        if done.returncode != 0:
            is_refusal = done.returncode == 1 and "bug" not in done.stderr
            return "refused" if is_refusal else "wrong", " ".join(done.stderr.split())
        with np.load(folder / "out.npz") as saved:
            found = [saved[output.name] for output in model.graph.output]
    try:
        compare(case, found)
    except AssertionError as difference:
        return "wrong", " ".join(str(difference).split())
    return "passed", ""


def check_all(cases, binary, as_constants=False):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda case: check(case, binary, as_constants), cases))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--constants", action="store_true", help="give the inputs as Constant nodes, so that all folds")
    args = parser.parse_args()
    cases = [case for case in plain_cases() if any(re.search(args.pattern, text) for text in [case.name, *case.ops])]
    verdicts = check_all(cases, Path(os.environ["POPTORCH_BIN"]).resolve(), args.constants)
    for case, (verdict, reason) in zip(cases, verdicts, strict=True):
        if verdict != "passed":
            print(f"{verdict:8}{case.name}: {reason[:300]}")
    counts = Counter(verdict for verdict, _ in verdicts)
    share = counts["passed"] / max(len(cases), 1)
    print(
        f"{counts['passed']} of {len(cases)} passed ({share:.1%}), {counts['refused']} refused, {counts['wrong']} wrong"
    )
    return 1 if counts["wrong"] or not cases else 0


if __name__ == "__main__":
    sys.exit(main())
