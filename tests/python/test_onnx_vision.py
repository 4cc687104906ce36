"""Ops on images and signals: seeded sweeps of their settings against ONNX Runtime, and gradients against PyTorch.

The cases of one test are the nodes of one model, so the command runs once for them all.
"""

import itertools
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import torchvision
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

onnxruntime.set_default_logger_severity(4)


@dataclass
class Case:
    op: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    outputs: int = 1
    # From the inputs to the outputs, where ONNX Runtime is not the judge.
    oracle: object = None

    def __str__(self):
        return f"{self.op} {self.attributes} {[x if x is None or x.size < 9 else x.shape for x in self.inputs]}"

    def feeds(self, at):
        return {f"x{at}_{slot}": x for slot, x in enumerate(self.inputs) if x is not None}

    def node(self, at):
        inputs = ["" if x is None else f"x{at}_{slot}" for slot, x in enumerate(self.inputs)]
        return helper.make_node(self.op, inputs, [f"y{at}_{slot}" for slot in range(self.outputs)], **self.attributes)


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def one(self, *choices):
        return choices[self.random.integers(len(choices))]

    def sizes(self, low, high, count):
        return self.random.integers(low, high + 1, count).tolist()

    def floats(self, *shape, low=-1, high=1):
        return self.random.uniform(low, high, shape).astype(np.float32)


def f32(values):
    return np.array(values, np.float32)


def i64(values):
    return np.array(values, np.int64)


