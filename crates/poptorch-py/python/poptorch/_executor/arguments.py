"""Binds a call's arguments to the signature of `forward`, and compares them with those that were compiled for."""

import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any, NamedTuple

import torch

from .._logging import logger
from .._memory import check_dense
from ..poptorch_core import Error
from .objects import holds
from .structure import Leaves, Mismatch, collect_by_key

_ANYTHING = [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
#: Tensors, and what cannot change in place.
_FLAT = (torch.Tensor, type(None), int, float, str)


class Call(NamedTuple):
    """The arguments as they were given, and as they are bound."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Those of the named parameters, defaults included, in the signature's order.
    named: dict[str, Any]
    #: What `*args` and `**kwargs` take.
    rest: tuple[Any, ...]
    extra: dict[str, Any]


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:
            parameters = _ANYTHING

        def names(*kinds: object) -> list[str]:
            return [each.name for each in parameters if each.kind in kinds]

        self.positional = names(Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        self.keywords = set(names(Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY))
        self.rest_name = next(iter(names(Parameter.VAR_POSITIONAL)), None)
        self._takes_extra = bool(names(Parameter.VAR_KEYWORD))
        named = {*self.positional, *self.keywords}
        self._defaults = {each.name: each.default for each in parameters if each.name in named}

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        rest, extra = args[len(self.positional) :], {}
        if rest and self.rest_name is None:
            raise AssertionError(f"Too many arguments provided: the model takes {self.positional}, but got {len(args)}")
        given = dict(zip(self.positional, args, strict=False))
        for name, value in kwargs.items():
            if name in self.keywords and name in given:
                raise AssertionError(f"Parameter {name} was passed more than once")
            if name in self.keywords:
                given[name] = value
            elif self._takes_extra:
                extra[name] = value
            else:
                raise AssertionError(f"{name} is not a valid parameter: the model takes {list(self._defaults)}")
        named = self._defaults | given
        for name, value in named.items():
            if value is Parameter.empty:
                raise Error(f"Mandatory parameter {name} missing; give it in the call")
        return Call(args, kwargs, named, rest, extra)


class Shortcut:
    """Finds the tensors of a call that has no nesting and is written like the first, without binding it."""

    def __init__(self, signature: Signature, call: Call) -> None:
        self._count, self._keywords = len(call.args), dict.fromkeys(call.kwargs).keys()
        values = [*call.args, *call.kwargs.values()]
        self._constants = [(at, value) for at, value in enumerate(values) if not isinstance(value, torch.Tensor)]
        # Binding the places of the arguments gives them in the order of the program's inputs.
        by_keyword = {name: _Place(at) for at, name in enumerate(call.kwargs, self._count)}
        bound = signature.bind(tuple(map(_Place, range(self._count))), by_keyword)
        places = [each for each in (*bound.named.values(), *bound.rest, *bound.extra.values()) if type(each) is _Place]
        self._places = [at for at in places if isinstance(values[at], torch.Tensor)]
        self._takes_all = self._places == list(range(len(values)))

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
        """What stands where the first call had tensors, or `None` if anything else may differ."""
        if len(args) != self._count:
            return None
        if kwargs or self._keywords:
            if kwargs.keys() != self._keywords:
                return None
            args = (*args, *map(kwargs.get, self._keywords))
        if self._takes_all:
            return args
        for at, value in self._constants:
            if args[at] is not value:
                return None
        return tuple(map(args.__getitem__, self._places))


class _Place(int):
    """The position of an argument among all those of a call."""


class Arguments:
    """The arguments that a program is compiled for."""

    def __init__(self, signature: Signature, call: Call) -> None:
        leaves = Leaves(merges_repeats=False)
        self._named = {name: leaves.describe(name, value) for name, value in call.named.items()}
        self._rest = leaves.each(signature.rest_name or "args", call.rest)
        self._extra = {name: leaves.describe(name, value) for name, value in call.extra.items()}
        for name, tensor in leaves.found:
            check_dense(f"the input {name}", tensor)
        #: The name, type and shape of each tensor.
        self.tensors = [(name, tensor.dtype, tensor.shape) for name, tensor in leaves.found]
        given = [*call.args, *call.kwargs.values()]
        is_flat = all(isinstance(value, _FLAT) for value in given)
        has_all_tensors = sum(isinstance(value, torch.Tensor) for value in given) == len(self.tensors)
        self.shortcut = Shortcut(signature, call) if is_flat and has_all_tensors else None
        # A wrapper around `forward` may tell a default from the same value given, so it is called as the user did. But
        # a default that is a tensor is an input, since a later call may give another.
        with_tensors = [name for name, value in call.named.items() if holds(value, torch.Tensor)]
        counts = [signature.positional.index(name) + 1 for name in with_tensors if name not in signature.keywords]
        self._positional = signature.positional[: max([len(call.args), *counts])]
        keywords = [name for name in call.kwargs if name in signature.keywords]
        self._keywords = [name for name in dict.fromkeys(keywords + with_tensors) if name not in self._positional]
        for name in leaves.dicts:
            logger.warning("the input %s is a dict: it is matched by key, and keeps the order of the first call", name)

    def collect(self, call: Call) -> list[torch.Tensor]:
        """The tensors of `call`. It raises `Mismatch` if they are not all that differs."""
        tensors: list[torch.Tensor] = []
        for name, structure in self._named.items():
            structure.collect(call.named[name], tensors)
        if len(call.rest) != len(self._rest):
            raise Mismatch(
                f"Number of positional arguments mismatch: expected {len(self._positional) + len(self._rest)} "
                f"but got {len(call.args)}"
            )
        for structure, value in zip(self._rest, call.rest, strict=True):
            structure.collect(value, tensors)
        collect_by_key("the keyword arguments", self._extra, call.extra, tensors)
        return tensors

    def build(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments, with these tensors."""
        args = [*(self._named[name] for name in self._positional), *self._rest]
        kwargs = {name: self._named[name] for name in self._keywords} | self._extra
        return tuple(each.build(tensors) for each in args), {name: each.build(tensors) for name, each in kwargs.items()}

    def placeholders(self) -> list[torch.Tensor]:
        """Zeros of the tensors' types, which take no room."""
        return [torch.zeros((), dtype=dtype, device="cpu").expand(shape) for _, dtype, shape in self.tensors]
