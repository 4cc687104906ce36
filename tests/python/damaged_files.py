"""Gives the command damaged models, arrays, tables, images, weights, checkpoints and executables.

Usage: cargo xtask damage [COUNT] [--seed N]

Each run has 4 GB and 10 seconds, and must end with a result or an error message. The files of those that do not are
kept in target/damaged. Half of the checkpoints and executables get a right checksum, so that their parts are parsed.
"""

import argparse
import hashlib
import os
import random
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
import samples

RUN = "run model.onnx --input x.npy --output out.npz"
TRAIN = "train model.onnx --input x.npy --labels y.npy --save out.onnx --batch-size 12"
RESUME = f"{TRAIN} --checkpoint damaged --resume --steps"
CACHED = f"{RUN} --option enableEngineCaching=true --option cachePath=."
EXTREMES = [0, -1, 1, 2, 3, 65, -2, 255, 1 << 16, (1 << 31) - 1, 1 << 32, 1 << 40, (1 << 63) - 1, -(1 << 63)]


def damage_bytes(data, dice):
    data = bytearray(data)
    for _ in range(dice.choice([1, 1, 2, 5])):
        # Headers are at the ends.
        at = dice.choice([dice.randrange(len(data) + 1), dice.randrange(128), max(0, len(data) - dice.randrange(128))])
        numbers = list(re.finditer(rb"\d+", data))
        match dice.randrange(7):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + dice.randrange(1, 16)]
            case 2:
                data[at:at] = data[max(0, at - dice.randrange(1, 64)) : at]
            case 3:
                data[at : at + 4] = struct.pack("<q", dice.choice(EXTREMES))[:4]
            case 4 if numbers:
                data[slice(*dice.choice(numbers).span())] = b"%d" % dice.choice(EXTREMES)
            case _:
                data[at : at + 1] = dice.randbytes(1)
    return bytes(data)


def damage_model(data, dice):
    """Changes a size, an attribute, an integer or a connection, so that the file still parses."""
    model = onnx.load_from_string(data)
    graph, node, extreme = model.graph, dice.choice(model.graph.node), dice.choice(EXTREMES)
    sizes = [dim for each in graph.input for dim in each.type.tensor_type.shape.dim]
    integers = [each for each in graph.initializer if each.data_type == onnx.TensorProto.INT64 and all(each.dims)]
    match dice.randrange(5):
        case 0 | 1 if node.attribute:
            attribute = dice.choice(node.attribute)
            attribute.i, attribute.f = extreme, dice.choice([extreme, float("nan")])
            if attribute.ints:
                attribute.ints[dice.randrange(len(attribute.ints))] = extreme
        case 2 | 3 if integers:
            values = onnx.numpy_helper.to_array(tensor := dice.choice(integers)).copy()
            values.flat[dice.randrange(values.size)] = extreme
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        case 4 if node.input:
            names = [name for each in graph.node for name in [*each.input, *each.output]]
            node.input[dice.randrange(len(node.input))] = dice.choice(names)
        case _ if sizes:
            dice.choice(sizes).dim_value = extreme
    return model.SerializeToString()


def damage_part(data, dice):
    parts = list(samples.parts(data))
    at = dice.choice([dice.randrange(len(parts)), max(range(len(parts)), key=lambda at: len(parts[at]))])
    parts[at] = damage_bytes(parts[at], dice)
    whole = data[:12] + b"".join(struct.pack("<Q", len(part)) + part for part in parts)
    return whole + hashlib.sha256(whole).digest()


def run(line, folder):
    """The exit status, or None after a hang, and the messages."""
    limited = ["sh", "-c", 'ulimit -v 3906250; exec "$@"', "sh", os.path.abspath(os.environ["POPTORCH_BIN"])]
    try:
        done = subprocess.run([*limited, *line.split()], cwd=folder, capture_output=True, timeout=10)
    except subprocess.TimeoutExpired:
        return None, "it took over 10 seconds"
    return done.returncode, done.stderr.decode(errors="replace")


def prepare(folder, models):
    """For each kind of file: its name, sound samples, the ways to damage those, and the commands that read it."""
    (folder / "model.onnx").write_bytes(samples.network())
    np.save(folder / "x.npy", samples.X.reshape(-1, 1, 4, 4))
    np.save(folder / "y.npy", samples.LABELS)
    assert run(f"{RESUME} 2", folder)[0] == run(CACHED, folder)[0] == 0
    (cached,) = set(os.listdir(folder)) - {"model.onnx", "x.npy", "y.npy", "damaged", "out.onnx", "out.npz"}
    checkpoint, executable = ((folder / name).read_bytes() for name in ["damaged", cached])
    as_data = [line.replace("x.npy", "damaged") for line in [RUN, TRAIN]]
    as_model = ["inspect damaged", "bench damaged --steps 1", "bench damaged --steps 1 --optimizer sgd"]
    plain, parsed, framed = [damage_bytes], [damage_bytes, damage_model], [damage_bytes, damage_part]
    return {
        "network": ("model.onnx", [(folder / "out.onnx").read_bytes()], parsed, [RUN, TRAIN]),
        "model": ("damaged", models or [samples.network()], parsed, as_model),
        "array": ("damaged", samples.arrays(), plain, as_data),
        "table": ("damaged", samples.tables(), plain, as_data[:1]),
        "image": ("damaged", samples.images(), plain, as_data[:1]),
        "weights": ("damaged", [safetensors.numpy.save(samples.weights())], plain, [f"{RUN} --weights damaged"]),
        "checkpoint": ("damaged", [checkpoint], framed, [f"{RESUME} 4"]),
        "executable": (cached, [executable], framed, [CACHED]),
    }


def campaign(count, seed, models, kept):
    """How often each kind ended with each status, and a line for each run that ended badly."""
    with tempfile.TemporaryDirectory() as top, ThreadPoolExecutor(os.cpu_count()) as pool:
        (sound := Path(top) / "sound").mkdir()
        kinds = prepare(sound, models)
        turns = [*kinds, *["model"] * 5, "array", "checkpoint", "executable"]

        def attempt(number):
            dice, kind = random.Random(f"{seed} {number}"), turns[number % len(turns)]
            name, *choices = kinds[kind]
            sample, damage, line = map(dice.choice, choices)
            folder = Path(shutil.copytree(sound, Path(top) / str(number)))
            (folder / name).write_bytes(damage(sample, dice))
            status, messages = run(line, folder)
            is_fine = "panicked" not in messages and (status == 0 or (status in (1, 2) and "error: " in messages))
            if not is_fine:
                shutil.copytree(folder, kept / str(number), dirs_exist_ok=True)
            shutil.rmtree(folder)
            return (kind, status), None if is_fine else f"{kept / str(number)}: {line}: {status} {messages[:300]!r}"

        endings, failures = zip(*pool.map(attempt, range(count)), strict=True)
    return Counter(endings), [failure for failure in failures if failure]


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("count", nargs="?", type=int, default=10_000)
    arguments.add_argument("--seed", type=int, default=0)
    args = arguments.parse_args()
    endings, failures = campaign(args.count, args.seed, list(samples.node_models()), samples.ROOT / "target/damaged")
    for (kind, status), count in sorted(endings.items(), key=str):
        print(f"{kind:11} status {status}: {count}")
    print(*failures, f"{len(failures)} of {args.count} ended badly", sep="\n")
    sys.exit(bool(failures))