def model_of(nodes, inputs, constants, outputs, opset):
    """Every dimension of every input is open."""
    kind = helper.np_dtype_to_tensor_dtype
    inputs = [helper.make_tensor_value_info(name, kind(x.dtype), [None] * x.ndim) for name, x in inputs.items()]
    constants = [numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph(
        nodes, "cases", inputs, list(map(helper.make_empty_tensor_value_info, outputs)), constants
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def model_of_cases(cases, opset):
    """Each case's first operand is an input, and the others are initializers."""
    values = {name: x for at, case in enumerate(cases) for name, x in case.feeds(at).items()}
    inputs = {name: values.pop(name) for name in list(values) if name.endswith("_0")}
    nodes = [case.node(at) for at, case in enumerate(cases)]
    return model_of(nodes, inputs, values, [name for node in nodes for name in node.output], opset), inputs


def expected_of(case, opset):
    if callable(case.oracle):
        return [np.asarray(case.oracle(*case.inputs))]
    model, inputs = model_of_cases([case], opset)
    if case.oracle == "reference":
        return ReferenceEvaluator(model).run(None, inputs)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


@pytest.fixture
def run(poptorch, tmp_path):
    """Returns each case's outputs, or the message if the command is to fail."""

    def run_cases(cases, opset, status=0):
        model, inputs = model_of_cases(cases, opset)
        onnx.save(model, tmp_path / "model.onnx")
        np.savez(tmp_path / "in.npz", **inputs)
        done = poptorch("run", "model.onnx", "--input", "in.npz", "--output", "out.npz", status=status)
        if status:
            return " ".join(done.stderr.split())
        with np.load(tmp_path / "out.npz") as saved:
            return [[saved[name] for name in case.node(at).output] for at, case in enumerate(cases)]

    return run_cases


def assert_close(found, expected, case):
    # One unit in the last place of an f16, which is rounded once.
    rtol = 1e-3 if expected.dtype == np.float16 else 2e-5 * (expected.dtype.kind == "f")
    atol = 2e-5 * max(np.abs(expected).max(initial=0), 1) if expected.dtype.kind == "f" else 0
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=atol, err_msg=str(case), strict=True)


def old_resizes(draw, opset):
    mode = draw.one("nearest", "linear")
    scales = [1.0, 1.0, *(draw.one(1.0, 1.5, 2.0, 3.0, 1.7, *[0.5, 0.6, 0.7] * (opset == 10)) for _ in range(2))]
    x, op = draw.floats(1, 2, *draw.sizes(2, 10, 2)), "Resize" if opset == 10 else "Upsample"
    yield Case(op, [x], {"mode": mode, "scales": scales}) if opset < 9 else Case(op, [x, f32(scales)], {"mode": mode})


def resizes(draw, opset):
    modes = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]
    alignment = draw.one(*modes, "tf_half_pixel_for_nn" if opset < 13 else "half_pixel_symmetric")
    mode = "nearest" if alignment == "tf_half_pixel_for_nn" else draw.one("nearest", "linear", "cubic")
    settings = {"mode": mode, "coordinate_transformation_mode": alignment, "extrapolation_value": 7.0}
    settings["nearest_mode"] = draw.one("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    if mode == "cubic":
        settings |= {"cubic_coeff_a": draw.one(-0.5, -0.75), "exclude_outside": draw.one(0, 1)}
    x, outer = draw.floats(2, 3, *draw.sizes(2, 14, 2)), 2
    if opset >= 18 and draw.one(0, 1):
        settings["axes"], outer = draw.one([2, 3], [3, 2], [-2, -1]), 0
    if opset >= 18 and mode != "nearest":
        settings["antialias"] = draw.one(0, 1)
    roi = f32([*[0] * outer, *draw.floats(2, low=-0.2, high=0.4), *[1] * outer, *draw.floats(2, low=0.6, high=1.2)])
    if draw.one(0, 1):
        operands = [f32([1] * outer + [draw.one(0.5, 0.6, 0.75, 1.3, 1.5, 2, 3) for _ in range(2)])]
    else:
        operands = [f32([]) if opset < 13 else None, i64([2, 3][:outer] + draw.sizes(1, 20, 2))]
        if not outer:
            settings["keep_aspect_ratio_policy"] = draw.one("stretch", "not_larger", "not_smaller")
    # ONNX Runtime departs from the specification on some aspect ratios, and in antialiasing very short axes.
    is_short = settings.get("antialias") and min(x.shape[2:]) < 4
    is_disputed = is_short or settings.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    yield Case("Resize", [x, roi, *operands], settings, oracle="reference" if is_disputed else None)


def window_settings(draw, rank):
    taps = draw.sizes(1, 3, rank)
    settings = {"kernel_shape": taps, "strides": draw.sizes(1, 3, rank)}
    settings["auto_pad"] = draw.one("NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if settings["auto_pad"] == "NOTSET":
        settings["pads"] = [draw.one(*range(size)) for size in taps * 2]
    if settings["auto_pad"].startswith("SAME"):
        # With gaps between the windows ONNX Runtime crops, where the specification has no padding.
        settings["strides"] = list(map(min, zip(settings["strides"], taps, strict=True)))
    else:
        settings["dilations"] = draw.sizes(1, 2, rank)
    return settings


def convolutions(draw, opset):
    rank, groups, (each, outputs) = draw.one(1, 2, 2, 3), draw.one(1, 1, 2, 3), draw.sizes(1, 4, 2)
    settings = window_settings(draw, rank) | {"group": groups}
    x, taps = draw.floats(2, groups * each, *draw.sizes(5, 8, rank)), settings["kernel_shape"]
    bias = draw.one(None, draw.floats(groups * outputs))
    yield Case("Conv", [x, draw.floats(groups * outputs, each, *taps), bias], settings)
    settings = settings | {"output_padding": [draw.one(*range(stride)) for stride in settings["strides"]]}
    if draw.one(0, 0, 1) and settings["auto_pad"] != "VALID":
        settings.pop("pads", None)
        steps = zip(x.shape[2:], settings["strides"], strict=True)
        settings["output_shape"] = [(size - 1) * stride + draw.one(-1, 0, 1) for size, stride in steps]
    yield Case("ConvTranspose", [x, draw.floats(groups * each, outputs, *taps), bias], settings)


def pools(draw, opset):
    rank = draw.one(1, 2, 2, 3)
    settings, x = window_settings(draw, rank), draw.floats(2, 3, *draw.sizes(5, 9, rank))
    if opset < 19:
        settings.pop("dilations", None)
    elif settings["auto_pad"] == "NOTSET":
        settings["ceil_mode"] = draw.one(0, 1)
    ties = draw.one(x, np.round(x * 2), (x * 100).astype(np.int8) if opset >= 12 else x)
    yield Case("MaxPool", [ties], settings | {"storage_order": draw.one(0, 1)}, outputs=2)
    yield Case("AveragePool", [x], settings | {"count_include_pad": draw.one(0, 1)})
    yield Case("LpPool", [x], settings | {"p": draw.one(1, 2, 3)})
    yield Case("GlobalLpPool", [x], {"p": draw.one(1, 2, 3)})
    indices = draw.random.permutation(x.size * 2**rank)[: x.size].reshape(x.shape)
    yield Case("MaxUnpool", [x, indices], {"kernel_shape": [2] * rank, "strides": [2] * rank})


def pads(draw, opset):
    mode, x = draw.one("constant", "edge", "reflect", *["wrap"] * (opset >= 19)), draw.floats(*draw.sizes(5, 7, 3))
    if opset < 11:
        yield Case("Pad", [x], {"mode": mode, "pads": draw.sizes(-1, 2, 6), "value": 1.5})
        return
    x, axes = draw.one(x, (x * 9).astype(np.int32)), draw.one(None, i64([-1, 0]), i64([1]))
    operands = [i64(draw.sizes(-1, 2, 6 if axes is None else 2 * len(axes))), draw.one(None, np.array(3, x.dtype))]
    yield Case("Pad", [x, *operands, axes], {"mode": mode})
    yield Case("CenterCropPad", [x, i64(draw.sizes(1, 11, 2))], {"axes": [-1, 0]})
    if mode != "constant":
        wide = draw.sizes(0, 15, 6)
        yield Case("Pad", [x, i64(wide)], {"mode": mode}, oracle=lambda x, by: np.pad(x, by.reshape(2, 3).T, mode))


def norms(draw, opset):
    x, scale, bias = draw.floats(2, 6, *draw.sizes(2, 5, draw.one(1, 2, 3))) + 1, draw.floats(6), draw.floats(6)
    yield Case("InstanceNormalization", [x, scale, bias], {"epsilon": 0.01})
    groups = draw.one(1, 2, 3, 6)
    count = groups if opset < 21 else 6

    def grouped(x, *vectors):
        vectors = [torch.tensor(vector.repeat(6 // count)) for vector in vectors]
        return F.group_norm(torch.tensor(x), groups, *vectors)

    yield Case("GroupNormalization", [x, scale[:count], bias[:count]], {"num_groups": groups}, oracle=grouped)
    settings = {"size": draw.one(1, 2, 3, 4, 5, 15), "alpha": 0.7, "beta": draw.one(0.5, 0.75), "bias": 1.5}
    yield Case("LRN", [x], settings, oracle="reference")
    yield Case("LpNormalization", [x * (x > 1.3)], {"p": draw.one(1, 2), "axis": draw.one(-1, 0, 1)})
    yield Case("MeanVarianceNormalization", [x], {"axes": draw.one([0, 1], [1], [1, 2])}, oracle="reference")
    yield Case("BatchNormalization", [x.astype(np.float16), scale, bias, bias, scale + 2], oracle="reference")


def rearrangements(draw, opset):
    block, rank = draw.one(1, 2, 3), draw.one(1, 2, 3)
    x = draw.floats(2, 2 * block**2, 2 * block, 3 * block)
    yield Case("DepthToSpace", [x], {"blocksize": block, "mode": draw.one("DCR", "CRD")})
    yield Case("SpaceToDepth", [x], {"blocksize": block})
    image, taps, pads = i64(draw.sizes(5, 7, rank)), i64(draw.sizes(1, 3, rank)), i64(draw.sizes(0, 2, 2 * rank))
    settings = {"strides": draw.sizes(1, 3, rank), "dilations": draw.sizes(1, 2, rank), "pads": pads.tolist()}
    windows = (image + pads[:rank] + pads[rank:] - (taps - 1) * settings["dilations"] - 1) // settings["strides"] + 1
    # ONNX Runtime departs from the specification in some cases of one or three axes.
    operands = [draw.floats(2, 2 * taps.prod(), windows.prod()), image, taps]
    yield Case("Col2Im", operands, settings, oracle=None if rank == 2 else "reference")


def samplers(draw, opset):
    mode, border = draw.one("bilinear", "nearest", "bicubic"), draw.one("zeros", "border", "reflection")
    rank, corners = 2 if mode == "bicubic" or opset < 20 else draw.one(2, 3), draw.one(0, 1)
    x, grid = draw.floats(2, 3, *draw.sizes(1, 6, rank)), draw.floats(2, *draw.sizes(1, 4, rank), rank) * draw.one(1, 4)
    settings = {"mode": mode.removeprefix("bi" * (opset >= 20)), "padding_mode": border, "align_corners": corners}
    yield Case(
        "GridSample",
        [x, grid],
        settings,
        oracle=lambda *operands: F.grid_sample(*map(torch.tensor, operands), mode, border, bool(corners)),
    )
    if opset < 20:
        return
    size = i64([2, 3, *draw.sizes(2, 5, rank)])
    yield Case("AffineGrid", [draw.floats(2, rank, rank + 1), size], {"align_corners": corners})
    taps, pads, (groups, spreads) = i64(draw.sizes(1, 3, 2)), i64(draw.sizes(0, 2, 4)), draw.sizes(1, 2, 2)
    settings = {"strides": draw.sizes(1, 2, 2), "dilations": draw.sizes(1, 2, 2), "pads": pads.tolist()}
    windows = (i64([5, 6]) + pads[:2] + pads[2:] - (taps - 1) * settings["dilations"] - 1) // settings["strides"] + 1
    offsets, mask = (draw.floats(2, spreads * taps.prod() * parts, *windows) * 2 for parts in (2, 1))
    operands = [draw.floats(2, 4, 5, 6), draw.floats(6, 4 // groups, *taps), offsets, draw.one(None, draw.floats(6))]
    yield Case("DeformConv", [*operands, draw.one(None, mask)], settings | {"group": groups, "offset_group": spreads})


def detectors(draw, opset):
    x, corners, samples = draw.floats(2, 3, 9, 11), draw.floats(5, 2, low=-3, high=12), i64(draw.sizes(0, 1, 5))
    boxes, scale = np.hstack([corners, corners + draw.floats(5, 2, low=0, high=12)]), draw.one(1.0, 0.5)
    settings = {"mode": draw.one("avg", "max"), "sampling_ratio": draw.one(0, 1, 2), "spatial_scale": scale}
    if opset >= 16:
        settings["coordinate_transformation_mode"] = draw.one("half_pixel", "output_half_pixel")
    yield Case("RoiAlign", [x, boxes, samples], settings | {"output_height": 2, "output_width": 3})
    regions = np.hstack([f32(samples)[:, None], boxes])
    yield Case("MaxRoiPool", [x, regions], {"pooled_shape": [3, 2], "spatial_scale": scale})


def suppressions(draw, opset):
    count = draw.one(1, 30, 2000)
    boxes, scores = draw.floats(2, count, 4, low=0), np.round(draw.floats(2, 3, count), 1)
    limits = [i64([draw.one(0, 3, 2**63 - 1, 2**63 - 1)]), f32([draw.one(0, 0.3, 0.6)]), draw.one(None, f32([0.5]))]
    yield Case("NonMaxSuppression", [boxes, scores, *limits], {"center_point_box": draw.one(0, 1)})


def signals(draw, opset):
    def spectrum(transform, x):
        y = transform(x[..., 0].astype(np.complex128) + 1j * x[..., 1] if x.shape[-1] == 2 else np.float64(x[..., 0]))
        return f32(np.stack([y.real, y.imag], -1) if np.iscomplexobj(y) else y[..., None])

    length = draw.one(1, 2, 5, 12, 400, 512, 521, 1042, 2048)
    for inverse, half in itertools.product((0, 1), repeat=2):
        fft = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][half]
        axis, shape = draw.one(0, 1, 2), [2, 3, 2, 1 + inverse if half else draw.one(1, 2)]
        shape[axis] = max(length + draw.one(0, 0, 3, -3), 1)
        settings, operands = {"inverse": inverse, "onesided": half}, [draw.floats(*shape), i64(length)]
        yield Case(
            "DFT",
            operands + [i64(axis - 4)] * (opset >= 20),
            settings | ({"axis": axis} if opset < 20 else {}),
            oracle=lambda x, *_, fft=fft, axis=axis: spectrum(lambda x: fft(x, length, axis), x),
        )
    frame, step = draw.one((400, 160), (512, 128), (32, 1), (7, 9))
    window = draw.one(None, draw.floats(frame))

    def stft(x):
        frames = np.lib.stride_tricks.sliding_window_view(x, frame, 1)[:, ::step]
        return np.fft.rfft(frames * (1 if window is None else window))

    operands = [draw.floats(2, frame + 3 * step + 1, 1), i64(step), window, i64(frame)]
    yield Case("STFT", operands, oracle=lambda x, *_: spectrum(stft, x))
    yield Case("Det", [draw.floats(*draw.one((3, 1, 1), (2, 2), (2, 3, 5, 5)))], oracle=np.linalg.det)


def tables(draw, opset):
    op = draw.one("HannWindow", "HammingWindow", "BlackmanWindow")
    yield Case(op, [i64(draw.one(2, 7, 400))], {"periodic": draw.one(0, 1)})
    operands = [i64(draw.one(8, 80)), i64(draw.one(400, 512)), i64(16000), f32(draw.one(0, 125)), f32(7600)]
    yield Case("MelWeightMatrix", operands)


# A family of cases, an opset, and how many to draw.
SWEEPS = [
    *[(old_resizes, opset, 15) for opset in (7, 9, 10)],
    (resizes, 11, 60), (resizes, 19, 150), (convolutions, 10, 15), (convolutions, 22, 40), (pools, 9, 10),
    (pools, 19, 40), (pads, 10, 15), (pads, 19, 30), (norms, 18, 8), (norms, 21, 8), (rearrangements, 18, 10),
    (samplers, 16, 15), (samplers, 20, 20), (detectors, 10, 10), (detectors, 16, 20), (suppressions, 11, 8),
    (signals, 17, 4), (signals, 20, 8), (tables, 17, 6),
]  # fmt: skip


@pytest.mark.parametrize(("family", "opset", "count"), SWEEPS)
def test_random_settings_give_the_right_results(run, family, opset, count):
    draw = Draw(opset)
    cases = [case for _ in range(count) for case in family(draw, opset)]
    for case, outputs in zip(cases, run(cases, opset), strict=True):
        for found, expected in zip(outputs, expected_of(case, opset), strict=True):
            assert_close(found, expected, case)


def test_known_results_at_the_corners_of_the_specification(run):
    ramp, box = f32([[[1, 2, 3, 4, 5]]]), f32([[0, 0, 3, 3]])
    overhang = {"kernel_shape": [2], "strides": [2], "ceil_mode": 1}
    spaced = {"strides": [2], "auto_pad": "SAME_UPPER"}
    rows = [
        (Case("AveragePool", [ramp], overhang | {"count_include_pad": 1}), f32([[[1.5, 3.5, 5]]])),
        (Case("AveragePool", [ramp], overhang | {"count_include_pad": 1, "pads": [1, 1]}), f32([[[0.5, 2.5, 4.5]]])),
        (Case("LpPool", [ramp], overhang | {"p": 1}), f32([[[3, 7, 5]]])),
        (Case("MaxPool", [-ramp], overhang | {"pads": [1, 1]}), f32([[[-1, -2, -4]]])),
        (Case("ConvTranspose", [ramp[..., :2], f32([[[3]]]), f32([1])], spaced), f32([[[4, 1, 7, 1]]])),
        (Case("Resize", [np.arange(10), None, f32([0.7])], {"nearest_mode": "floor"}), i64([0, 1, 3, 4, 5, 7, 8])),
        (Case("Resize", [np.uint8([0, 255]), None, f32([2])], {"mode": "linear"}), np.uint8([0, 64, 191, 255])),
        (Case("Resize", [np.uint8([0, 255]), None, f32([2])], {"mode": "cubic"}), np.uint8([0, 58, 197, 255])),
        (Case("Resize", [np.ones((0, 2), "f"), None, f32([1, 2])], {"mode": "linear"}), np.ones((0, 4), "f")),
        (Case("Pad", [np.array([True, False]), i64([1, 2])], {"mode": "edge"}), np.array([1, 1, 0, 0, 0], bool)),
        (Case("Pad", [f32([]), i64([1, 1]), f32(2)]), f32([2, 2])),
        (Case("GridSample", [ramp, f32([[[np.inf], [-1e30], [0]]])]), f32([[[0, 0, 3]]])),
        (Case("RoiAlign", [np.ones((1, 2, 4, 4), "f"), box[:0], i64([])]), np.ones((0, 2, 1, 1), "f")),
        (Case("NonMaxSuppression", [box[None, :0], f32([[[]]]), i64([5])]), np.ones((0, 3), np.int64)),
        (Case("LpNormalization", [f32([[3e30, 4e30], [3e-30, -4e-30]])]), f32([[0.6, 0.8], [0.6, -0.8]])),
        (Case("GlobalLpPool", [np.float16([[[3000, 4000]]])]), np.float16([[[5000]]])),
        (Case("InstanceNormalization", [np.float16([[[0, 1000]]]), *np.float16([[2], [1]])]), np.float16([[[-1, 3]]])),
    ]
    for (case, expected), (found,) in zip(rows, run([case for case, _ in rows], 22), strict=True):
        assert_close(found, expected, case)


def test_a_batch_norm_of_opset_7_may_have_statistics_for_each_position(run):
    draw = Draw(0)
    case = Case("BatchNormalization", [draw.floats(2, 3, 4), *draw.floats(4, 3, 4, low=0.5)], {"spatial": 0})
    assert_close(run([case], 7)[0][0], expected_of(case, 7)[0], case)


IMAGE = np.ones((1, 2, 4, 4), np.float32)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (Case("Resize", [IMAGE, None, f32([1, 1, 2, 2])], {"mode": "area"}), "Resize with mode=area"),
        (Case("Resize", [IMAGE, None, f32([1, 1, -2, 2])]), "above 0"),
        (Case("Resize", [IMAGE, None, f32([1, 1, 2, 2]), i64([1, 2, 8, 8])]), "not both"),
        (Case("Resize", [IMAGE, None, f32([1, 1, 1, 1e30])]), "cannot be resized"),
        (Case("ConvTranspose", [IMAGE, IMAGE]), "the filters' first axis has 1"),
        (Case("Pad", [IMAGE, i64([-4, 1]), None, i64([2])], {"mode": "edge"}), "crop less"),
        (Case("MaxUnpool", [IMAGE, i64(IMAGE) * 999], {"kernel_shape": [2, 2]}), "999"),
        (Case("GroupNormalization", [IMAGE, f32([1, 1]), f32([1, 1])], {"num_groups": 3}), "3 equal groups"),
        (Case("RoiAlign", [IMAGE, f32([[0, 0, 3, 3]]), i64([1])]), "lies on image 1"),
        (Case("RoiAlign", [IMAGE, f32([[0, 0, 3, 1e12]]), i64([0])]), "clip the boxes"),
        (Case("Det", [IMAGE[..., :3]]), "two equal sizes"),
    ],
    ids=lambda value: getattr(value, "op", ""),
)
def test_bad_operands_are_named(run, case, words):
    assert words in run([case], 22, status=1)


@pytest.fixture
def train(poptorch, tmp_path):
    """Trains all the cases' float operands by SGD, and returns them. The loss is the sum of outputs times `factors`."""

    def train_cases(cases, factors, fixed=(), steps=1, rate=1):
        nodes, weights, constants, total = [], {}, {}, "zero"
        for at, (case, factor) in enumerate(zip(cases, factors, strict=True)):
            constants[f"factor{at}"] = factor
            for slot, (name, x) in enumerate(case.feeds(at).items()):
                is_fixed = x.dtype.kind != "f" or (case.op in fixed and slot > 0)
                (constants if is_fixed else weights)[name] = x
            node = case.node(at)
            if case.op == "GridSample":
                # A stored grid is taken for a fixed table, unless it is added to something.
                nodes.append(helper.make_node("Add", [node.input[1], "zero"], [f"grid{at}"]))
                node.input[1] = f"grid{at}"
            nodes += [
                node,
                helper.make_node("Mul", [f"y{at}_0", f"factor{at}"], [f"terms{at}"]),
                helper.make_node("ReduceSum", [f"terms{at}"], [f"sum{at}"], keepdims=0),
                helper.make_node("Add", [total, f"sum{at}"], [total := f"total{at}"]),
            ]
        nodes[:0] = [
            helper.make_node("Constant", [], [k], value=numpy_helper.from_array(x)) for k, x in constants.items()
        ]
        onnx.save(model_of(nodes, {"zero": f32([0])}, weights, [total], 22), tmp_path / "model.onnx")
        np.save(tmp_path / "zero.npy", f32([0]))
        settings = ["--loss", f"output:{total}", "--optimizer", "sgd", "--lr", rate, "--steps", steps]
        poptorch("train", "model.onnx", "--input", "zero.npy", "--batch-size", 1, *settings, "--save", "new.onnx")
        return {each.name: numpy_helper.to_array(each) for each in onnx.load(tmp_path / "new.onnx").graph.initializer}

    return train_cases


def test_a_depthwise_convolution_gives_each_filter_its_own_gradient(train):
    operands = [np.ones((1, 4, 6, 6), np.float32), np.ones((4, 1, 3, 3), np.float32)]
    trained = train([Case("Conv", operands, {"group": 4, "strides": [2, 2], "pads": [1] * 4})], [f32(1)])
    np.testing.assert_array_equal(1 - trained["x0_1"], [[[[4, 6, 6], [6, 9, 9], [6, 9, 9]]]] * 4)


def differentiable_cases():
    """Each has PyTorch's function as its oracle."""
    draw = Draw(1)
    x, vectors, boxes = draw.floats(2, 4, 7, 6), list(draw.floats(2, 4)), f32([[0.3, 1, 5, 6.2], [-2, 2, 3, 9]])

    def case(op, inputs, function, **attributes):
        return Case(op, inputs, attributes, oracle=function)

    def resize(size, mode, theirs, settings, **attributes):
        function = lambda x, *_: F.interpolate(x, size, mode=theirs, **settings)  # noqa: E731
        return case("Resize", [x, None, None, i64(size)], function, mode=mode, axes=[2, 3], **attributes)

    def sample(mode, border):
        function = lambda x, grid: F.grid_sample(x, grid, mode, border, False)  # noqa: E731
        operands = [x, draw.floats(2, 3, 5, 2) * 1.5]
        return case("GridSample", operands, function, mode=mode.removeprefix("bi"), padding_mode=border)

    def pad(mode, theirs):
        return case("Pad", [x, i64([0, 0, 2, 0, 0, 0, 1, 3])], lambda x, _: F.pad(x, [0, 3, 2, 1], theirs), mode=mode)

    def spectrum(x, length):
        return torch.view_as_real(torch.fft.rfft(x[..., 0], length.item()))

    regions, floor = f32(np.hstack([[[1], [0]], boxes])), {"coordinate_transformation_mode": "asymmetric"}
    overlapping = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    # Offsets of 0 are where training starts, and lie on a kink.
    deformed = [x, draw.floats(2, 4, 2, 2), draw.floats(2, 8, 6, 5), draw.floats(2), draw.floats(2, 4, 6, 5)]
    deformed[2][0] = 0
    return [
        resize([14, 12], "nearest", "nearest", {}, nearest_mode="floor", **floor),
        resize([5, 8], "nearest", "nearest", {}, nearest_mode="floor", **floor),
        resize([11, 4], "linear", "bilinear", {}),
        resize([9, 9], "cubic", "bicubic", {"align_corners": True}, coordinate_transformation_mode="align_corners"),
        resize([2, 4], "linear", "bilinear", {"antialias": True}, antialias=1, exclude_outside=1),
        *itertools.starmap(sample, itertools.product(["bilinear", "bicubic"], ["zeros", "border", "reflection"])),
        *itertools.starmap(pad, [("edge", "replicate"), ("reflect", "reflect"), ("wrap", "circular")]),
        case(
            "ConvTranspose", [x, draw.floats(4, 2, 3, 4), vectors[0]], lambda *xs: F.conv_transpose2d(*xs, 2, 1, 1, 2),
            strides=[2, 2], pads=[1] * 4, output_padding=[1, 1], group=2,
        ),
        case("MaxPool", [x], lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), **overlapping),
        case("MaxPool", [np.round(x)], lambda x: F.max_pool2d(x, 3, 1), kernel_shape=[3, 3]),
        case("AveragePool", [x], lambda x: F.avg_pool2d(x, 3, 2, 1, True), count_include_pad=1, **overlapping),
        case("LpPool", [x * (x > 0.3)], lambda x: F.lp_pool2d(x, 2, 2, 1), kernel_shape=[2, 2]),
        case("InstanceNormalization", [x, *vectors], lambda x, *others: F.instance_norm(x, None, None, *others)),
        case("GroupNormalization", [x, *vectors], lambda x, *others: F.group_norm(x, 2, *others), num_groups=2),
        case("LRN", [x], lambda x: F.local_response_norm(x, 3, 0.9), size=3, alpha=0.9),
        case("LpNormalization", [x], lambda x: F.normalize(x, dim=1), axis=1),
        case("DepthToSpace", [x], lambda x: F.pixel_shuffle(x, 2), blocksize=2, mode="CRD"),
        case("Col2Im", [x[..., 0, :], i64([3, 4]), i64([2, 2])], lambda x, *_: F.fold(x, (3, 4), 2)),
        case("AffineGrid", [x[:, 0, :2, :3], i64(x.shape)], lambda theta, _: F.affine_grid(theta, x.shape, False)),
        case("DeformConv", deformed, lambda x, w, by, b, mask: torchvision.ops.deform_conv2d(x, by, w, b, mask=mask)),
        case(
            "RoiAlign", [x, boxes, i64([1, 0])],
            lambda x, *_: torchvision.ops.roi_align(x, torch.tensor(regions), 2, aligned=True),
            output_height=2, output_width=2,
        ),
        case("MaxRoiPool", [x, regions], lambda *xs: torchvision.ops.roi_pool(*xs, 2), pooled_shape=[2, 2]),
        *[case("DFT", [draw.floats(2, size, 1) / 9, i64(size)], spectrum, onesided=1) for size in (12, 521, 1024)],
        case("Det", [x[..., :3, :3]], torch.linalg.det),
    ]  # fmt: skip


def test_several_steps_of_training_follow_pytorch(train):
    """The steps are long enough to change which element of a window is the greatest."""
    cases, fixed, steps, rate, draw = differentiable_cases(), ("RoiAlign", "MaxRoiPool"), 3, 0.05, Draw(2)
    factors, expected = [], {}
    for at, case in enumerate(cases):
        operands = [None if x is None else torch.tensor(x) for x in case.inputs]
        moving = operands[:1] if case.op in fixed else operands
        moving = {f"x{at}_{slot}": x for slot, x in enumerate(moving) if x is not None and x.is_floating_point()}
        optimizer = torch.optim.SGD([x.requires_grad_() for x in moving.values()], rate)
        factors.append(draw.floats(*case.oracle(*operands).shape))
        for _ in range(steps):
            optimizer.zero_grad()
            (case.oracle(*operands) * torch.tensor(factors[-1])).sum().backward()
            optimizer.step()
        expected |= {name: (case, x.detach().numpy()) for name, x in moving.items()}
    trained = train(cases, factors, fixed, steps, rate)
    for name, (case, value) in expected.items():
        np.testing.assert_allclose(trained[name], value, atol=2e-4, equal_nan=False, err_msg=f"{name} of {case}")
