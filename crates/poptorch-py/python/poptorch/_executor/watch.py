"""Fetches trained weights when the module's tensors are first touched.

A tensor whose elements are out of date has its class swapped for a subclass that sees every use. The first use
fetches all the weights and swaps every class back, so a module that is up to date has nothing of poptorch's in it.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

_FETCH = "_poptorch_fetch"

_PROPERTIES = "shape dtype device ndim layout requires_grad grad grad_fn is_leaf is_cpu is_cuda is_meta is_sparse"
_METHODS = "size dim numel nelement element_size is_floating_point is_complex __len__ __hash__"
#: What needs no elements, and what training loops ask between steps.
_HARMLESS = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    vars(torch._C.TensorBase)["grad"].__set__,
}


def watch(tensor: torch.Tensor, fetch: Callable[[], object]) -> None:
    """Has the next use of `tensor` call `fetch`, which must `release` it."""
    vars(tensor)[_FETCH] = fetch
    if not isinstance(tensor, _Watched):
        tensor.__class__ = _watched_class(type(tensor))


def release(tensor: torch.Tensor, fetch: Callable[[], object]) -> None:
    """Undoes `watch`, unless the tensor has since been given another `fetch`."""
    if vars(tensor).get(_FETCH) == fetch:
        tensor.__class__ = getattr(type(tensor), "plain_class", type(tensor))
        del vars(tensor)[_FETCH]


def is_watched(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, _Watched)


def bring_up_to_date(values: Iterable[Any]) -> bool:
    """Fetches the watched tensors among `values`, at any depth, and says whether there were any."""
    found = False
    for value in values:
        if isinstance(value, _Watched):
            found = True
            if fetch := vars(value).get(_FETCH):
                fetch()
        elif isinstance(value, list | tuple | dict):
            found |= bring_up_to_date(value.values() if isinstance(value, dict) else value)
    return found


class _Watched:
    __slots__ = ()

    plain_class: type[torch.Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _HARMLESS and bring_up_to_date([args, kwargs]):
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    def detach(self: Any) -> torch.Tensor:
        detached = torch.Tensor.detach(self)
        # Given a subclass, `Parameter(x)` insists that `detach` keeps the type.
        is_for_parameter = sys._getframe(1).f_code is torch.nn.Parameter.__new__.__code__
        return detached.as_subclass(type(self)) if is_for_parameter else detached


def _fetching(name: str) -> Callable[..., Any]:
    def method(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        bring_up_to_date([self])
        return getattr(self, name)(*args, **kwargs)

    return method


@functools.cache
def _watched_class(plain: type[torch.Tensor]) -> type[torch.Tensor]:
    # `Parameter` has its own of these, which would give the copy this class.
    members = {name: _fetching(name) for name in ("__deepcopy__", "__reduce_ex__", "__repr__")}
    return type(plain.__name__, (_Watched, plain), {"plain_class": plain, "__slots__": (), **members})
