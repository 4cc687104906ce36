"""Times a training step of `poptorch bench` and of eager PyTorch, on the same threads.

    cargo xtask python benchmarks/vs_pytorch.py [WORKLOAD...] [--threads N] [--rounds N]

PyTorch is set up at its best: fused optimizers, channels-last images, and an allocator that keeps freed memory. A
machine's speed drifts, so the two take short turns, each in a process of its own while the other is stopped, and the
speed-up is the median over rounds. A workload is timed only if its first five losses are within 0.2% of PyTorch's.
"""

import argparse
import ctypes
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

CHECKED_STEPS = 5
TOLERANCE = 0.002
TURN_SECONDS = 0.5


def mlp(*widths: int) -> nn.Module:
    layers = [layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10),
    )  # fmt: skip


@dataclass(frozen=True)
class Workload:
    """A model of ten classes, the shape of its batch, and its optimizer."""

    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    optimizer: str

    def build(self) -> tuple[nn.Module, Tensor, Tensor]:
        torch.manual_seed(0)
        return self.model(), torch.randn(self.shape), torch.randint(10, self.shape[:1])

    def flags(self) -> list[str]:
        settings = ["--lr", "0.01", "--momentum", "0.9"] if self.optimizer == "sgd" else ["--lr", "0.001"]
        return ["--optimizer", self.optimizer, *settings]

    def torch_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        if self.optimizer == "sgd":
            return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
        return torch.optim.AdamW(model.parameters(), lr=0.001, fused=True)


WORKLOADS = {
    "mlp-small": Workload(lambda: mlp(784, 128, 10), (32, 784), "sgd"),
    "mlp": Workload(lambda: mlp(784, 1024, 1024, 10), (128, 784), "adamw"),
    "cnn": Workload(cnn, (64, 1, 28, 28), "sgd"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [name for name in args.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload called {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    if min(args.threads, args.rounds) < 1:
        parser.error("--threads and --rounds must be 1 or more")
    if "POPTORCH_BIN" not in os.environ:
        parser.error("POPTORCH_BIN is not set; run this through `cargo xtask python`")
    if sys.platform == "linux":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    torch.set_num_threads(args.threads)
    if args.serve:
        serve(WORKLOADS[args.serve])
        return
    print(f"PyTorch {torch.__version__}, {args.threads} threads, {args.rounds} rounds")
    print(f"{'workload':10} {'PyTorch ms':>11} {'poptorch ms':>12} {'speed-up':>9} {'range':>12}", end=" ")
    print(f"{'compile ms':>11} {'loss error':>11}")
    for name in args.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, Path(folder), args.threads, args.rounds)


def compare(name: str, folder: Path, threads: int, rounds: int) -> None:
    work = WORKLOADS[name]
    export(work, folder)

    def poptorch(command: str, *flags: str) -> bytes:
        data = ["model.onnx", "--input", "x.npy", "--labels", "labels.npy", "--batch-size", str(work.shape[0])]
        binary = os.path.abspath(os.environ["POPTORCH_BIN"])
        return subprocess.check_output(
            [binary, command, *data, *work.flags(), "--threads", str(threads), *flags], cwd=folder
        )

    poptorch("train", "--steps", str(CHECKED_STEPS), "--no-shuffle", "--log", "log.jsonl", "--save", "trained.onnx")
    losses = [json.loads(line)["loss"] for line in (folder / "log.jsonl").read_text().splitlines()]

    command = [sys.executable, __file__, "--serve", name, "--threads", str(threads)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as peer:
        assert peer.stdin and peer.stdout
        try:
            expected = json.loads(peer.stdout.readline())
            error = float(np.abs(np.divide(losses, expected) - 1).max())
            if not error <= TOLERANCE:
                sys.exit(f"{name}: the losses {losses} are not PyTorch's {expected}")
            theirs, ours, compiles = [], [], []
            for _ in range(rounds):
                peer.send_signal(signal.SIGCONT)
                peer.stdin.write(b"\n")
                theirs.append(float(peer.stdout.readline()))
                peer.send_signal(signal.SIGSTOP)
                report = json.loads(poptorch("bench", "--seconds", str(TURN_SECONDS), "--json"))
                ours.append(report["median_ms"])
                compiles.append(report["compile_ms"])
        finally:
            peer.send_signal(signal.SIGCONT)

    ratios, median = [a / b for a, b in zip(theirs, ours, strict=True)], statistics.median
    spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
    print(f"{name:10} {median(theirs):11.3f} {median(ours):12.3f} {median(ratios):9.2f} {spread:>12}", end=" ")
    print(f"{median(compiles):11.1f} {error:11.1e}", flush=True)


def rotations(x: Tensor) -> list[Tensor]:
    """The batch and three rotations of it, so that no step repeats the one before."""
    return [x.roll(shift, -1) for shift in range(4)]


def export(work: Workload, folder: Path) -> None:
    model, x, labels = work.build()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (x,), folder / "model.onnx", input_names=["x"], optimize=False, verbose=False)
    batches = rotations(x)
    np.save(folder / "x.npy", torch.cat(batches).numpy())
    np.save(folder / "labels.npy", labels.repeat(len(batches)).numpy())


def serve(work: Workload) -> None:
    """Prints PyTorch's first losses, then one turn's median step in milliseconds for each line read."""
    keep_freed_memory()
    model, x, labels = work.build()
    batches = rotations(x)
    if x.dim() == 4:
        batches = [batch.contiguous(memory_format=torch.channels_last) for batch in batches]
        for weight in model.parameters():
            if weight.dim() == 4:
                weight.data = weight.data.to(memory_format=torch.channels_last)
    optimizer, xs = work.torch_optimizer(model), itertools.cycle(batches)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(next(xs)), labels)
        torch.autograd.backward(loss)
        optimizer.step()
        return loss.detach()

    print(json.dumps([step().item() for _ in range(CHECKED_STEPS)]), flush=True)
    for _ in sys.stdin:
        step()  # refills the caches
        times: list[float] = []
        end = time.perf_counter() + TURN_SECONDS
        while (start := time.perf_counter()) < end:
            step()
            times.append(time.perf_counter() - start)
        print(1e3 * statistics.median(times), flush=True)


def keep_freed_memory() -> None:
    """Stops glibc returning large blocks to the kernel, as a tuned deployment's allocator would."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


if __name__ == "__main__":
    main()
