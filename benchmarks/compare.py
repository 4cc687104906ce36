"""Times a step in poptorch and in its peers, on the same cores. Run it as `cargo xtask bench`.

A run of a whole suite rewrites that suite's table in docs/performance.md. The suites are:

  main    twelve workloads, against every peer
  other   other models, odd widths and batch sizes, against the peers that are ever the fastest
  narrow  nets of few channels or narrow groups, where poptorch is weakest
  bf16    the main workloads with products in bf16, against f32 and PyTorch's autocast
"""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import report
import systems
import torch
import turns
from report import Row
from workloads import MAIN, NARROW, OTHER, WORKLOADS, Workload

RUST_PEERS = ["rten", "tract"]
ONNX_PEERS = ["onnxruntime", "openvino", *RUST_PEERS]


@dataclass(frozen=True)
class Suite:
    workloads: dict[str, Workload]
    systems: list[str]
    """The first is ours."""
    tolerances: tuple[float, float] = (1e-3, 5e-3)
    """How far outputs and losses may be from ours, relative to the largest."""


SUITES = {
    "main": Suite(MAIN, ["poptorch", "eager", "compile", "jax", *ONNX_PEERS]),
    "other": Suite(OTHER, ["poptorch", "eager", "compile", "jax", "onnxruntime", "openvino"]),
    "narrow": Suite(NARROW, ["poptorch", "onnxruntime", "openvino"]),
    # Random weights magnify bf16's rounding, so that two right results can lie this far apart.
    "bf16": Suite(MAIN, ["poptorch-bf16", "poptorch", "eager-bf16"], (0.5, 0.1)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--suite", choices=SUITES, default="main")
    parser.add_argument("--peer", action="append", choices=report.TITLES, help="only these peers")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [name for name in args.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload called {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    cores = sorted(os.sched_getaffinity(0))
    if args.rounds < 1 or not 1 <= args.threads <= len(cores):
        parser.error(f"--rounds must be 1 or more, and --threads from 1 to the {len(cores)} cores that are free")
    # Some systems size their pools by the cores that they may use.
    os.sched_setaffinity(0, cores[: args.threads])
    torch.set_num_threads(args.threads)
    if args.serve:
        systems.keep_freed_memory()
        turns.serve(lambda: systems.step_of(args.serve[0], WORKLOADS[args.workloads[0]], Path(args.serve[1])))
        return
    suite, rows = SUITES[args.suite], []
    chosen = list(dict.fromkeys(suite.systems[:1] + (args.peer or suite.systems)))
    for name in args.workloads or suite.workloads:
        rows.append(measure(name, chosen, suite, args.threads, args.rounds))
        print(rows[-1], flush=True)
    if not (args.workloads or args.peer):
        report.write(args.suite, rows, chosen[1:], args.threads, args.rounds)


def measure(name: str, wanted: list[str], suite: Suite, threads: int, rounds: int) -> Row:
    work = WORKLOADS[name]
    model, batches, labels = work.build()
    ours, *peers = (system for system in wanted if runs(system, model, labels is not None))
    with ExitStack() as stack:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "model.onnx"
        if set(peers) & set(ONNX_PEERS):
            torch.onnx.export(model, (batches[0],), file, external_data=False, verbose=False)
            np.save(file.with_name("batches.npy"), torch.stack(batches).numpy())

        def start(system: str) -> turns.Worker:
            command = [sys.executable, __file__, name, "--serve", system, str(file), "--threads", str(threads)]
            if system in RUST_PEERS:
                command = [os.environ["RUST_PEERS"], system, str(file), str(file.with_name("batches.npy"))]
            return stack.enter_context(turns.started(command))

        workers, remarks = {ours: start(ours)}, {}
        # Rounding errors grow from one update to the next.
        checked = slice(None if labels is None else 3)
        expected = workers[ours].first_results[checked]
        for peer in peers:
            try:
                worker = start(peer)
            except turns.WorkerFailed:
                remarks[peer] = "fails"
                continue
            error = np.abs(worker.first_results[checked] - expected).max() / np.abs(expected).max()
            if not error <= suite.tolerances[labels is not None]:
                sys.exit(f"{name}: the results of {ours} and {peer} are {error:.1e} apart")
            workers[peer] = worker
        # The first round is left out: some systems settle only after a few steps.
        times = np.array([[worker.turn() for worker in workers.values()] for _ in range(rounds + 1)])[1:]
    ratios = dict(zip(workers, np.median(times / times[:, :1], 0).tolist(), strict=True))
    del ratios[ours]
    return Row(name, work, float(np.median(times[:, 0])), ratios, remarks)


def runs(system: str, model: torch.nn.Module, trains: bool) -> bool:
    if system == "jax":
        return trains and systems.is_perceptron(model)
    return not (trains and system in ONNX_PEERS)


if __name__ == "__main__":
    main()
