"""What the five classes of `poptorch.optim` share."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from . import host_step
from .custody import Newest, custody_of
from .layouts import Named
from .rule import checked_type
from .variables import VariableAttributes

# Torch's wrapper imports all of `torch._dynamo`, which takes longer than compiling a small model.
_add_param_group = inspect.unwrap(torch.optim.Optimizer.add_param_group)


class Optimizer(torch.optim.Optimizer):
    """The base of the optimizers of `poptorch.optim`.

    An argument that is passed, to the optimizer or in a group, is variable; one left at `None` is constant.
    """

    #: Which attributes `setOptimizer` may change.
    variable_attrs: VariableAttributes
    loss_scaling: float
    accum_type: torch.dtype
    _setting_names: tuple[str, ...]

    def _start(
        self,
        params: Any,
        arguments: dict[str, Any],
        group_settings: dict[str, tuple[Any, Any]],
        settings: dict[str, tuple[Any, Any]],
    ) -> None:
        """`arguments` are for the parent class. Each setting is what was passed, and what `None` stands for."""
        if not isinstance(params, torch.Tensor | set):
            params = list(params)
        passed = {name for name, value in arguments.items() if value is not None}
        in_groups = {name for group in params if isinstance(group, dict) for name in group}
        self._start_parent(params, {name: arguments[name] for name in passed})

        for name, (value, default) in group_settings.items():
            self.defaults[name] = default if value is None else value
            for group in self.param_groups:
                group.setdefault(name, self.defaults[name])
        for name, (value, default) in settings.items():
            value = default if value is None else value
            setattr(self, name, checked_type(name, value) if name.endswith("accum_type") else value)
        self._setting_names = tuple(settings)

        passed |= {name for name, (value, _) in (group_settings | settings).items() if value is not None}
        passed |= in_groups.intersection(self.defaults)
        self.variable_attrs = VariableAttributes(passed, [*self.defaults, *settings])

    def _start_parent(self, params: Any, arguments: dict[str, Any]) -> None:
        super().__init__(params, **arguments)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters with settings of their own. A compiled model takes no more groups."""
        _add_param_group(self, param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters from their `grad`, by the rule that the device follows. A wrapped model needs none."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            host_step.step(self)
        return loss

    def has_state(self) -> bool:
        """Whether `state_dict()` has an `ipu_state`."""
        return custody_of(self).newest in (Newest.DEVICE, Newest.WITHDRAWN, Newest.LOADED)

    def state_dict(self) -> dict[str, Any]:
        """Torch's `state` and `param_groups`, with `ipu_state` and `ipu_param`, which are `None` before compiling.

        `ipu_state` has the tensors of `state` under the device's names. `ipu_param` reports the device's settings.
        """
        custody = custody_of(self)
        return {**super().state_dict(), **_device_entries(custody.named, custody.hyperparameters())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads what `state_dict()` returned. A wrapped model receives it before its next step."""
        _check_version(state_dict)
        if "ipu_state" not in state_dict or "ipu_param" not in state_dict:
            raise RuntimeError(
                "Only IPU optimizer states can be loaded, and this has no `ipu_state` and `ipu_param`; to go on from "
                "the state of one of torch's optimizers, add both keys with the value None"
            )
        for key in ("ipu_state", "ipu_param"):
            named = {} if state_dict[key] is None else state_dict[key]
            if not (isinstance(named, dict) and all(isinstance(value, torch.Tensor) for value in named.values())):
                raise RuntimeError(f"Only IPU optimizer states can be loaded, whose `{key}` is a dict of tensors")
        custody_of(self)
        with torch.optim.preserve_state_dtype_on_load():
            super().load_state_dict(state_dict)
        self._adopt(state_dict["ipu_state"], state_dict["ipu_param"])

    def __getstate__(self) -> dict[str, Any]:
        custody = custody_of(self)
        custody.refresh(self)
        own = {name: getattr(self, name) for name in (*self._setting_names, "_setting_names", "variable_attrs")}
        return {**super().__getstate__(), **own, **_device_entries(custody.named, custody.hyperparameters())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _check_version(state)
        super().__setstate__({key: value for key, value in state.items() if key not in ("ipu_state", "ipu_param")})
        self._adopt(state.get("ipu_state"), state.get("ipu_param"))

    def _adopt(self, state: Named | None, hyperparameters: Named | None) -> None:
        if state is not None:
            custody = custody_of(self)
            custody.move(self, Newest.LOADED, dict(state))
            custody.loaded_hyperparameters = dict(hyperparameters or {})


def _check_version(state: dict[str, Any]) -> None:
    """The first format has PopTorch's keys alone, so only later ones name their version."""
    if (version := state.get("format_version", 1)) != 1:
        raise RuntimeError(
            f"The optimizer's state has format version {version}, and this release reads only 1; upgrade poptorch"
        )


def _device_entries(state: Named | None, hyperparameters: Named | None) -> dict[str, Named | None]:
    return {"ipu_state": None if state is None else dict(state), "ipu_param": hyperparameters}
