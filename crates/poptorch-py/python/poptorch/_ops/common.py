"""What several ops share: checks of arguments, and notes in the graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch

from .. import _core
from .._active import ACTIVE, tracer
from .._aten.value import Value, op
from .._capture.alias import View
from ..poptorch_core import Error

if TYPE_CHECKING:
    from .._capture.tracer import Tracer

#: The notes that are in force in each capture, by attribute and key.
_NOTES: "WeakKeyDictionary[Tracer, dict[tuple[str, str], str]]" = WeakKeyDictionary()


def check_tensors(function: str, **arguments: object) -> None:
    for name, argument in arguments.items():
        if not isinstance(argument, torch.Tensor):
            raise Error(f"`{name}` of poptorch.{function} must be a torch.tensor, not {type(argument).__name__}")


def check_integers(function: str, **arguments: object) -> None:
    for name, argument in arguments.items():
        if not isinstance(argument, int):
            raise Error(f"`{name}` of poptorch.{function} must be an integer, not {type(argument).__name__}")


def tensor_list(function: str, name: str, tensors: object) -> list[torch.Tensor]:
    if not isinstance(tensors, list):
        raise ValueError(f"Object is not list: `{name}` of poptorch.{function} is a {type(tensors).__name__}")
    for at, each in enumerate(tensors):
        if not isinstance(each, torch.Tensor):
            raise ValueError(
                f"item {at} of `{name}` of poptorch.{function} is not torch.tensor but {type(each).__name__}"
            )
    return tensors


@contextmanager
def noted(attributes: Mapping[str, Mapping[str, object]]) -> Iterator[None]:
    """Gives these attributes to the ops that are added meanwhile, if a model is being captured."""
    active = ACTIVE.get()
    if active is None:
        yield
        return
    outer = _NOTES.get(active, {})
    notes = {(name, key): str(note) for name, pairs in attributes.items() for key, note in pairs.items()}
    for place, note in notes.items():
        active.builder.set_attribute(*place, note)
    _NOTES[active] = outer | notes
    try:
        yield
    finally:
        _NOTES[active] = outer
        for place in notes:
            if place in outer:
                active.builder.set_attribute(*place, outer[place])
            else:
                active.builder.clear_attribute(*place)


def note(attribute: str, key: str) -> str | None:
    """What `noted` has put in force."""
    return _NOTES.get(tracer(), {}).get((attribute, key))


def marked(x: torch.Tensor, attribute: str, **notes: object) -> torch.Tensor:
    """`x`, by way of an op that costs nothing and has these notes."""
    active = ACTIVE.get()
    if active is None:
        return x

    def mark(value: Value) -> Value:
        with noted({attribute: notes}):
            return op("reshape", value, shape=value.shape)

    active.begin_operator()
    alias = active.alias_of(x)
    return active.tensor_for(alias.viewed(View(mark, lambda new, _: new), alias.layout))


def apply_custom(
    name: tuple[str, str, int], inputs: Sequence[torch.Tensor], attributes: Mapping[str, object]
) -> list[torch.Tensor]:
    """Adds the registered op of this domain, name and opset."""
    active = tracer()
    active.begin_operator()
    values = [active.operand(x) for x in inputs]
    ids = _core.custom(active.builder, name, [x.id for x in values], list(attributes.items()))
    return [active.wrap(Value(id, any(x.varies for x in values))) for id in ids]


def compiled(function: Callable[..., list[torch.Tensor]], *inputs: torch.Tensor) -> list[torch.Tensor]:
    """Calls a function that needs a capture, in one of its own if need be."""
    if ACTIVE.get() is not None:
        return function(*inputs)
    from .._capture.tracer import Tracer

    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        raise Error("outside a compiled model this op has no gradient; detach its inputs, or use `torch.no_grad`")
    own, types = Tracer(is_training=False, has_poptorch_types=False), [(x.dtype, x.shape) for x in inputs]
    with own.tracing():
        results = function(*(own.input(f"input {at}", *ty) for at, ty in enumerate(types)))
        for at, result in enumerate(results):
            own.builder.output(f"output {at}", own.read(result).id)
    return _core.Program(own.builder.finish())([x.detach().contiguous() for x in inputs])
