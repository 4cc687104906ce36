"""Times a step of eager PyTorch, of poptorch's wrappers and of its `torch.compile` backend, on the same threads.

    cargo xtask python benchmarks/vs_pytorch.py [WORKLOAD...] [--threads N] [--rounds N]

PyTorch is set up at its best: fused optimizers, channels-last images, and an allocator that keeps freed memory. A
machine's speed drifts, so the systems take short turns, each in a process of its own while the others are stopped, and
a speed-up is the median over rounds. A workload is timed only if its first three results are within 0.2% of PyTorch's.
"""

import argparse
import contextlib
import ctypes
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from workloads import WORKLOADS, Workload

import poptorch

SYSTEMS = ["eager", "wrappers", "backend"]
CHECKED_STEPS = 3
TOLERANCE = 0.002
TURN_SECONDS = 0.3


class WithLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.model(x), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--serve", choices=SYSTEMS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [name for name in args.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload called {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    if min(args.threads, args.rounds) < 1:
        parser.error("--threads and --rounds must be 1 or more")
    if sys.platform == "linux":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    torch.set_num_threads(args.threads)
    if args.serve:
        serve(WORKLOADS[args.workloads[0]], args.serve)
        return
    print(f"PyTorch {torch.__version__}, {args.threads} threads, {args.rounds} rounds")
    print(f"{'workload':18} {'PyTorch ms':>11} {'poptorch ms':>12} {'speed-up':>9} {'as backend':>11} {'error':>8}")
    for name in args.workloads or WORKLOADS:
        compare(name, args.threads, args.rounds)


def compare(name: str, threads: int, rounds: int) -> None:
    def reply(worker: subprocess.Popen[bytes]) -> Any:
        assert worker.stdout
        line = worker.stdout.readline()
        if not line:
            sys.exit(f"{name}: a system failed")
        worker.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def turn(worker: subprocess.Popen[bytes]) -> float:
        assert worker.stdin
        worker.send_signal(signal.SIGCONT)
        worker.stdin.write(b"\n")
        return float(reply(worker))

    with contextlib.ExitStack() as stack:
        workers, results = [], []
        for system in SYSTEMS:
            command = [sys.executable, __file__, name, "--serve", system, "--threads", str(threads)]
            workers.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0))
            stack.callback(stack.enter_context(workers[-1]).send_signal, signal.SIGCONT)
            results.append(reply(workers[-1]))
        error = float(np.abs(np.subtract(results[1:], results[0])).max() / np.abs(results[0]).max())
        if not error <= TOLERANCE:
            sys.exit(f"{name}: the results are {error:.1e} from PyTorch's")
        times = np.array([[turn(worker) for worker in workers] for _ in range(rounds)])
    (theirs, ours, _), (_, wrapped, compiled) = np.median(times, 0), np.median(times[:, :1] / times, 0)
    print(f"{name:18} {theirs:11.2f} {ours:12.2f} {wrapped:9.2f} {compiled:11.2f} {error:8.0e}", flush=True)


def step_of(work: Workload, system: str) -> Callable[[], Any]:
    model, x, labels = work.build()
    # The batch and three rotations of it, so that no step repeats the one before.
    batches = [x.roll(shift, -1) for shift in range(4)]
    if x.dim() == 4 and system == "eager":
        batches = [batch.contiguous(memory_format=torch.channels_last) for batch in batches]
        for weight in (each for each in model.parameters() if each.dim() == 4):
            weight.data = weight.data.to(memory_format=torch.channels_last)
    xs = itertools.cycle(batches)
    whole: Any = model if labels is None else WithLoss(model)
    whole = torch.compile(whole, backend="poptorch") if system == "backend" else whole
    if labels is None:
        torch.set_grad_enabled(False)
        runner = poptorch.inferenceModel(whole) if system == "wrappers" else whole
        return lambda: runner(next(xs))
    optimizer = work.torch_optimizer(model)
    if system == "wrappers":
        trainer = poptorch.trainingModel(whole, optimizer=optimizer)
        return lambda: trainer(next(xs), labels)

    def step() -> Any:
        optimizer.zero_grad()
        loss = whole(next(xs), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def serve(work: Workload, system: str) -> None:
    """Prints the first results, then one turn's median step in milliseconds for each line read."""
    keep_freed_memory()
    step = step_of(work, system)
    print(json.dumps([step().flatten().tolist() for _ in range(CHECKED_STEPS)]), flush=True)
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
