"""Two ranks of one thread each against one rank of one thread, and an estimate for more machines.

    cargo xtask python benchmarks/ranks.py [WORKLOAD] [--rounds N]

It starts itself under `torchrun`, on loopback. Each rank has the workload's whole batch. The cases take short turns,
since a machine's speed drifts, and each ratio is the median of the rounds'.
"""

import argparse
import math
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from systems import wrapped
from workloads import TRAINING, WORKLOADS

import poptorch

RANKS = 2
STEPS_IN_A_TURN = 2
BUCKET_BYTES = 16 << 20
#: The networks of the estimate: bytes a second in each direction, and seconds for a message.
NETWORKS = {"1 Gbit/s": (0.125e9, 100e-6), "10 Gbit/s": (1.25e9, 50e-6), "100 Gbit/s": (12.5e9, 10e-6)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", nargs="?", default="train-gpt", choices=TRAINING, metavar="WORKLOAD")
    parser.add_argument("--rounds", type=int, default=25)
    args = parser.parse_args()
    if "RANK" in os.environ:
        measure(args.workload, args.rounds)
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1"]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    sys.exit(subprocess.run([*launcher, f"--master-port={port}", *sys.argv], env=environment, check=False).returncode)


def measure(name: str, rounds: int) -> None:
    work, options = WORKLOADS[name], poptorch.Options().broadcastBuffers(False)
    options._Popart.set("threads", 1)
    single = options.clone()
    single.Distributed.disable()
    together, alone = wrapped(work, options), wrapped(work, single)
    for step in [together, alone] * 3:
        step()
    is_first = dist.get_rank() == 0
    size = sum(4 * each.numel() for each in work.model().parameters() if each.requires_grad)
    buckets = torch.split(torch.zeros(size // 4), BUCKET_BYTES // 4)
    cases = [alone if is_first else lambda: None, alone, together, lambda: [dist.all_reduce(each) for each in buckets]]
    times = [[turn(step) for step in cases] for _ in range(rounds)]
    if not is_first:
        return

    best = [min(case) for case in zip(*times, strict=True)]
    medians = [statistics.median(case) for case in zip(*times, strict=True)]
    print(
        f"{name}: gloo sums {size / 1e6:.1f} MB of gradients, in {len(buckets)} bucket(s), in {1e3 * medians[3]:.1f} ms"
    )
    print(f"{'one rank':34} {1e3 * medians[0]:6.1f} ms a step, {1e3 * best[0]:.1f} in the fastest turn")
    for at, title in [(1, "two processes, exchanging nothing"), (2, "two ranks")]:
        ratios = sorted(RANKS * row[0] / row[at] for row in times)
        spread = f"{statistics.median(ratios):.2f} times the rows a second ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"{title:34} {1e3 * medians[at]:6.1f} ms a step, {spread}")
        print(f"{'  in the fastest turns':34} {1e3 * best[at]:6.1f} ms a step, {RANKS * best[0] / best[at]:.2f} times")
    for network, (rate, latency) in NETWORKS.items():
        gains = [count * medians[0] / (medians[2] + ring_seconds(count, size, rate, latency)) for count in (8, 64)]
        print(f"estimate at {network:10}  8 machines {gains[0]:4.1f} times, 64 machines {gains[1]:4.1f} times")


def turn(step: Callable[[], object]) -> float:
    """The seconds of one step, on the slower rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(STEPS_IN_A_TURN):
        step()
    dist.barrier()
    return (time.perf_counter() - start) / STEPS_IN_A_TURN


def ring_seconds(machines: int, size: int, rate: float, latency: float) -> float:
    """A ring all-reduce of each bucket, and of the roll call before them."""
    hops, calls = 2 * (machines - 1), math.ceil(size / BUCKET_BYTES) + 1
    return hops * (size / machines / rate + calls * latency)


if __name__ == "__main__":
    main()
