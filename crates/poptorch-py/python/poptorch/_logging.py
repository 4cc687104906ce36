"""The package's logger, and one level and destination for it and for the Rust crates."""

import logging
import os
import sys
from typing import NamedTuple

from . import _core
from .poptorch_core import Error

logger = logging.getLogger("poptorch::python")


class _Level(NamedTuple):
    number: int
    python: int
    rust: str


_LEVELS = {
    "TRACE": _Level(0, 1, "trace"),
    "DEBUG": _Level(1, logging.DEBUG, "debug"),
    "INFO": _Level(2, logging.INFO, "info"),
    "WARN": _Level(3, logging.WARNING, "warn"),
    "ERR": _Level(4, logging.ERROR, "error"),
    "OFF": _Level(6, logging.CRITICAL + 1, "off"),
}
_OTHER_SPELLINGS = {"TRACE_ALL": "TRACE", "WARNING": "WARN", "ERROR": "ERR"}


def setLogLevel(level: str | int) -> None:
    """Sets how much is logged: TRACE, DEBUG, INFO, WARN, ERR or OFF, which are also numbered 0 to 4 and 6."""
    if isinstance(level, int):
        found = next((known for known in _LEVELS.values() if known.number == level), None)
        if found is None:
            raise ValueError(f"Invalid log level integer {level}: give 0 (TRACE) to 4 (ERR), or 6 (OFF)")
    else:
        name = str(level).upper()
        found = _LEVELS.get(_OTHER_SPELLINGS.get(name, name))
        if found is None:
            raise ValueError(f"Unknown log level {level!r}: give one of {', '.join(_LEVELS)}")
    logger.setLevel(found.python)
    _core.set_log_level(found.rust)


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"[{record.name}] [{record.levelname.lower()}] {record.message}"


class _StandardStream(logging.Handler):
    """Looks its stream up for each line, as notebooks and test runners replace it."""

    def __init__(self, stream_name: str) -> None:
        super().__init__()
        self._stream_name = stream_name

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=getattr(sys, self._stream_name), flush=True)
        except Exception:
            self.handleError(record)


def _start() -> None:
    destination = os.environ.get("POPTORCH_LOG_DEST") or "stderr"
    try:
        _core.start_logging(destination)
        is_stream = destination in ("stderr", "stdout")
        handler = _StandardStream(destination) if is_stream else logging.FileHandler(destination, encoding="utf-8")
    except OSError as error:
        raise Error(f"cannot log to `{destination}`: {error}; change or unset POPTORCH_LOG_DEST") from None
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)

    level = os.environ.get("POPTORCH_LOG_LEVEL") or "WARN"
    try:
        setLogLevel(int(level) if level.isdecimal() else level)
    except ValueError as error:
        raise ValueError(f"{error}, in POPTORCH_LOG_LEVEL") from None


_start()
