"""Timelines of a script's own work.

With `PVTI_OPTIONS='{"enable": "true", "directory": "traces"}'`, each process writes `poptorch-PID.trace.json` there, in
the Trace Event format that Perfetto and Chrome show.
"""

import atexit
import contextlib
import functools
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from . import _environment
from .poptorch_core import Error

__all__ = ["Channel"]


class Channel:
    """A named group of spans on the timeline. It does nothing unless tracing was on when it was made."""

    def __init__(self, name: str) -> None:
        self._name = name
        settings = _environment.json_object("PVTI_OPTIONS")
        is_on = _environment.is_true(settings.get("enable"))
        self._folder = Path(str(settings.get("directory", "."))).absolute() if is_on else None

    def tracepoint(self, name: str) -> contextlib.AbstractContextManager[None]:
        """A context manager whose body is one span."""
        return contextlib.nullcontext() if self._folder is None else self._span(self._folder, name)

    def instrument(self, obj: object, *methods: str) -> Self:
        """Makes a span of each call of these methods of `obj`."""
        if self._folder is not None:
            for method in methods:
                setattr(obj, method, self._span(self._folder, method)(getattr(obj, method)))
        return self

    @contextlib.contextmanager
    def _span(self, folder: Path, name: str) -> Iterator[None]:
        trace = _open_trace(folder, os.getpid())
        start = time.monotonic_ns()
        try:
            yield
        finally:
            trace.add(self._name, name, start, time.monotonic_ns())


class _Trace:
    """One process's file. Events are written as they end, as viewers also read a trace that was never closed."""

    def __init__(self, folder: Path, process: int) -> None:
        self._process = process
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = (folder / f"poptorch-{process}.trace.json").open("wb", buffering=0)
        except OSError as error:
            raise Error(f"cannot write a trace: {error}; change the directory in PVTI_OPTIONS") from None
        self._write("[", {"ph": "M", "name": "process_name", "args": {"name": "poptorch"}})
        atexit.register(self._close)

    def add(self, channel: str, name: str, start_ns: int, end_ns: int) -> None:
        times = {"ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
        self._write(",", {"ph": "X", "cat": channel, "name": f"{channel}.{name}", **times})

    def _write(self, separator: str, event: dict[str, object]) -> None:
        if not self._file.closed:
            line = json.dumps({**event, "pid": self._process, "tid": threading.get_native_id()})
            self._file.write(f"{separator}{line}\n".encode())

    def _close(self) -> None:
        # A forked child inherits this handler, and must leave its parent's file open-ended.
        if os.getpid() == self._process:
            self._file.write(b"]\n")
        self._file.close()


_OPENING = threading.Lock()
_cached_trace = functools.cache(_Trace)


def _open_trace(folder: Path, process: int) -> _Trace:
    with _OPENING:
        return _cached_trace(folder, process)
