"""Times several processes in short turns, each while the others are stopped, since a machine's speed drifts.

A worker prints its first results as one line of JSON. Then, for each line that it reads, it takes a turn and prints
its median step in milliseconds.
"""

import json
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

# Enough to reach the packed weights, which inference uses from its fourth step.
CHECKED_STEPS = 5
TURN_SECONDS = 0.25


class WorkerFailed(Exception):
    """A worker ended without an answer."""


class Worker:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process
        self.first_results = np.array(self.answer())

    def turn(self) -> float:
        assert self.process.stdin
        self.process.send_signal(signal.SIGCONT)
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        return float(self.answer())

    def answer(self) -> Any:
        assert self.process.stdout
        line = self.process.stdout.readline()
        if not line:
            raise WorkerFailed(f"{self.process.args!r} ended with status {self.process.wait()}")
        self.process.send_signal(signal.SIGSTOP)
        return json.loads(line)


@contextmanager
def started(command: list[str]) -> Iterator[Worker]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Worker(process)
        finally:
            process.send_signal(signal.SIGCONT)


def serve(make_step: Callable[[], Callable[[], Any]]) -> None:
    """The worker's side."""
    answers, sys.stdout = sys.stdout, sys.stderr
    step = make_step()
    print(json.dumps([np.asarray(step()).ravel().tolist() for _ in range(CHECKED_STEPS)]), file=answers, flush=True)
    for _ in sys.stdin:
        step()  # refills the caches
        times: list[float] = []
        end = time.perf_counter() + TURN_SECONDS
        while (start := time.perf_counter()) < end:
            step()
            times.append(time.perf_counter() - start)
        print(1e3 * statistics.median(times), file=answers, flush=True)
