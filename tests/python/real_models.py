"""Runs real models through the command and through ONNX Runtime, and gives the largest difference.

Usage: cargo xtask python tests/python/real_models.py FOLDER [PATTERN]

FOLDER keeps the exports, about 5 GB, for the next run. A difference is relative to the output's largest value, or to 1.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from model_zoo import MODELS

TOLERANCE = 1e-3


def prepare(model, exporter, folder):
    """Writes the model, its inputs and ONNX Runtime's outputs, unless they are there."""
    if (folder / "expected.npz").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").unlink(missing_ok=True)
    inputs = model.write(folder, exporter)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    inputs = {each.name: inputs[each.name] for each in session.get_inputs()}
    np.savez(folder / "inputs.npz", **inputs)
    names = [each.name for each in session.get_outputs()]
    np.savez(folder / "expected.npz", **dict(zip(names, session.run(None, inputs), strict=True)))


def difference(folder):
    command = [os.path.abspath(os.environ["POPTORCH_BIN"]), "run", "model.onnx"]
    done = subprocess.run(
        [*command, "--input", "inputs.npz", "--output", "found.npz"], cwd=folder, capture_output=True, text=True
    )
    if done.returncode != 0:
        raise RuntimeError(done.stderr)
    differences = []
    with np.load(folder / "expected.npz") as expected, np.load(folder / "found.npz") as found:
        for name, wanted in expected.items():
            if (found[name].shape, found[name].dtype) != (wanted.shape, wanted.dtype) or wanted.size == 0:
                raise RuntimeError(f"`{name}` has shape {found[name].shape}, against {wanted.shape}")
            differences.append(np.abs(found[name].astype(float) - wanted).max() / max(np.abs(wanted).max(), 1))
    return np.max(differences)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pattern", nargs="?", default="")
    args = parser.parse_args()
    rows = [(f"{name}.{exporter}", model, exporter) for name, model in MODELS.items() for exporter in model.exporters]
    failures = 0
    for name, model, exporter in (row for row in rows if re.search(args.pattern, row[0])):
        try:
            prepare(model, exporter, args.folder / name)
            found = difference(args.folder / name)
            is_close, verdict = found <= TOLERANCE, f"{found:.1e}"
        except Exception as error:
            is_close, verdict = False, f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        failures += not is_close
        print(f"{'ok' if is_close else 'FAILED':8}{name:32}{verdict}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
