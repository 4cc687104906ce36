"""What recomputation saves in memory and costs in time, in a training step on the CPU. It needs Linux.

    cargo xtask python benchmarks/recomputation.py [WORKLOAD...]

Memory is measured as in memory.py. The modes take short turns in one process, and the median ratio counts.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import memory
from models import WithLoss
from workloads import TRAINING, WORKLOADS, Workload

import poptorch

MODES = ["None", "NormOnly", "Standard", "RecomputeAll"]
ROUNDS = 21


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(TRAINING)}")
    parser.add_argument("--memory-of", choices=MODES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not set(args.workloads) <= set(TRAINING):
        parser.error(f"each workload must be one of {', '.join(TRAINING)}")
    if args.memory_of:
        print(memory.of_poptorch(WORKLOADS[args.workloads[0]], options_for(args.memory_of)))
        return
    for name in args.workloads or ["train-gpt"]:
        command = [sys.executable, __file__, name, "--memory-of"]
        sizes = [int(subprocess.check_output([*command, mode], env=os.environ | memory.NO_POOLS)) for mode in MODES]
        steps = [step_of(WORKLOADS[name], mode) for mode in MODES]
        rounds = [[seconds(step) for step in steps] for _ in range(ROUNDS)]
        for at, (mode, size) in enumerate(zip(MODES, sizes, strict=True)):
            slowdown = statistics.median(times[at] / times[0] for times in rounds)
            print(f"{name:16} {mode:13} {size / 1e6:7.1f} MB   memory {size / sizes[0]:.2f}   time {slowdown:.2f}")


def options_for(mode: str) -> poptorch.Options:
    options = poptorch.Options()
    options._Popart.set("autoRecomputation", mode)
    return options


def step_of(work: Workload, mode: str) -> Callable[[], object]:
    model, batches, labels = work.build()
    trainer = poptorch.trainingModel(WithLoss(model), options_for(mode), work.torch_optimizer(model))
    return functools.partial(trainer, batches[0], labels)


def seconds(step: Callable[[], object]) -> float:
    step()  # refills the caches
    start = time.perf_counter()
    step()
    step()
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
