"""The ways to say which block a part of a model belongs to. Outside a capture they do nothing."""

import builtins
import functools
import textwrap
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from ..poptorch_core import Error
from .recorder import recorder
from .strategies import check_ipu, require

P = ParamSpec("P")
T = TypeVar("T")


class Block:
    """A context manager whose ops form a block. Blocks with one `user_id` are the same block."""

    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        _check_ids(user_id, ipu_id)
        self._user_id, self._ipu_id = user_id, ipu_id

    @staticmethod
    def useAutoId() -> None:
        """Restarts the ids "0", "1", ... that blocks without one are given."""
        if found := recorder():
            found.restart_ids()

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        """Starts a block that lasts until the next one starts."""
        _check_ids(user_id, ipu_id)
        if found := recorder():
            found.begin(user_id, ipu_id)

    def __enter__(self) -> None:
        if found := recorder():
            found.open(self._user_id, self._ipu_id)

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None and (found := recorder()):
            found.close()


def BlockFunction(user_id: str | None = None, ipu_id: int | None = None) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """A decorator that runs a function in a `Block`."""
    block = Block(user_id, ipu_id)

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def in_block(*args: P.args, **kwargs: P.kwargs) -> T:
            with block:
                return function(*args, **kwargs)

        return in_block

    return decorate


def BeginBlock(
    layer_to_call: Callable[..., Any], user_id: str | None = None, ipu_id: int | None = None
) -> torch.nn.Module:
    """Makes each call of a module start a block, and returns that module. A function is wrapped in one."""
    _check_ids(user_id, ipu_id)
    if not callable(layer_to_call):
        raise Error(f"BeginBlock takes a torch.nn.Module or a function, not {type(layer_to_call).__name__}")
    module = layer_to_call if isinstance(layer_to_call, torch.nn.Module) else _Function(layer_to_call)
    if _starts(module):
        raise Error("this module has already been assigned to a block; call poptorch.removeBlocks on it first")
    module.register_forward_pre_hook(_Start(user_id, ipu_id), prepend=True)
    return module


def removeBlocks(module: torch.nn.Module) -> None:
    """Undoes `BeginBlock` for a module and all those inside it."""
    for each in module.modules():
        for key in _starts(each):
            del each._forward_pre_hooks[key]


def describe(module: object) -> str:
    """A module's `repr`, with each `BeginBlock` in front of its layer."""
    if not isinstance(module, torch.nn.Module) or not any(map(_starts, module.modules())):
        return repr(module)
    prefix = "".join(f"{start!r} " for start in _starts(module).values())
    if not module._modules:
        return prefix + repr(module)
    lines = module.extra_repr().splitlines() + [f"({key}): {describe(each)}" for key, each in module._modules.items()]
    inside = textwrap.indent("\n".join(lines), "  ")
    return f"{prefix}{type(module).__name__}(\n{inside}\n)"


def print(*objects: object, **settings: Any) -> None:
    """Python's `print`, which also shows the `BeginBlock`s of modules."""
    builtins.print(*(describe(each) if isinstance(each, torch.nn.Module) else each for each in objects), **settings)


class _Start:
    """The hook that `BeginBlock` adds."""

    def __init__(self, user_id: str | None, ipu_id: int | None) -> None:
        self._user_id, self._ipu_id = user_id, ipu_id

    def __call__(self, *_: object) -> None:
        if found := recorder():
            found.begin(found.id_of(self) if self._user_id is None else self._user_id, self._ipu_id)

    def __repr__(self) -> str:
        return f"BeginBlock(user_id={self._user_id}, ipu_id={self._ipu_id})"


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def _starts(module: torch.nn.Module) -> dict[int, _Start]:
    return {key: hook for key, hook in module._forward_pre_hooks.items() if isinstance(hook, _Start)}


def _check_ids(user_id: object, ipu_id: object) -> None:
    require(user_id is None or isinstance(user_id, str), f"Block IDs must be strings, not {user_id!r}")
    if ipu_id is not None:
        check_ipu(ipu_id)
