"""The nesting of arguments and results: where their tensors are, and what is compiled in."""

import copy
import reprlib
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..poptorch_core import Error
from .objects import attributes_of, holds
from .parsers import ICustomArgParser, parser_for


class Mismatch(Exception):
    """How a value differs from the one that was compiled for."""

    @classmethod
    def of(cls, what: str, name: str, expected: object, found: object) -> "Mismatch":
        return cls(f"{what} mismatch for {name}: expected {expected} but got {found}")


class Structure(ABC):
    """One value, less the elements of its tensors."""

    @abstractmethod
    def collect(self, value: Any, tensors: list[torch.Tensor]) -> None:
        """Appends the tensors of `value`, or raises `Mismatch`."""

    @abstractmethod
    def build(self, tensors: Sequence[torch.Tensor]) -> Any:
        """The value with these tensors, which are in the order of the `Leaves` that described it."""


class Leaf(NamedTuple):
    name: str
    tensor: torch.Tensor


class Leaves:
    """Describes values, and gathers their tensors."""

    def __init__(self, *, merges_repeats: bool) -> None:
        self.found: list[Leaf] = []
        #: The names of the dicts that hold tensors.
        self.dicts: list[str] = []
        self._places: dict[int, int] | None = {} if merges_repeats else None
        self._open: set[int] = set()

    def describe(self, name: str, value: Any) -> Structure:
        if isinstance(value, torch.Tensor):
            return self._tensor(name, value)
        if parser := parser_for(value):
            return _Custom(name, value, parser, self.each(name, _parsed(name, value, parser)))
        if type(value) not in (tuple, list, dict) and not holds(value, torch.Tensor):
            return _Constant(name, value)
        if id(value) in self._open or isinstance(value, set | frozenset):
            problem = "contains itself" if id(value) in self._open else "is a set of tensors, which has no order"
            raise Error(f"{name} {problem}; use a list, or give its class a parser with `registerCustomArgParser`")
        self._open.add(id(value))
        structure = self._container(name, value)
        self._open.remove(id(value))
        return structure

    def each(self, name: str, values: Collection[Any]) -> list[Structure]:
        return [self.describe(f"{name}[{at}]", value) for at, value in enumerate(values)]

    def _container(self, name: str, value: Any) -> Structure:
        if type(value) in (tuple, list):
            return _Sequence(name, type(value), self.each(name, value))
        items: list[Structure] | dict[Any, Structure] | None = None
        if isinstance(value, tuple | list | deque):
            items = self.each(name, value)
        elif isinstance(value, dict):
            self.dicts += [name] if holds(value, torch.Tensor) else []
            items = {key: self.describe(f"{name}[{key!r}]", item) for key, item in value.items()}
        attributes = {key: self.describe(f"{name}.{key}", item) for key, item in attributes_of(value).items()}
        return _Container(name, value, items, attributes)

    def _tensor(self, name: str, tensor: torch.Tensor) -> Structure:
        if tensor.is_nested:
            raise Error(f"{name} is a nested tensor, which has no static shape; pad it")
        place = len(self.found) if self._places is None else self._places.setdefault(id(tensor), len(self.found))
        if place == len(self.found):
            self.found.append(Leaf(name, tensor))
        return _Tensor(name, tensor, place)


def collect_by_key(
    name: str, expected: Mapping[Any, Structure], given: Mapping[Any, Any], tensors: list[torch.Tensor]
) -> None:
    if expected.keys() != given.keys():
        missing, surplus = [key for key in expected if key not in given], [key for key in given if key not in expected]
        lists = [("Missing", missing), ("Unexpected", surplus)]
        details = [f"{kind} arguments: {', '.join(map(str, keys))}" for kind, keys in lists if keys]
        raise Mismatch(". ".join([f"Keys mismatch for {name}", *details]))
    for key, structure in expected.items():
        structure.collect(given[key], tensors)


def _collect_in_order(name: str, expected: list[Structure], given: Sequence[Any], tensors: list[torch.Tensor]) -> None:
    if len(given) != len(expected):
        raise Mismatch.of("Length", name, len(expected), len(given))
    for structure, item in zip(expected, given, strict=True):
        structure.collect(item, tensors)


