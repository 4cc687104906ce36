"""An optimizer's state in its two layouts: torch's, by parameter, and the device's, by name."""

from collections.abc import Iterator
from typing import Any

import torch

from ..poptorch_core import Error
from .rule import Family, Rule
from .translate import Description

Named = dict[str, torch.Tensor]

_STEP = "Step"
_LOSS_SCALE = "LossScale"


def _torch_keys(rule: Rule) -> dict[str, str]:
    """Torch's key for each of the device's prefixes."""
    if rule.family is Family.SGD:
        return {"Accl": "combined_velocity"} if rule.is_combined else {"Accl1": "momentum_buffer"}
    if rule.family is Family.RMSPROP:
        return {"Accl1": "square_avg", "Accl2": "grad_avg", "Accl3": "momentum_buffer"}
    return {"Accl1": "exp_avg", "Accl2": "exp_avg_sq"}


def _named_parameters(optimizer: torch.optim.Optimizer, described: Description) -> Iterator[tuple[str, torch.Tensor]]:
    for group in optimizer.param_groups:
        yield from ((described.names[id(each)], each) for each in group["params"] if id(each) in described.names)


def store_by_parameter(optimizer: torch.optim.Optimizer, described: Description, named: Named) -> None:
    """Puts `named` into `optimizer.state`, without copying."""
    keys, is_sgd = _torch_keys(described.rule), described.rule.family is Family.SGD
    for name, parameter in _named_parameters(optimizer, described):
        state = {key: named[f"{prefix}___{name}"] for prefix, key in keys.items() if f"{prefix}___{name}" in named}
        step = named.get(f"{_STEP}___{name}")
        if not state:
            continue
        if not is_sgd:
            optimizer.state[parameter] = {"step": torch.zeros(()) if step is None else step, **state}
        elif step is None or step > 0:
            optimizer.state[parameter] = state
        else:
            # SGD knows its first step by having no velocity.
            optimizer.state.pop(parameter, None)


def read_by_parameter(optimizer: torch.optim.Optimizer, described: Description) -> Named:
    """`optimizer.state`, under the device's names."""
    named: Named = {}
    keys = _torch_keys(described.rule)
    for name, parameter in _named_parameters(optimizer, described):
        state: dict[str, Any] = optimizer.state.get(parameter, {})
        moments = {f"{prefix}___{name}": state[key] for prefix, key in keys.items() if state.get(key) is not None}
        if moments:
            named |= {**moments, f"{_STEP}___{name}": torch.tensor(float(state.get("step", 1)))}
    return named


def conform(given: Named, current: Named, optimizer: torch.optim.Optimizer, described: Description) -> Named:
    """`given` with the names and types of the device's `current` state. The moments that it lacks start afresh."""
    prefixes, weights = {*_torch_keys(described.rule), _STEP}, dict(_named_parameters(optimizer, described))
    for name in given.keys() - current.keys():
        # The device has no use for some state, such as a frozen parameter's.
        prefix, _, weight = name.partition("___")
        if not (prefix in prefixes and weight in weights or prefix.startswith(_LOSS_SCALE)):
            raise Error(
                f"the loaded optimizer state has `{name}`, which {described.rule.name} does not keep for this model; "
                "load the state of the same type of optimizer, for parameters of the same names"
            )
    conformed = {}
    for name, old in current.items():
        prefix, _, weight = name.partition("___")
        if name in given:
            conformed[name] = _like(old, given[name], name)
        elif prefix == _STEP:
            has_stepped = described.rule.family is Family.SGD and any(
                f"{each}___{weight}" in given for each in prefixes
            )
            conformed[name] = torch.full_like(old, has_stepped)
        elif not prefix.startswith(_LOSS_SCALE):
            conformed[name] = torch.full_like(old, described.rule.is_tensorflow and prefix == "Accl1")
    return conformed


def _like(old: torch.Tensor, new: torch.Tensor, name: str) -> torch.Tensor:
    if new.shape != old.shape:
        raise Error(
            f"the loaded optimizer state `{name}` has the shape {list(new.shape)}, but the model needs "
            f"{list(old.shape)}; load a state that was saved for this model"
        )
    # The device would refuse these too, but the state would then no longer wait, and training could go on without it.
    if name.startswith(_STEP) and not (new >= 0 and float(new).is_integer()):
        raise Error(f"the loaded optimizer state `{name}` is {float(new)}; it must be a whole number, 0 or more")
    if name == f"{_LOSS_SCALE}___" and not (new > 0 and new.isfinite()):
        raise Error(f"the loaded optimizer state `{name}` is {float(new)}; it must be a finite number above 0")
    return new.detach().to_dense().to("cpu", old.dtype).contiguous()


def hyperparameters(described: Description) -> Named:
    """The numbers that the device was last given, under PopTorch's names."""
    named = {"lossScaling_FLOAT": torch.tensor(described.loss_scaling[0], dtype=torch.float32)}
    for group in described.groups:
        for name, (value, _) in group.numbers.items():
            values = torch.full((len(group.weights),), value, dtype=torch.float32)
            named |= {f"{name}___specific___{weight}": each for weight, each in zip(group.weights, values, strict=True)}
    return named
