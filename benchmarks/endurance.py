"""Whether resident memory stays flat over many steps, and over many input shapes. It needs Linux.

    cargo xtask python benchmarks/endurance.py [--steps N] [--shapes N]

Each line has the memory after a tenth of the work, after half, and after all of it.
"""

import argparse
import itertools
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import memory
import numpy as np
import torch
from models import WithLoss
from torch import nn

import poptorch

WIDTH, CLASSES = 32, 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--shapes", type=int, default=1000)
    args = parser.parse_args()
    show(f"The command, {args.steps} steps", of_command(args.steps))

    def trainer(options: poptorch.Options) -> Callable[..., object]:
        model = WithLoss(network())
        return poptorch.trainingModel(model, options, torch.optim.AdamW(model.parameters()))

    fixed, (x, labels) = trainer(poptorch.Options()), batch(16)
    show(f"Python, {args.steps} steps", over(args.steps, lambda _: fixed(x, labels)))
    # Sizes come in no order, or later programs would rightly be larger.
    rows = (1 + torch.randperm(args.shapes)).tolist()
    varying = trainer(poptorch.Options().recompileForNewShapes())
    show(f"Python, training on {args.shapes} shapes", over(args.shapes, lambda at: varying(*batch(rows[at]))))
    inference = poptorch.inferenceModel(network().eval(), poptorch.Options().recompileForNewShapes())
    show(f"Python, inference on {args.shapes} shapes", over(args.shapes, lambda at: inference(batch(rows[at])[0])))


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, 64), nn.LayerNorm(64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, CLASSES))


def batch(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(rows, WIDTH), torch.randint(CLASSES, (rows,))


def marks(count: int) -> list[int]:
    return [count // 10, count // 2, count]


def over(count: int, step: Callable[[int], object]) -> list[int]:
    sizes = []
    for start, end in itertools.pairwise([0, *marks(count)]):
        for number in range(start, end):
            step(number)
        sizes.append(memory.resident("VmRSS"))
    return sizes


def of_command(steps: int) -> list[int]:
    """With shuffling, validation, a log and checkpoints. The run is ended once it has taken so many steps."""
    with tempfile.TemporaryDirectory() as folder:
        x, labels = batch(4000)
        np.savez(Path(folder) / "data.npz", x=x.numpy(), y=labels.numpy())
        path, shapes = Path(folder) / "model.onnx", [{0: "batch"}]
        torch.onnx.export(network().eval(), (x,), path, input_names=["x"], dynamic_shapes=shapes, verbose=False)
        train = f"train model.onnx --input data.npz --labels y --validate 0.1 --steps {2 * steps} --json"
        files = "--checkpoint checkpoint --log /dev/stdout --save /dev/null"
        words, sizes = [os.environ["POPTORCH_BIN"], *train.split(), *files.split()], []
        with subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE) as run:
            for step, _ in zip(range(1, steps + 1), run.stdout or (), strict=False):
                if step in marks(steps):
                    pages = int(Path(f"/proc/{run.pid}/statm").read_text().split()[1])
                    sizes.append(pages * os.sysconf("SC_PAGE_SIZE"))
            run.kill()
    return sizes


def show(case: str, sizes: list[int]) -> None:
    early, middle, late = (size / 1e6 for size in sizes)
    print(f"{case:36} {early:7.1f} {middle:7.1f} {late:7.1f} MB", flush=True)


if __name__ == "__main__":
    main()
