"""The module or function that an executor wraps."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as global_hooks

from .._memory import check_dense
from ..poptorch_core import Error
from .arguments import Signature
from .objects import attributes_of


class Model:
    def __init__(self, given: Callable[..., Any]) -> None:
        self.given = given
        #: What is captured.
        self.function = _shallow_copy(given) if isinstance(given, nn.Module) else given
        #: Whose parameters and buffers are the weights.
        self.module = _module_of(self.function)
        self.signature = Signature(self.module.forward if isinstance(given, nn.Module) else given)

    def state(self) -> dict[str, torch.Tensor]:
        """The parameters and buffers. One that is tied is there once, under its first name."""
        first: dict[int, tuple[str, torch.Tensor]] = {}
        for name, tensor in [*self.module.named_parameters(), *self.module.named_buffers()]:
            first.setdefault(id(tensor), (name, tensor))
        return dict(first.values())

    def names(self) -> dict[int, str]:
        """The name in `state` for the `id` of each tensor."""
        return {id(tensor): name for name, tensor in self.state().items()}

    def modes(self) -> dict[str, bool]:
        """Whether each layer is in training mode."""
        return {name: layer.training for name, layer in self.module.named_modules()}

    @contextmanager
    def in_modes(self, modes: dict[str, bool]) -> Iterator[None]:
        layers = [(layer, layer.training, modes.get(name)) for name, layer in self.module.named_modules()]
        try:
            for layer, now, wanted in layers:
                layer.training = now if wanted is None else wanted
            yield
        finally:
            for layer, now, _ in layers:
                layer.training = now

    def check_state(self) -> None:
        """Refuses parameters and buffers that have no elements to copy."""
        for name, tensor in self.state().items():
            if nn.parameter.is_lazy(tensor):
                raise Error(f"`{name}` belongs to a lazy module, and has no shape yet; call the model once in PyTorch")
            check_dense(f"`{name}`", tensor)

    def check_backward_hooks(self) -> None:
        cure = "which a compiled backward pass cannot call; remove it, or use a `torch.autograd.Function`"
        if global_hooks._global_backward_hooks or global_hooks._global_backward_pre_hooks:
            raise Error(f"all modules have been given a backward hook, {cure}")
        for name, layer in self.module.named_modules():
            if layer._backward_hooks or layer._backward_pre_hooks:
                raise Error(f"the module `{name or type(layer).__name__}` has a backward hook, {cure}")
        for name, tensor in self.module.named_parameters():
            if tensor.requires_grad and (tensor._backward_hooks or tensor._post_accumulate_grad_hooks):
                raise Error(f"the parameter `{name}` has a backward hook, {cure}")


class Places:
    """Which objects a module's layers, parameters and buffers are. It is quick enough to be asked in each call."""

    def __init__(self, module: nn.Module) -> None:
        tables: list[Any] = [
            table for layer in module.modules() for table in (layer._parameters, layer._buffers, layer._modules)
        ]
        entries = [(table, *entry) for table in tables if isinstance(table, dict) for entry in table.items()]
        self._tables, self._keys, self._members = ([entry[at] for entry in entries] for at in range(3))

    def are_unchanged(self) -> bool:
        return all(map(operator.is_, map(dict.get, self._tables, self._keys), self._members))


def _module_of(function: Callable[..., Any]) -> nn.Module:
    """The module that `function` is or belongs to, or else a new one of the modules and parameters that it names."""
    owner = getattr(function, "__self__", function)
    if isinstance(owner, nn.Module):
        return owner
    named = attributes_of(owner)
    if isinstance(function, functools.partial):
        named |= {"func": _module_of(function.func), **function.keywords}
        named |= {str(at): value for at, value in enumerate(function.args)}
    elif inspect.isfunction(function):
        named |= {name: function.__globals__.get(name) for name in function.__code__.co_names}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            # A variable may not have been assigned yet.
            with suppress(ValueError):
                named[name] = cell.cell_contents
    holder = nn.Module()
    holder._modules.update({name: value for name, value in named.items() if isinstance(value, nn.Module)})
    holder._parameters.update({name: value for name, value in named.items() if isinstance(value, nn.Parameter)})
    return holder


def _shallow_copy(module: nn.Module) -> nn.Module:
    # `copy.copy` goes through pickling's protocol, which a parametrized module refuses.
    duplicate = object.__new__(type(module))
    vars(duplicate).update(vars(module), _compiled_call_impl=None)
    return duplicate
