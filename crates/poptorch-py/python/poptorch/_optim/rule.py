"""Which update rule an optimizer object stands for."""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..poptorch_core import Error
from .variables import VariableAttributes

Group = dict[str, Any]


class Family(enum.Enum):
    SGD = enum.auto()
    ADAM = enum.auto()
    RMSPROP = enum.auto()
    LAMB = enum.auto()


class LambBase(torch.optim.Optimizer):
    """Stands for the class that torch lacks, so that every family is known by a base class."""


class Rule(NamedTuple):
    """What a compiled update cannot change, other than constant numbers."""

    family: Family
    is_combined: bool = False
    decouples_decay: bool = False
    corrects_bias: bool = True
    is_centered: bool = False
    is_tensorflow: bool = False

    @property
    def name(self) -> str:
        """As the native module spells it."""
        no_bias = "" if self.corrects_bias else "_NO_BIAS"
        if self.family is Family.SGD:
            return "SGD1" if self.is_combined else "SGD2"
        if self.family is Family.ADAM:
            return "ADAMW" + no_bias if self.decouples_decay else "ADAM"
        if self.family is Family.LAMB:
            return "LAMB" + no_bias
        return "RMSPROP" + "_CENTERED" * self.is_centered + "_TF" * self.is_tensorflow


def family_of(optimizer: object) -> Family:
    if isinstance(optimizer, torch.optim.Adam):
        return Family.ADAM
    if isinstance(optimizer, torch.optim.SGD):
        return Family.SGD
    if isinstance(optimizer, torch.optim.RMSprop):
        return Family.RMSPROP
    if isinstance(optimizer, LambBase):
        return Family.LAMB
    raise AssertionError(
        f"Unsupported optimizer type {type(optimizer).__name__}: use SGD, Adam, AdamW or RMSprop of torch.optim, or "
        "one of poptorch.optim"
    )


def variables_of(optimizer: torch.optim.Optimizer) -> VariableAttributes | None:
    """`None` for an optimizer of torch's."""
    found: VariableAttributes | None = vars(optimizer).get("variable_attrs")
    return found


def setting(optimizer: torch.optim.Optimizer, name: str, default: Any) -> Any:
    """An attribute that only the classes of `poptorch.optim` have."""
    value = None if variables_of(optimizer) is None else getattr(optimizer, name, None)
    return default if value is None else value


def max_grad_norm(optimizer: torch.optim.Optimizer) -> float:
    return float(setting(optimizer, "max_grad_norm", math.inf))


def state_types(optimizer: torch.optim.Optimizer, rule: Rule) -> list[torch.dtype | None]:
    """The types of the accumulator and of the two moments. `None` is the type in which the update is computed."""
    first = "velocity_accum_type" if rule.family is Family.SGD else "first_order_momentum_accum_type"
    names = ("accum_type", first, "second_order_momentum_accum_type")
    types = [checked_type(name, setting(optimizer, name, None)) for name in names]
    # Left to itself, the combined form takes the weight's type.
    return [dtype if dtype is torch.float16 or rule.is_combined else None for dtype in types]


def checked_type(name: str, dtype: object) -> torch.dtype:
    if dtype is None or dtype is torch.float32:
        return torch.float32
    if dtype is not torch.float16:
        raise AssertionError(f"{name} is {dtype}; it must be either torch.float32 or torch.float16")
    return torch.float16


def rule_of(optimizer: torch.optim.Optimizer, group: Group) -> Rule:
    """The rule of one of the optimizer's groups."""
    family = family_of(optimizer)
    if group.get("differentiable"):
        raise Error("an update cannot be differentiated through; make the optimizer without `differentiable=True`")
    if family is Family.SGD:
        return Rule(family, is_combined=bool(setting(optimizer, "use_combined_accum", False)))
    if family is Family.RMSPROP:
        is_tensorflow = bool(setting(optimizer, "use_tf_variant", False))
        return Rule(family, is_centered=bool(group["centered"]), is_tensorflow=is_tensorflow)
    corrects_bias = bool(setting(optimizer, "bias_correction", True))
    return Rule(family, decouples_decay=bool(group.get("decoupled_weight_decay")), corrects_bias=corrects_bias)


def device_rule(optimizer: torch.optim.Optimizer) -> Rule:
    """The one rule that the device follows for all groups."""
    family_of(optimizer)
    if any(group.get("amsgrad") for group in optimizer.param_groups):
        raise ValueError("Only non-amsgrad Adam and AdamW can be compiled; make the optimizer without `amsgrad=True`")
    first, *others = (rule_of(optimizer, group) for group in optimizer.param_groups)
    for number, other in enumerate(others, 1):
        if other != first:
            name = "centered" if first.family is Family.RMSPROP else "decoupled_weight_decay"
            raise Error(f"parameter groups 0 and {number} differ in `{name}`; give all groups the same value")
    return first


class Attribute(NamedTuple):
    """A number that each group has."""

    key: str
    native_name: str
    read: Callable[[Group], Any]
    #: Whether it is variable in a group of one of torch's optimizers.
    varies_in_torch: Callable[[Group], bool]


def _attribute(key: str, native_name: str, default: float) -> Attribute:
    return Attribute(key, native_name, lambda group: group.get(key, default), lambda group: group[key] != default)


def _is_cycled(group: Group) -> bool:
    """`OneCycleLR` and `CyclicLR` leave this key in the groups whose momentum or first beta they will change."""
    return "max_momentum" in group


_RATE = Attribute("lr", "learningRate", lambda group: group["lr"], lambda _: True)
_DECAY = _attribute("weight_decay", "weightDecay", 0.0)
_EPSILON = _attribute("eps", "eps", 1e-8)
_MOMENTUM = _attribute("momentum", "momentum", 0.0)._replace(
    varies_in_torch=lambda group: group["momentum"] != 0 or _is_cycled(group)
)
_BETAS = (
    Attribute("betas", "beta1", lambda group: group["betas"][0], _is_cycled),
    Attribute("betas", "beta2", lambda group: group["betas"][1], lambda _: False),
)
_NESTEROV = Attribute("nesterov", "nesterov", lambda group: bool(group["nesterov"]), lambda _: False)
_ALPHA = Attribute("alpha", "alpha", lambda group: group["alpha"], lambda _: False)

_SGD = (_RATE, _DECAY, _MOMENTUM, _attribute("dampening", "dampening", 0.0), _NESTEROV)
_COMBINED_SGD = (*_SGD, _attribute("velocity_scaling", "velocityScaling", 1.0))
_ADAM = (_RATE, _DECAY, *_BETAS, _EPSILON)
_ADAMW = (_RATE, _attribute("weight_decay", "weightDecay", 0.01), *_BETAS, _EPSILON)
_LAMB = (*_ADAMW, _attribute("max_weight_norm", "maxWeightNorm", 65500.0))
_RMSPROP = (_RATE, _DECAY, _ALPHA, _MOMENTUM, _EPSILON)


def attributes_of(optimizer: torch.optim.Optimizer, rule: Rule) -> tuple[Attribute, ...]:
    if rule.family is Family.SGD:
        return _COMBINED_SGD if rule.is_combined else _SGD
    if rule.family is Family.ADAM:
        return _ADAMW if isinstance(optimizer, torch.optim.AdamW) else _ADAM
    return _LAMB if rule.family is Family.LAMB else _RMSPROP
