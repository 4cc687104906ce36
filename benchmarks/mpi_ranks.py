"""The command under `mpirun`: two ranks of one thread each against one rank of one thread.

    cargo build --release --package poptorch-cli --features mpi && cp target/release/poptorch target/poptorch-mpi
    cargo xtask python benchmarks/mpi_ranks.py target/poptorch-mpi [WORKLOAD] [--rounds N]

Each rank has the workload's whole batch. Short runs take turns, since a machine's speed drifts, and their steps are
timed by the lines of the log.
"""

import argparse
import functools
import os
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from models import WithLoss
from torch import Tensor
from workloads import TRAINING, WORKLOADS, Workload

WARM_UP, STEPS = 2, 6
# Shared memory between the ranks, and loopback for the launcher.
MPIRUN = "mpirun --oversubscribe --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"


class WithRowsOfLabels(WithLoss):
    """The command wants as many rows of labels as of inputs."""

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return super().forward(x, labels.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", type=Path, help="poptorch, built with the feature mpi")
    parser.add_argument("workload", nargs="?", default="train-gpt", choices=TRAINING, metavar="WORKLOAD")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    work = WORKLOADS[args.workload]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        export(work, Path(folder))
        run = functools.partial(seconds, args.command, work, folder)
        rounds = [(run(1), max(pool.map(run, [None, None])), run(2)) for _ in range(args.rounds)]
    one, apart, together = zip(*rounds, strict=True)
    print(f"{'one rank':34} {1e3 * statistics.median(one):6.1f} ms a step, {1e3 * min(one):.1f} in the fastest run")
    for case, two in [("two processes, exchanging nothing", apart), ("two ranks", together)]:
        gains = sorted(2 * alone / paired for alone, paired in zip(one, two, strict=True))
        print(f"{case:34} {1e3 * statistics.median(two):6.1f} ms a step, {1e3 * min(two):.1f} in the fastest run")
        print(f"  {statistics.median(gains):.2f} times the rows a second ({gains[0]:.2f} to {gains[-1]:.2f})")
        print(f"  {2 * min(one) / min(two):.2f} times in the fastest runs")


def export(work: Workload, folder: Path) -> None:
    model, batches, labels = work.build()
    assert labels is not None
    example = batches[0], labels.view(len(batches[0]), -1)
    path, names = folder / "model.onnx", ["x", "labels"]
    torch.onnx.export(
        WithRowsOfLabels(model), example, path, input_names=names, output_names=["loss"], optimize=False, verbose=False
    )
    np.savez(folder / "data.npz", x=torch.cat(batches).numpy(), labels=example[1].repeat(len(batches), 1).numpy())


def seconds(command: Path, work: Workload, folder: str, ranks: int | None) -> float:
    """The mean time of a step in one short run, which has no launcher if it has no `ranks`."""
    launcher = [*MPIRUN.split(), *["--allow-run-as-root"] * (os.geteuid() == 0), "-n", str(ranks)] if ranks else []
    train = f"train model.onnx --input data.npz --loss output:loss --optimizer {work.optimizer} --threads 1 --json"
    files = f"--steps {WARM_UP + STEPS} --log /dev/stdout --save /dev/null"
    words = [*launcher, str(command.resolve()), *train.split(), *files.split()]
    with subprocess.Popen(words, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as job:
        times = [time.perf_counter() for line in job.stdout or () if line.startswith('{"step":')]
    if job.returncode:
        raise SystemExit(job.returncode)
    return (times[-1] - times[WARM_UP - 1]) / STEPS


if __name__ == "__main__":
    main()
