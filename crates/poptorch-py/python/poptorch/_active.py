"""The capture that is under way on this thread, if any."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

from .poptorch_core import Error

if TYPE_CHECKING:
    from ._capture.tracer import Tracer

ACTIVE: ContextVar["Tracer | None"] = ContextVar("tracer", default=None)


def tracer() -> "Tracer":
    """The tracer, for code that only a capture should reach."""
    found = ACTIVE.get()
    if found is None:
        raise Error(
            "this tensor was made while a model was compiled, and has no values; "
            "return it from `forward`, or copy it into a registered buffer"
        )
    return found
