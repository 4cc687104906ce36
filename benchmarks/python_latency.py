"""What the Python package adds: the cost of a call on a tiny model, and the time to a first result.

Usage: cargo xtask python benchmarks/python_latency.py

The tiny model is that of `cargo bench -p poptorch-compiler --bench tiny_step`, which gives the same calls from Rust.
Each first result is timed in a new process, and `torch.compile` starts with an empty cache. It needs a C++ compiler.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import poptorch


class Regression(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.model(x), target)


def tiny() -> nn.Module:
    return nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 4))


def resnet18() -> nn.Module:
    from torchvision.models import resnet18

    model: nn.Module = resnet18(num_classes=4)
    return model


MODELS = {"tiny": (tiny, (1, 6)), "resnet18": (resnet18, (4, 3, 128, 128))}


def step_of(name: str, is_training: bool, system: str) -> Callable[[], object]:
    build, shape = MODELS[name]
    model, x, target = build().train(is_training), torch.randn(shape), torch.randn(shape[0], 4)
    if not is_training:
        torch.set_grad_enabled(False)
        return partial(poptorch.inferenceModel(model) if system == "poptorch" else torch.compile(model), x)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    if system == "poptorch":
        return partial(poptorch.trainingModel(Regression(model), optimizer=optimizer), x, target)
    compiled = torch.compile(Regression(model))
    return lambda: (compiled(x, target).backward(), optimizer.step())


def first_result(name: str, mode: str, system: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
        return float(subprocess.check_output([sys.executable, __file__, name, mode, system], env=environment))


def main() -> None:
    if len(sys.argv) == 4:
        step = step_of(sys.argv[1], sys.argv[2] == "training", sys.argv[3])
        start = time.perf_counter()
        step()
        print(time.perf_counter() - start)
        return
    for mode in ("training", "inference"):
        seconds = statistics.median(timeit.repeat(step_of("tiny", mode == "training", "poptorch"), number=5000))
        print(f"a call, {mode}: {seconds / 5000 * 1e6:.1f} µs")
    for name in MODELS:
        for mode in ("training", "inference"):
            ours, theirs = (first_result(name, mode, system) for system in ("poptorch", "compile"))
            print(f"first result, {name}, {mode}: {ours:.2f} s against {theirs:.1f} s ({ours / theirs:.3f})")


if __name__ == "__main__":
    main()
