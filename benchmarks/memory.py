"""The resident memory that a training step takes beyond weights and optimizer state, on Linux.

    cargo xtask python benchmarks/memory.py [WORKLOAD...] [--times N]

For eager PyTorch that is a step's peak over what stays between steps. For poptorch it is the peak over what stays when
the executor and its optimizer are gone, less its copy of the weights and state; so the program counts too.
"""

import argparse
import ctypes
import dataclasses
import gc
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import systems
from models import WithLoss
from workloads import MAIN_TRAINING, TRAINING, WORKLOADS, Workload

import poptorch

# The allocator then gives back whatever is freed, so that only live memory counts.
NO_POOLS = {"MALLOC_MMAP_THRESHOLD_": "16384"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(TRAINING)}")
    parser.add_argument("--times", type=int, default=1, help="multiplies the batch")
    parser.add_argument("--of", choices=["eager", "poptorch"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.times < 1 or not set(args.workloads) <= set(TRAINING):
        parser.error(f"--times must be 1 or more, and each workload one of {', '.join(TRAINING)}")
    if args.of:
        work = WORKLOADS[args.workloads[0]]
        work = dataclasses.replace(work, shape=(args.times * work.shape[0], *work.shape[1:]))
        print(of_eager(work) if args.of == "eager" else of_poptorch(work))
        return
    for name in args.workloads or MAIN_TRAINING:
        environment = os.environ | NO_POOLS
        command = [sys.executable, __file__, name, "--times", str(args.times), "--of"]
        ours, theirs = (int(subprocess.check_output([*command, of], env=environment)) for of in ["poptorch", "eager"])
        print(
            f"{name:18} poptorch {ours / 1e6:7.1f} MB   PyTorch {theirs / 1e6:7.1f} MB   {ours / theirs:.2f}",
            flush=True,
        )


def of_eager(work: Workload) -> int:
    return peak_of(systems.in_torch(work, lambda model: model)) - resident("VmRSS")


def of_poptorch(work: Workload, options: poptorch.Options | None = None) -> int:
    model, batches, labels = work.build()

    def train() -> int:
        trainer = poptorch.trainingModel(WithLoss(model), options, work.torch_optimizer(model))
        peak = peak_of(lambda: trainer(batches[0], labels))
        trainer.destroy()
        return peak

    # The first time, Python loads modules that then stay.
    train()
    peak = train()
    copies = 2 if work.optimizer == "sgd" else 3
    return peak - resident("VmRSS") - copies * sum(weight.nbytes for weight in model.parameters())


def peak_of(step: Callable[[], object]) -> int:
    step()
    step()
    release_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    step()
    return resident("VmHWM")


def release_freed_memory() -> None:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def resident(kind: str) -> int:
    release_freed_memory()
    return 1024 * int(re.findall(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    main()
