"""An optimizer object, read into the description that the compiler takes."""

import dataclasses
import weakref
from typing import Any

import torch

from .. import _core
from ..poptorch_core import Error
from .rule import Attribute, Group, Rule, attributes_of, device_rule, max_grad_norm, setting, state_types, variables_of

#: A value, and whether it is compiled in.
Number = tuple[float, bool]

_DESTROY = "the model is already compiled, so call `destroy()` on it first"


@dataclasses.dataclass(slots=True)
class GroupDescription:
    #: The state names of the parameters that are trained.
    weights: list[str]
    numbers: dict[str, Number]


@dataclasses.dataclass(slots=True)
class History:
    """What the descriptions that serve one compilation share."""

    latest: "weakref.ref[torch.optim.Optimizer]"


@dataclasses.dataclass(slots=True)
class Description:
    """An optimizer's settings at one moment."""

    native: _core.Optimizer
    #: The state names of the parameters that it updates.
    trained: set[str]
    #: A sum over micro-batches could then overflow, so that a running mean is the better default.
    accumulates_in_half: bool
    rule: Rule
    groups: list[GroupDescription]
    loss_scaling: Number
    names: dict[int, str]
    history: History


def translate(optimizer: torch.optim.Optimizer, names: dict[int, str], previous: Description | None) -> Description:
    rule = device_rule(optimizer)
    types = state_types(optimizer, rule)
    accumulates_in_half = types[0] is torch.float16
    if previous is not None:
        _check_structure(optimizer, rule, accumulates_in_half, previous)

    attributes = attributes_of(optimizer, rule)
    groups, native_groups = [], []
    for number, group in enumerate(optimizer.param_groups):
        old = previous.groups[number] if previous else None
        numbers = {each.native_name: _number(optimizer, group, number, each, old) for each in attributes}
        weights = _weights(group["params"], number, names)
        if old is not None and weights != old.weights and (changed := set(weights) ^ set(old.weights)):
            raise Error(
                f"whether parameter group {number} trains `{min(changed)}` cannot change, by its `params` or by "
                f"`requires_grad`; {_DESTROY}"
            )
        groups.append(GroupDescription(weights, numbers))
        native_groups.append((weights, list(numbers.items()), bool(group.get("maximize"))))

    loss_scaling = _loss_scaling(optimizer, previous)
    native = _core.Optimizer(rule.name, native_groups, loss_scaling, max_grad_norm(optimizer), types)
    if previous is None:
        trained = {weight for group in groups for weight in group.weights}
        history = History(weakref.ref(optimizer))
    else:
        previous.native.check_replacement(native)
        trained, history = previous.trained, previous.history
    return Description(native, trained, accumulates_in_half, rule, groups, loss_scaling, names, history)


def _check_structure(
    optimizer: torch.optim.Optimizer, rule: Rule, accumulates_in_half: bool, previous: Description
) -> None:
    if accumulates_in_half and not previous.accumulates_in_half:
        raise ValueError(f"the optimizer cannot switch to an accum_type of float16; {_DESTROY}")
    if rule.name != previous.rule.name:
        raise Error(f"the type of the optimizer cannot change from {previous.rule.name} to {rule.name}; {_DESTROY}")
    if len(optimizer.param_groups) != len(previous.groups):
        counts = f"from {len(previous.groups)} to {len(optimizer.param_groups)}"
        raise Error(f"the number of parameter groups cannot change {counts}; {_DESTROY}")


def _weights(parameters: list[torch.Tensor], group_number: int, names: dict[int, str]) -> list[str]:
    # Looking at a parameter in the usual way would fetch it from the device.
    with torch._C.DisableTorchFunctionSubclass():
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
    try:
        return [names[id(parameter)] for parameter in trainable]
    except KeyError:
        shape = next(list(parameter.shape) for parameter in trainable if id(parameter) not in names)
        raise Error(
            f"a parameter of shape {shape} in the optimizer's group {group_number} is not one of the model's; make the "
            "optimizer from the parameters of the module that is wrapped"
        ) from None


def _number(
    optimizer: torch.optim.Optimizer,
    group: Group,
    group_number: int,
    attribute: Attribute,
    old: GroupDescription | None,
) -> Number:
    value = _float(attribute.read(group), attribute.key)
    if old is not None:
        return _replaced(old.numbers[attribute.native_name], value, attribute.key, group_number)
    variables = variables_of(optimizer)
    if variables is None:
        return value, not attribute.varies_in_torch(group)
    return value, attribute.key == "nesterov" or variables.isConstant(attribute.key)


def _loss_scaling(optimizer: torch.optim.Optimizer, previous: Description | None) -> Number:
    value = _float(setting(optimizer, "loss_scaling", 1.0), "loss_scaling")
    if previous is not None:
        return _replaced(previous.loss_scaling, value, "loss_scaling", None)
    variables = variables_of(optimizer)
    return value, variables is None or variables.isConstant("loss_scaling")


def _float(value: Any, key: str) -> float:
    try:
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise Error(f"the optimizer's `{key}` is {value!r}; it must be one number") from None


def _replaced(old: Number, value: float, key: str, group_number: int | None) -> Number:
    """What was compiled as a variable stays one, whatever its value is now."""
    old_value, is_constant = old
    if is_constant and value != old_value:
        where = "" if group_number is None else f" in parameter group {group_number}"
        cure = f"use an optimizer of poptorch.optim, and pass it `{key}` or call `variable_attrs.markAsVariable`"
        raise Error(
            f"the optimizer's `{key}`{where} was compiled as a constant, and cannot change from {old_value} to "
            f"{value}; " + ("call `destroy()` on the model first" if key == "nesterov" else f"before compiling, {cure}")
        )
    return value, is_constant
