"""Operators that give a Python number, which is possible only for constants."""

from typing import Any

from .._active import tracer
from .table import rule
from .value import Value


@rule("_local_scalar_dense", "item", is_checked=False)
def item(x: Value) -> Any:
    return tracer().elements_of(x).item()


@rule("equal", is_checked=False)
def equal(x: Value, y: Value) -> bool:
    return x.shape == y.shape and tracer().elements_of(x).equal(tracer().elements_of(y))
