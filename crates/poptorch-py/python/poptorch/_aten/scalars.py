"""Operators that give a Python number or check one, which for elements is possible only if they are constants."""

from collections.abc import Sequence
from typing import Any

import torch

from .._active import tracer
from .table import rule
from .value import Value


@rule("_local_scalar_dense", "item", "prims::item", is_checked=False)
def item(x: Value) -> Any:
    return tracer().elements_of(x).item()


@rule("equal", is_checked=False)
def equal(x: Value, y: Value) -> bool:
    if x.shape != y.shape:
        return False
    elements = tracer().elements_of(x), tracer().elements_of(y)
    with tracer().paused():
        return torch.equal(*elements)


@rule("allclose", is_checked=False)
def allclose(x: Value, y: Value, relative: float, absolute: float, equal_nan: bool) -> bool:
    elements = tracer().elements_of(x), tracer().elements_of(y)
    with tracer().paused():
        return torch.allclose(*elements, relative, absolute, equal_nan)


@rule("is_same_size", is_checked=False)
def is_same_size(x: Value, y: Value) -> bool:
    return x.shape == y.shape


@rule("_assert_scalar", is_checked=False)
def assert_scalar(condition: float, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


@rule("sym_constrain_range", "sym_constrain_range_for_size", is_checked=False)
def assert_range(number: int, *, min: int | None, max: int | None) -> None:
    is_inside = (min is None or min <= number) and (max is None or number <= max)
    assert_scalar(is_inside, f"Invalid value range for {number} between [{min}, {max}].")


@rule("_assert_tensor_metadata", is_checked=False)
def assert_metadata(
    x: Value, shape: Sequence[int] | None, _strides: Sequence[int] | None, dtype: torch.dtype | None
) -> None:
    """What `torch.export` leaves in its graphs. Strides mean nothing to the compiled model."""
    assert_scalar(shape is None or tuple(shape) == x.shape, "Tensor sizes mismatch!")
    assert_scalar(dtype is None or tracer().device_type(dtype) == x.dtype, "Tensor dtype mismatch!")
