"""Fixtures that run the `poptorch` command and export PyTorch models for it."""

import json
import os
import subprocess
import warnings

import pytest
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def poptorch(tmp_path):
    """Runs the command in the test's folder, checks its exit status, and returns the finished process."""
    binary = os.environ.get("POPTORCH_BIN")
    if binary is None:
        pytest.fail("POPTORCH_BIN is not set; run `cargo xtask test-python`, or set it to the path of `poptorch`")

    def run(*args, status=0):
        command = [os.path.abspath(binary), *map(str, args)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture
def export(tmp_path):
    """Writes model.onnx with the input `x` and the output `y`. A fixed batch has as many rows as the example."""

    def write(model, x, *, batch="open", inputs=("x",), outputs=("y",)):
        examples = x if isinstance(x, tuple) else (x,)
        rows = torch.export.Dim("batch")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Unoptimised, so that batch norms stay and weights keep their names.
            torch.onnx.export(
                model,
                examples,
                tmp_path / "model.onnx",
                input_names=list(inputs),
                output_names=list(outputs),
                dynamic_shapes=[{0: rows} for _ in examples] if batch == "open" else None,
                optimize=False,
                verbose=False,
            )

    return write


@pytest.fixture
def logged_losses(tmp_path):
    """Reads log.jsonl, whose steps must count from 1."""

    def read():
        lines = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
        assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
        return [line["loss"] for line in lines]

    return read
