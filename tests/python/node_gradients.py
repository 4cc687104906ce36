"""Checks each op's gradient, on the `onnx` package's node cases, against finite differences in f64.

A case's differentiable inputs move along one random direction, by a distance that a weight gives. One step of SGD at a
rate of 1 then shows the slope of a random sum of the outputs.
"""

import copy
import functools
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from node_cases import plain_cases
from onnx import TensorProto, helper, numpy_helper

# Far enough from a case's own values, which are often ties and kinks.
DISTANCE = 0.013
# Steps, with their tolerances. The wider one is for ops that work in f32 inside.
STEPS = {1e-6: {"rtol": 1e-5, "atol": 1e-7}, 1e-3: {"rtol": 2e-3, "atol": 2e-4}}
# A training step changes what these compute, so they are checked against PyTorch.
MODAL = {"BatchNormalization", "Dropout"}
# Their one float result is a scale or a multiple of one, and scales get no gradient, so that codes keep their meaning.
QUANTISED = {"DequantizeLinear", "DynamicQuantizeLinear"}
# Inputs that are held still. As in torchvision, boxes get no gradient. A range's limit decides only its size.
FIXED = {("RoiAlign", 1), ("Range", 1)}
NOT_DIFFERENTIABLE = onnx.defs.OpSchema.DifferentiationCategory.NonDifferentiable
FLOATS = (np.float32, np.float64)


def moving_inputs(case):
    """Of the float inputs, the main one, and the others that the specification does not call non-differentiable."""
    (node,) = case.model.graph.node
    formal = onnx.defs.get_schema(node.op_type, case.model.opset_import[0].version, node.domain).inputs
    main = 2 if node.op_type == "OneHot" else 0
    floats = [(at, name) for at, name in enumerate(node.input) if name and case.inputs[name].dtype in FLOATS]
    return {
        name
        for at, name in floats
        if (at == main or formal[min(at, len(formal) - 1)].differentiation_category != NOT_DIFFERENTIABLE)
        and (node.op_type, at) not in FIXED
    }


def in_f64(node):
    """A copy of `node` in whose subgraphs the float constants are f64, as its operands will be."""
    node = copy.deepcopy(node)
    for inner in (inner for attribute in node.attribute for inner in attribute.g.node if inner.op_type == "Constant"):
        if (tensor := inner.attribute[0].t).data_type == TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float64)))
    return node


def is_suitable(case):
    values = [*case.inputs.values(), *case.outputs.values()]
    return (
        len(case.model.graph.node) == 1
        and case.model.graph.node[0].domain == ""
        and not case.ops & (MODAL | QUANTISED)
        and all(value.dtype.kind in "biu" or value.dtype in FLOATS for value in values)
        and all(np.isfinite(value).all() for value in case.outputs.values())
        and any(value.dtype in FLOATS and value.size for value in case.outputs.values())
        and any(case.inputs[name].size for name in moving_inputs(case))
    )


def with_loss(case):
    random, moving, nodes = np.random.default_rng(0), moving_inputs(case), []

    def add(op, *inputs, name=None, **attributes):
        nodes.append(helper.make_node(op, inputs, [name or f"#{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(value, name=None):
        return add("Constant", name=name, value=numpy_helper.from_array(np.asarray(value)))

    distance = add("ReduceSum", add("MatMul", "#x", "#weight"), keepdims=0)
    for name, value in case.inputs.items():
        wide = value.astype(np.float64) if value.dtype == np.float32 else value
        if case.ops == {"Range"} and name == "limit":
            # Half a step back, so that the size stays the same when the others move.
            wide = wide - case.inputs["delta"] / 2
        if name in moving:
            # Equal values must stay equal for Unique, or its size would change.
            direction = np.cos(wide) if case.ops == {"Unique"} else random.uniform(-1, 1, value.shape)
            add("Add", constant(wide), add("Mul", distance, constant(direction)), name=name)
        else:
            constant(wide, name)
    nodes.append(in_f64(case.model.graph.node[0]))
    total = constant(np.zeros(1))
    for name, value in case.outputs.items():
        if value.dtype in FLOATS:
            weighted = add(
                "Mul", add("Cast", name, to=TensorProto.DOUBLE), constant(random.uniform(-1, 1, value.shape))
            )
            total = add("Add", total, add("ReduceSum", weighted, keepdims=0))
    add("Identity", total, name="#loss")
    graph = helper.make_graph(
        nodes,
        case.name,
        [helper.make_tensor_value_info("#x", TensorProto.DOUBLE, [1, 2])],
        [helper.make_tensor_value_info("#loss", TensorProto.DOUBLE, [1])],
        [numpy_helper.from_array(np.array([[1.0], [0.0]]), "#weight")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", max(case.model.opset_import[0].version, 7))])


def check(case, binary):
    """Returns `right`, `flat` (both slopes are zero), `undefined` (off its domain), `refused` or `wrong`, and why."""
    with tempfile.TemporaryDirectory() as name:
        try:
            return compare(case, binary, Path(name))
        except subprocess.CalledProcessError as failure:
            return "refused" if failure.returncode == 1 else "wrong", " ".join(failure.stderr.split())


def compare(case, binary, folder):
    onnx.save(with_loss(case), folder / "model.onnx")

    def run(distance, *args):
        np.save(folder / "x.npy", np.array([[distance, 1.0]]))
        command = [binary, *args, "model.onnx", "--input", "x.npy", "--threads", "1"]
        subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120, check=True)

    def loss(distance):
        run(distance, "run", "--output", "out.npz")
        return float(np.load(folder / "out.npz")["#loss"][0])

    @functools.cache
    def slope(step):
        return (loss(DISTANCE + step) - loss(DISTANCE - step)) / (2 * step)

    narrow = slope(min(STEPS))
    if not np.isfinite(narrow):
        return "undefined", ""
    try:
        sgd = ["--optimizer", "sgd", "--lr", "1", "--steps", "1"]
        run(DISTANCE, "train", "--loss", "output:#loss", *sgd, "--save", "new.onnx")
    except subprocess.CalledProcessError as failure:
        if failure.returncode == 1 and narrow == 0:
            return "flat", ""
        raise
    (weight,) = (each for each in onnx.load(folder / "new.onnx").graph.initializer if each.name == "#weight")
    found = -numpy_helper.to_array(weight)[1, 0]
    if found == 0 and narrow == 0:
        return "flat", ""
    if any(np.isclose(found, slope(step), **tolerances) for step, tolerances in STEPS.items()):
        return "right", ""
    return "wrong", f"the slope is {found}, but differences give {[slope(step) for step in STEPS]}"


def check_all(cases, binary):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda case: check(case, binary), cases))


if __name__ == "__main__":
    chosen = [case for case in plain_cases() if is_suitable(case) and re.search("".join(sys.argv[1:]), *case.ops)]
    verdicts = check_all(chosen, Path(os.environ["POPTORCH_BIN"]).resolve())
    for case, (verdict, reason) in zip(chosen, verdicts, strict=True):
        if verdict != "right":
            print(f"{verdict:10}{case.name}: {reason[:250]}")
    print(dict(Counter(verdict for verdict, _ in verdicts)))