class _Tensor(Structure):
    def __init__(self, name: str, tensor: torch.Tensor, place: int) -> None:
        self._name, self._dtype, self._shape, self.place = name, tensor.dtype, tensor.shape, place

    def collect(self, value: Any, tensors: list[torch.Tensor]) -> None:
        if not isinstance(value, torch.Tensor) or value.is_nested:
            raise Mismatch.of("Type", self._name, torch.Tensor, type(value))
        if value.dtype is not self._dtype:
            raise Mismatch.of("Data type", self._name, self._dtype, value.dtype)
        if value.shape != self._shape:
            raise Mismatch.of("Shape", self._name, self._shape, value.shape)
        tensors.append(value)

    def build(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return tensors[self.place]


class _Constant(Structure):
    def __init__(self, name: str, value: Any) -> None:
        self._name, self._value = name, value
        # Copies, so that a change in place is noticed.
        self._attributes = attributes_of(value)
        try:
            duplicate = copy.deepcopy(value) if _has_equality(type(value)) else value
        except (TypeError, copy.Error):
            duplicate = value
        self._duplicate = duplicate if _are_equal(duplicate, value) else value

    def collect(self, value: Any, tensors: list[torch.Tensor]) -> None:
        if type(value) is not type(self._value):
            raise Mismatch.of("Type", self._name, type(self._value), type(value))
        if not _are_equal(value, self._duplicate):
            raise Mismatch.of("Value", self._name, _shown(self._duplicate), _shown(value))
        if self._attributes and value is self._duplicate:
            for key, old in self._attributes.items():
                if not _are_equal(new := getattr(value, key, None), old):
                    raise Mismatch.of("Value", f"{self._name}.{key}", _shown(old), _shown(new))

    def build(self, tensors: Sequence[torch.Tensor]) -> Any:
        return self._value


class _Sequence(Structure):
    """A plain tuple or list. Most results are one, so it is kept quick."""

    def __init__(self, name: str, kind: Any, items: list[Structure]) -> None:
        self._name, self._kind, self._items = name, kind, items
        places = [item.place for item in items if isinstance(item, _Tensor)]
        self._places = places if len(places) == len(items) else None

    def collect(self, value: Any, tensors: list[torch.Tensor]) -> None:
        if type(value) is not self._kind:
            raise Mismatch.of("Type", self._name, self._kind, type(value))
        _collect_in_order(self._name, self._items, value, tensors)

    def build(self, tensors: Sequence[torch.Tensor]) -> Any:
        if self._places is not None:
            return self._kind(map(tensors.__getitem__, self._places))
        return self._kind([item.build(tensors) for item in self._items])


class _Container(Structure):
    """Another sequence, a dict, or any other object with tensors among its attributes."""

    def __init__(
        self,
        name: str,
        value: Any,
        items: list[Structure] | dict[Any, Structure] | None,
        attributes: dict[str, Structure],
    ) -> None:
        self._name, self._kind, self._items, self._attributes = name, type(value), items, attributes
        self._default_factory = value.default_factory if isinstance(value, defaultdict) else None
        self._longest = value.maxlen if isinstance(value, deque) else None

    def collect(self, value: Any, tensors: list[torch.Tensor]) -> None:
        if type(value) is not self._kind:
            raise Mismatch.of("Type", self._name, self._kind, type(value))
        if isinstance(self._items, list):
            _collect_in_order(self._name, self._items, value, tensors)
        elif self._items is not None:
            collect_by_key(self._name, self._items, value, tensors)
        if self._attributes:
            collect_by_key(self._name, self._attributes, attributes_of(value), tensors)

    def build(self, tensors: Sequence[torch.Tensor]) -> Any:
        if isinstance(self._items, list):
            value = self._sequence([item.build(tensors) for item in self._items])
        else:
            value = self._mapping({key: item.build(tensors) for key, item in (self._items or {}).items()})
        for key, attribute in self._attributes.items():
            object.__setattr__(value, key, attribute.build(tensors))
        return value

    # As when unpickling, no `__init__` runs: nothing says what its arguments are.

    def _sequence(self, items: list[Any]) -> Any:
        kind: Any = self._kind
        if hasattr(kind, "n_sequence_fields"):
            return kind(items)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, items)
        value = kind.__new__(kind)
        if isinstance(value, deque):
            deque.__init__(value, items, self._longest)
        else:
            list.extend(value, items)
        return value

    def _mapping(self, items: dict[Any, Any]) -> Any:
        kind: Any = self._kind
        if kind is dict:
            return items
        value = kind.__new__(kind)
        for key, item in items.items():
            (OrderedDict if isinstance(value, OrderedDict) else dict).__setitem__(value, key, item)
        if self._default_factory is not None:
            value.default_factory = self._default_factory
        return value


class _Custom(Structure):
    def __init__(self, name: str, value: Any, parser: ICustomArgParser, items: list[Structure]) -> None:
        self._name, self._value, self._parser, self._items = name, value, parser, items

    def collect(self, value: Any, tensors: list[torch.Tensor]) -> None:
        if type(value) is not type(self._value):
            raise Mismatch.of("Type", self._name, type(self._value), type(value))
        _collect_in_order(self._name, self._items, list(self._parser.yieldTensors(value)), tensors)

    def build(self, tensors: Sequence[torch.Tensor]) -> Any:
        return self._parser.reconstruct(self._value, iter([item.build(tensors) for item in self._items]))


def _parsed(name: str, value: Any, parser: ICustomArgParser) -> list[torch.Tensor]:
    tensors = list(parser.yieldTensors(value))
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise Error(f"`{type(parser).__name__}.yieldTensors` gave something other than a tensor for {name}")
    return tensors


def _has_equality(kind: type) -> bool:
    return any("__eq__" in vars(base) for base in kind.__mro__[:-1])


def _are_equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, float) and isinstance(b, float):
        # A NaN equals itself, and the two zeros differ.
        return a.hex() == b.hex()
    if hasattr(a, "tobytes") and hasattr(a, "shape") and type(a) is type(b):
        return bool(
            (a.shape, getattr(a, "dtype", None), a.tobytes()) == (b.shape, getattr(b, "dtype", None), b.tobytes())
        )
    try:
        return bool(a == b)
    except (ValueError, TypeError, RuntimeError):
        return False


def _shown(value: object) -> str:
    return value if isinstance(value, str) else reprlib.repr(value)
