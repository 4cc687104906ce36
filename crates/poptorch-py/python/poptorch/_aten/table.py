"""The table of ATen's operators.

An entry's name is an operator's, such as `add`, or one overload's, such as `max.dim`; outside `aten` it starts with the
namespace, as in `prims::iota`. An operator with no entry needs none if PyTorch defines it by others, or if it is the
in-place or `out=` form of one that has.

A function is given every positional argument, with defaults filled in, and the keyword-only ones by name. It is not
given those that cannot change a result, such as `device`, nor `dtype` unless it names that.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from .._active import tracer
from .value import Value

F = TypeVar("F", bound=Callable[..., Any])


class Unsupported(Exception):
    """Raised by an entry for arguments that it cannot take. The text follows the operator's name, and gives a cure."""


@dataclass(frozen=True)
class Entry:
    function: Callable[..., Any]
    #: Whether it is written in PyTorch's operators on tensors, and not in the builder's on values.
    is_decomposition: bool = False
    promote: int = 0
    is_checked: bool = True
    takes_dtype: bool = False


ENTRIES: dict[str, Entry] = {}
INVERSES: dict[str, Callable[..., Value]] = {}
BORROWED: set[str] = set()
#: The operators whose results are marked as losses.
LOSSES: set[str] = set()


def rule(*names: str, promote: int = 0, is_checked: bool = True) -> Callable[[F], F]:
    """Defines operators by a function from values to a value, or to a sequence of them.

    PyTorch first checks the arguments and gives the results' types, which `expected` tells. The rule's
    results are cast to those, and must have those shapes. With `is_checked=False` there is no such step.

    The first `promote` arguments, numbers included, become values of the type that PyTorch computes in: that of the
    result, or for a boolean result the arguments' common one, and `float32` in place of a 16-bit float.

    A view's rule gives one value, and may be called again when its base has changed.
    """
    return _enter(names, promote=promote, is_checked=is_checked)


def decomposition(*names: str, is_checked: bool = True) -> Callable[[F], F]:
    """Defines operators by a function of tensors that calls other operators. It may change tensors in place."""
    return _enter(names, is_decomposition=True, is_checked=is_checked)


def borrow(*names: str) -> None:
    """Defines operators by the decompositions that PyTorch keeps for its own compilers."""
    BORROWED.update(names)


def inverse(*names: str) -> Callable[[F], F]:
    """Says how to write through a view, by a function of the view's new value, its base, and its other arguments.

    A view with none is written by a scatter, which is right but slow.
    """

    def enter(function: F) -> F:
        INVERSES.update(dict.fromkeys(names, function))
        return function

    return enter


def expected(index: int = 0) -> tuple[torch.dtype, tuple[int, ...]]:
    """The type and shape of a result of the operator whose rule is running."""
    layout = tracer().expected[index]
    assert layout is not None
    return layout.dtype, layout.shape


def value(tensor: torch.Tensor) -> Value:
    """What a tensor holds now, for a decomposition that also uses the builder's ops."""
    return tracer().read(tensor)


def tensor(value: Value) -> torch.Tensor:
    """A new tensor that holds `value`."""
    return tracer().wrap(value)


def known(x: Value, what: str) -> torch.Tensor:
    """The elements of `x`, which the operator needs while the model is compiled. A refusal calls them `what`."""
    elements = x.known()
    if elements is None:
        raise Unsupported(f"needs {what} when the model is compiled, as shapes are static; give a constant")
    return elements


def _enter(names: tuple[str, ...], **settings: Any) -> Callable[[F], F]:
    def enter(function: F) -> F:
        entry = Entry(function, takes_dtype="dtype" in inspect.signature(function).parameters, **settings)
        for name in names:
            assert name not in ENTRIES, f"{name} is defined twice"
            ENTRIES[name] = entry
        return function

    return enter
