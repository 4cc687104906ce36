"""Small sound files of every format, from which the fuzzer starts and which damaged_files.py damages.

Usage: samples.py FOLDER, which gets a folder for each parser.
"""

import gzip
import io
import json
import struct
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy
from onnx import numpy_helper, parser
from PIL import Image

ROOT = Path(__file__).parents[2]
X = np.arange(24 * 16).reshape(24, 16) % 7 / np.float32(4)
X, LABELS = X.astype(np.float32), np.arange(24) % 3


def network():
    """A classifier of 4x4 grey images with a batch norm and a dropout, so that training has every kind of state."""
    model = parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        net (float[batch,1,4,4] x) => (float[batch,3] y) <float ratio = {0.25}, bool on = {1}, int64[2] flat = {0, 8}> {
            a = Conv <pads = [1, 1, 1, 1]> (x, filters)
            b = BatchNormalization(a, gain, shift, mean, variance)
            c = Relu(b)
            d = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
            e = Reshape(d, flat)
            f = Dropout(e, ratio, on)
            y = Gemm(f, weight, bias)
        }""")
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights().items())
    return model.SerializeToString()


def weights():
    shapes = {"filters": (2, 1, 3, 3), "gain": 2, "shift": 2, "mean": 2, "variance": 2, "weight": (8, 3), "bias": 3}
    random = np.random.default_rng(0)
    values = {name: random.uniform(-0.5, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    return values | {"variance": np.ones(2, np.float32)}


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def idx(pixels):
    return struct.pack(f">HBB{pixels.ndim}I", 0, 8, pixels.ndim, *pixels.shape) + pixels.astype(np.uint8).tobytes()


def arrays():
    x = X.reshape(-1, 1, 4, 4)
    variants = [x, np.asfortranarray(x), x.astype(">f8"), x.astype(np.uint8), x.astype(np.float16)]
    files = [saved(np.save, each) for each in variants] + [saved(np.savez, x=x), saved(np.savez_compressed, x=x)]
    return [*files, idx(x[:, 0]), gzip.compress(idx(x[:, 0]), mtime=0), safetensors.numpy.save({"x": x})]


def tables():
    text = "\n".join([",".join(f"p{at}" for at in range(16)), *(",".join(map(str, row)) for row in X[:4])]) + "\n"
    german = "Titel\r\n\r\n" + text.replace(",", ";").replace(".", ",").replace("\n", "\r\n")
    return [text.encode(), german.encode("utf-16"), german.encode("utf-8-sig"), text.replace("0.5", '"0.5"').encode()]


def images():
    image = Image.fromarray((X[:6, :15].reshape(6, 5, 3) * 160).astype(np.uint8))
    (exif := Image.Exif())[0x0112] = 6
    formats = ["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]
    return [saved(lambda file, kind=kind: image.save(file, kind, exif=exif)) for kind in formats]


def node_models():
    """The `onnx` package's node cases. Their integers are built in, as shapes often come from those."""
    import node_cases

    for case in node_cases.plain_cases():
        graph = case.model.graph
        integers = {name: value for name, value in case.inputs.items() if value.dtype.kind in "ib"}
        graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in integers.items())
        if len(model := case.model.SerializeToString()) < 4096 and "expanded" not in case.name:
            yield model


def parts(container):
    """Those of a checkpoint or an executable."""
    at = 12
    while at < len(container) - 32:
        (length,) = struct.unpack_from("<Q", container, at)
        yield container[at + 8 : at + 8 + length]
        at += 8 + length


def for_fuzzing():
    def stored(path):
        whole = (ROOT / path).read_bytes()
        return [whole, b"\n--part--\n".join(parts(whole))]

    cases = (ROOT / "crates/poptorch-ir/tests/ir/fixtures/ops.txt").read_bytes().split(b"\n\n")
    schedules = [path.read_bytes() for path in (ROOT / "crates/poptorch-passes/tests/schedules").iterdir()]
    return {
        "onnx": [network(), *node_models()],
        "arrays": arrays(),
        "tables": [*tables(), b',a,b,label\n0,1.5,"1,200.0",cat\n1,3,4,dog\n', b"# a b\n1 2\n3 4\n"],
        "images": images(),
        "weights": [
            safetensors.numpy.save({"module.w": X[0]}, {"module.tied": "module.w"}),
            json.dumps({"weight_map": {"w": "shard"}}).encode(),
        ],
        "checkpoint": stored("crates/poptorch-train/tests/fixtures/version_1.checkpoint"),
        "executable": stored("tests/fixtures/version-1.poptorch"),
        "graph": [case + b'\noutput "y" %y0\n' for case in cases if len(case) < 4096] + schedules,
        "options": [path.read_bytes() for path in ROOT.glob("crates/*/tests/fixtures/*.toml")],
    }


if __name__ == "__main__":
    for name, files in for_fuzzing().items():
        (folder := Path(sys.argv[1]) / name).mkdir(parents=True, exist_ok=True)
        for number, contents in enumerate(files):
            (folder / f"sample-{number}").write_bytes(contents)
