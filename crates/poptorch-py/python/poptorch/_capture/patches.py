"""The parts of PyTorch that no mode sees. They are replaced while any thread captures, and only for that thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd.function import FunctionMeta

from .._active import ACTIVE, tracer
from . import custom_gradient

_lock = threading.Lock()
_captures = 0
_originals: dict[str, Callable[..., Any]] = {}


@contextmanager
def patched() -> Iterator[None]:
    global _captures
    from torch._higher_order_ops import utils
    from torch.utils import checkpoint

    replacements = [(checkpoint, "_checkpoint_impl", _checkpoint), (utils, "_hop_compile_and_call", _call_control)]
    with _lock:
        if _captures == 0:
            for module, name, replacement in replacements:
                _originals[name] = getattr(module, name)
                setattr(module, name, replacement)
            FunctionMeta.__getattribute__ = _look_up  # type: ignore[method-assign]
        _captures += 1
    try:
        yield
    finally:
        with _lock:
            _captures -= 1
            if _captures == 0:
                del FunctionMeta.__getattribute__
                for module, name, _ in replacements:
                    setattr(module, name, _originals[name])


def _checkpoint(function: Callable[..., Any], args: Any, kwargs: Any, **settings: Any) -> Any:
    """What to keep and what to compute again is the compiler's business."""
    if ACTIVE.get() is None:
        return _originals["_checkpoint_impl"](function, args, kwargs, **settings)
    return function(*args, **kwargs)


def _call_control(function: Callable[..., Any], args: Any, kwargs: Any = None) -> Any:
    """`torch.cond` and its kin would start `torch.compile`."""
    if ACTIVE.get() is None:
        return _originals["_hop_compile_and_call"](function, args, kwargs)
    return function(*args, **(kwargs or {}))


class _Applying(threading.local):
    """How far this thread is in a call of `Function.apply`."""

    #: The function whose `forward` is looked up next, and whether gradients were enabled for it.
    begun: tuple[type, bool] | None = None
    #: The function whose `setup_context` is looked up next, but has run.
    done: type | None = None


_applying = _Applying()


def _look_up(function: Any, name: str) -> Any:
    """`apply` is C++, and models keep it under other names, so it is steered by what it looks up on its class.

    It asks for `_backward_cls`, switches gradients off, and then calls `forward` and any `setup_context`.
    """
    if ACTIVE.get() is not None:
        if name == "_backward_cls":
            _applying.begun = function, torch.is_grad_enabled()
        elif name == "forward" and _applying.begun is not None and _applying.begun[0] is function:
            has_gradient, _applying.begun = _applying.begun[1], None
            return lambda *args, **kwargs: _forward(function, args, kwargs, has_gradient)
        elif name == "setup_context" and _applying.done is function:
            _applying.done = None
            return lambda *_: None
    return type.__getattribute__(function, name)


def _forward(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], has_gradient: bool) -> Any:
    from torch.utils.checkpoint import CheckpointFunction

    if function is CheckpointFunction:
        _, inner, _, *operands = args
        with torch.set_grad_enabled(has_gradient):
            result = inner(*operands)
        return tuple(map(_renamed, result)) if isinstance(result, tuple) else _renamed(result)
    if function.setup_context is torch.autograd.Function.setup_context:
        return custom_gradient.apply(function, args[1:], kwargs, has_gradient)
    result = custom_gradient.apply(function, args, kwargs, has_gradient)
    _applying.done = function
    return result


def _renamed(x: object) -> object:
    """`apply` would detach an input that is returned as it is."""
    return tracer().tensor_for(tracer().alias_of(x)) if isinstance(x, torch.Tensor) else x
