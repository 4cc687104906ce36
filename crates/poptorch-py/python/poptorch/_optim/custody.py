"""Keeps track of where an optimizer's newest state is, and moves it when the other side needs it."""

import enum
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from . import layouts
from .layouts import Named
from .rule import variables_of
from .strays import Strays
from .translate import Description

_ATTRIBUTE = "_poptorch_custody"
#: Set on the optimizer itself while it has state that the device lacks, as every training call asks.
WAITS = "_poptorch_state_waits"


class Newest(enum.Enum):
    """Where the newest state is."""

    NOWHERE = enum.auto()
    DEVICE = enum.auto()
    #: In `Custody.named`, as it was when the optimizer lost its device.
    WITHDRAWN = enum.auto()
    #: In `Custody.named`, from a state dict or a pickle.
    LOADED = enum.auto()
    #: In `optimizer.state`.
    TORCH = enum.auto()


class Custody:
    """One optimizer's state. It does not refer to the optimizer, so that dropping that frees the device at once."""

    def __init__(self) -> None:
        self.newest = Newest.NOWHERE
        self.described: Description | None = None
        self.fetch: Callable[[], Named] | None = None
        #: The latest copy under the device's names, if `optimizer.state` is no newer.
        self.named: Named | None = None
        self.loaded_hyperparameters: Named | None = None
        self.strays = Strays()

    def move(self, optimizer: torch.optim.Optimizer, newest: Newest, named: Named | None = None) -> None:
        self.newest, self.named, self.loaded_hyperparameters = newest, named, None
        vars(optimizer)[WAITS] = newest not in (Newest.NOWHERE, Newest.DEVICE)

    def link(self, optimizer: torch.optim.Optimizer, fetch: Callable[[], Named] | None) -> None:
        if fetch is None and self.newest is Newest.DEVICE:
            self.refresh(optimizer)
            self.move(optimizer, Newest.WITHDRAWN, self.named)
        elif fetch is not None and self.newest is Newest.NOWHERE:
            self.move(optimizer, Newest.DEVICE)
        self.fetch = fetch
        # Or torch's schedulers warn that they were stepped before the optimizer was.
        vars(optimizer)["_opt_called"] = True

    def refresh(self, optimizer: torch.optim.Optimizer) -> None:
        """Brings `named` and `optimizer.state` up to date."""
        if self.newest is Newest.DEVICE and self.fetch is not None:
            self.named = self.fetch()
        if self.named is not None and self.described is not None:
            layouts.store_by_parameter(optimizer, self.described, self.named)

    def take(self, optimizer: torch.optim.Optimizer) -> Named | None:
        """The state for the device, which then has the newest. After an error it still waits."""
        if self.fetch is None or self.described is None:
            return None
        # Only `optimizer.state` remembers a parameter that was frozen while the device trained.
        given = layouts.read_by_parameter(optimizer, self.described) | (self.named or {})
        state = layouts.conform(given, self.fetch(), optimizer, self.described)
        self.move(optimizer, Newest.DEVICE)
        return state

    def hyperparameters(self) -> Named | None:
        if self.named is None:
            return None
        if self.loaded_hyperparameters is not None or self.described is None:
            return self.loaded_hyperparameters
        return layouts.hyperparameters(self.described)


def custody_of(optimizer: torch.optim.Optimizer) -> Custody:
    """The optimizer's custody. The first call hooks into the methods that read or change its state."""
    custody: Custody | None = vars(optimizer).get(_ATTRIBUTE)
    if custody is None:
        custody = vars(optimizer)[_ATTRIBUTE] = Custody()
        custody.move(optimizer, Newest.TORCH if any(optimizer.state.values()) else Newest.NOWHERE)
        optimizer.register_step_pre_hook(_before_step)
        optimizer.register_state_dict_pre_hook(_before_saving, prepend=True)
        optimizer.register_load_state_dict_post_hook(_after_loading, prepend=True)
        if variables_of(optimizer) is None:
            vars(optimizer)["__getstate__"] = functools.partial(_pickled, weakref.ref(optimizer))
    return custody


def _before_step(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    has_closure = any(callable(argument) for argument in (*args[1:], *kwargs.values()))
    # Training loops call `step` for a scheduler's sake. With no gradients it changes nothing.
    with torch._C.DisableTorchFunctionSubclass():
        if not has_closure and all(parameter.grad is None for parameter in parameters):
            return
    custody = custody_of(optimizer)
    custody.refresh(optimizer)
    if custody.named is not None and variables_of(optimizer) is None:
        # Torch's rules work in place, in the parameter's type.
        for parameter, state in optimizer.state.items():
            for key, value in state.items():
                state[key] = value.to(value.dtype if key == "step" else parameter.dtype, copy=True)
    custody.move(optimizer, Newest.TORCH)


def _before_saving(optimizer: torch.optim.Optimizer) -> None:
    custody_of(optimizer).refresh(optimizer)


def _after_loading(optimizer: torch.optim.Optimizer) -> None:
    custody_of(optimizer).move(optimizer, Newest.TORCH)


def _pickled(reference: "weakref.ref[torch.optim.Optimizer]") -> dict[str, Any]:
    optimizer = reference()
    assert optimizer is not None, "it is being pickled"
    _before_saving(optimizer)
    return type(optimizer).__getstate__(optimizer)
