"""The user's own ways to take apart and rebuild arguments and results."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import torch


class ICustomArgParser(ABC):
    """Lets instances of a class be inputs and outputs. Register it with `registerCustomArgParser`."""

    @abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[torch.Tensor]:
        """The tensors in `struct`, always in the same order."""

    @abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[torch.Tensor]) -> Any:
        """A new object like `original_structure`, with the next tensors in place of its own."""


_PARSERS: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    """Uses `arg_parser` for objects of exactly this type. `None` unregisters it."""
    if not isinstance(arg_data_type, type):
        raise AssertionError(f"arg_data_type must be a class, not {arg_data_type!r}")
    if arg_parser is None:
        _PARSERS.pop(arg_data_type, None)
    elif isinstance(arg_parser, ICustomArgParser):
        _PARSERS[arg_data_type] = arg_parser
    else:
        raise AssertionError(f"arg_parser must be an instance of a subclass of ICustomArgParser, not {arg_parser!r}")


def parser_for(value: object) -> ICustomArgParser | None:
    """The parser that is registered for the type of `value`."""
    return _PARSERS.get(type(value))


def registered() -> dict[type, ICustomArgParser]:
    """All the parsers, by type."""
    return dict(_PARSERS)
