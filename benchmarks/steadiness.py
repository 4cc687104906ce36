"""How a training step's time changes after a long run, on subnormal values, and with ten times the batch.

    cargo xtask python benchmarks/steadiness.py [WORKLOAD...] [--seconds N]

Each figure is a ratio to a fresh executor of the same model, with which it takes turns.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from models import WithLoss
from workloads import MAIN_TRAINING, TRAINING, WORKLOADS, Workload

import poptorch

ROUNDS = 9
SUBNORMAL = 1e-39


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(TRAINING)}")
    parser.add_argument("--seconds", type=float, default=20, help="the length of the long run")
    args = parser.parse_args()
    if not set(args.workloads) <= set(TRAINING):
        parser.error(f"each workload must be one of {', '.join(TRAINING)}")
    for name in args.workloads or MAIN_TRAINING:
        work = WORKLOADS[name]
        fresh, old = step_of(work), step_of(work)
        steps, end = 0, time.perf_counter() + args.seconds
        while time.perf_counter() < end:
            old()
            steps += 1
        others = [old, step_of(work, scale=SUBNORMAL), step_of(work, times=10)]
        rounds = [[seconds(step) for step in [fresh, *others]] for _ in range(ROUNDS)]
        late, tiny, large = (statistics.median(row[at] / row[0] for row in rounds) for at in (1, 2, 3))
        print(f"{name:18} after {steps} steps {late:.2f}   subnormal {tiny:.2f}   ten times {large:.1f}", flush=True)


def step_of(work: Workload, scale: float = 1, times: int = 1) -> Callable[[], object]:
    model, (x, *_), labels = work.build()
    assert labels is not None
    for weight in model.parameters():
        weight.data *= scale
    x, labels = torch.cat([x] * times), torch.cat([labels] * times)
    trainer = poptorch.trainingModel(WithLoss(model), optimizer=work.torch_optimizer(model))
    trainer(x, labels)
    return lambda: trainer(x, labels)


def seconds(step: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) < 0.1:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


if __name__ == "__main__":
    main()
