"""`poptorch train`, built with the feature `mpi`, under `mpirun` on loopback."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper, parser
from torch.nn import functional as F

BINARY = os.environ.get("POPTORCH_MPI_BIN")
pytestmark = pytest.mark.skipif(
    BINARY is None, reason="POPTORCH_MPI_BIN is not set; `cargo xtask` sets it if MPI is installed"
)

MPIRUN = "mpirun --oversubscribe --bind-to none --mca pml ob1 --mca btl self,tcp"
LOOPBACK = "--mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"
TRAIN = "train model.onnx --input data.npz --labels y --optimizer sgd --lr 0.1 --momentum 0.9 --threads 1"
FILES = "--save out.onnx --log log.jsonl"
ROWS = 29


def write_model(path, width=8, dropout=0.0):
    model = parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
        net (float[batch,5] x) => (float[batch,3] scores) <float ratio = {{{dropout}}}, bool is_on = {{1}}> {{
            hidden = MatMul(x, first)
            active = Tanh(hidden)
            kept = Dropout(active, ratio, is_on)
            scores = MatMul(kept, second)
        }}""")
    generator = torch.Generator().manual_seed(0)
    weights = {
        "first": torch.randn(5, width, generator=generator),
        "second": torch.randn(width, 3, generator=generator),
    }
    model.graph.initializer.extend(numpy_helper.from_array(value.numpy(), name) for name, value in weights.items())
    onnx.save(model, path)
    return weights


def saved_weights(path):
    tensors = {each.name: numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer}
    return {name: torch.tensor(tensors[name]) for name in ["first", "second"]}


@pytest.fixture(autouse=True)
def data(tmp_path, seeded):
    x, y = torch.randn(ROWS, 5), torch.randint(3, (ROWS,))
    np.savez(tmp_path / "data.npz", x=x, y=y)
    return x, y


@pytest.fixture
def launch(tmp_path):
    """Starts one rank for each line of arguments."""
    started = []

    def start(*lines, binary=BINARY):
        ranks = [word for line in lines for word in [":", "-n", "1", os.path.abspath(binary), *line.split()]]
        as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
        command, pipe = [*f"{MPIRUN} {LOOPBACK}".split(), *as_root, *ranks[1:]], subprocess.PIPE
        started.append(
            subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True)
        )
        return started[-1]

    yield start
    for job in started:
        job.terminate()
        job.wait()


def succeed(job):
    stdout, stderr = job.communicate(timeout=120)
    assert job.returncode == 0, stderr
    return stdout


def fail(job):
    stderr = job.communicate(timeout=120)[1]
    assert job.returncode != 0
    return stderr


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_follow_pytorch_on_the_combined_batch(launch, tmp_path, data, logged_losses, ranks):
    weights, expected = write_model(tmp_path / "model.onnx"), []
    stdout = succeed(launch(*[f"{TRAIN} {FILES} --batch-size 3 --no-shuffle --epochs 4 --json"] * ranks))
    optimizer = torch.optim.SGD([each.requires_grad_() for each in weights.values()], lr=0.1, momentum=0.9)
    for x, y in list(zip(*(each.split(3 * ranks) for each in data), strict=True)) * 4:
        optimizer.zero_grad()
        loss = F.cross_entropy((x @ weights["first"]).tanh() @ weights["second"], y)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    # One rank prints, or this would not be one object.
    assert json.loads(stdout)["ranks"] == ranks
    assert logged_losses() == pytest.approx(expected, abs=1e-5)
    torch.testing.assert_close(saved_weights(tmp_path / "out.onnx"), weights)
    assert sorted(os.listdir(tmp_path)) == ["data.npz", "log.jsonl", "model.onnx", "out.onnx"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("model.onnx", "wider.onnx", "`first` is f32[5,9], and f32[5,8] on rank 0"),
        ("data.npz", "fewer.npz", "the number of rows is 28, and 29 on rank 0"),
        ("--lr 0.1", "--lr 0.1 --accumulate 2", "`gradient_accumulation` is 2"),
        ("data.npz", "absent.npz", "rank 1: cannot read `absent.npz`"),
    ],
)
def test_ranks_that_differ_are_refused_at_the_start(launch, tmp_path, data, old, new, words):
    write_model(tmp_path / "model.onnx"), write_model(tmp_path / "wider.onnx", width=9)
    np.savez(tmp_path / "fewer.npz", x=data[0][1:], y=data[1][1:])
    before = sorted(os.listdir(tmp_path))
    assert words in fail(launch(f"{TRAIN} {FILES}", f"{TRAIN} {FILES}".replace(old, new)))
    assert sorted(os.listdir(tmp_path)) == before


def test_when_a_rank_dies_the_others_stop_and_the_run_resumes(launch, poptorch, tmp_path, logged_losses):
    write_model(tmp_path / "model.onnx", dropout=0.25)
    line = f"{TRAIN} {FILES} --batch-size 2 --checkpoint c --checkpoint-every 2 --resume"
    job, deadline = launch(*[f"{line} --replicas 2 --steps 1000000000"] * 2), time.monotonic() + 60
    while not (tmp_path / "c").exists():
        assert job.poll() is None and time.monotonic() < deadline
        time.sleep(0.001)
    children = [
        int(pid) for task in Path(f"/proc/{job.pid}/task").iterdir() for pid in (task / "children").read_text().split()
    ]
    (second,) = [pid for pid in children if b"OMPI_COMM_WORLD_RANK=1" in Path(f"/proc/{pid}/environ").read_bytes()]
    os.kill(second, signal.SIGKILL)
    assert "rank 0: told to stop, because another rank has died" in fail(job)
    assert not (tmp_path / "out.onnx").exists()

    steps = len((tmp_path / "log.jsonl.partial").read_text().splitlines()) + 10
    assert json.loads(succeed(launch(*[f"{line} --replicas 2 --steps {steps} --json"] * 2)))["resumed_from"] >= 2
    found = logged_losses()
    poptorch(*f"{TRAIN} {FILES} --batch-size 2 --replicas 4 --steps {steps}".split())
    # Rounding grows with the steps, whose number the kill decides.
    assert len(found) == steps and found[:100] == pytest.approx(logged_losses()[:100], abs=1e-4)


def test_a_build_without_mpi_refuses(launch, tmp_path):
    write_model(tmp_path / "model.onnx")
    assert "built without MPI" in fail(launch(*[f"{TRAIN} {FILES}"] * 2, binary=os.environ["POPTORCH_BIN"]))
    assert not (tmp_path / "out.onnx").exists()
