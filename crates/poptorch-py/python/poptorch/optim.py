"""Optimizers with the settings that torch's lack: loss scaling, clipping, 16-bit state, and LAMB.

A wrapped model runs a built-in update, and learns of changes, a scheduler's too, only through `setOptimizer`. `step`
follows the same rule in eager PyTorch. An argument left at `None` has torch's default and is compiled in as a constant;
one that is passed can change later. All five take these:

- `loss_scaling` (1) multiplies gradients while the device computes them, and is divided out before the update.
- `accum_type` is the type in which gradients are summed over micro-batches. It and the other `*_accum_type`s, which
  are those of the moments, are `torch.float32` (the default) or `torch.float16`.
- `max_grad_norm` (none) scales all gradients down together, as `torch.nn.utils.clip_grad_norm_` does.
"""

import math
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from ._logging import logger
from ._optim.base import Optimizer
from ._optim.rule import LambBase
from ._optim.variables import VariableAttributes

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "VariableAttributes"]


class SGD(Optimizer, torch.optim.SGD):
    """`torch.optim.SGD`.

    With `use_combined_accum` the velocity is stored with the next step's momentum and weight decay already applied,
    and multiplied by `velocity_scaling`, which no other form uses.
    """

    use_combined_accum: bool
    velocity_accum_type: torch.dtype
    max_grad_norm: float

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor | None = None,
        momentum: float | None = None,
        dampening: float | None = None,
        weight_decay: float | None = None,
        nesterov: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        velocity_scaling: float | None = None,
        use_combined_accum: bool | None = None,
        accum_type: torch.dtype | None = None,
        velocity_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        *,
        fused: bool | None = None,
    ) -> None:
        if velocity_scaling is not None and not use_combined_accum:
            logger.warning("velocity_scaling is ignored without use_combined_accum=True")
        arguments = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov)
        arguments |= dict(maximize=maximize, foreach=foreach, differentiable=differentiable, fused=fused)
        settings = _settings(loss_scaling, max_grad_norm, accum_type)
        settings["use_combined_accum"] = (use_combined_accum, False)
        settings["velocity_accum_type"] = (velocity_accum_type, torch.float32)
        self._start(
            params, arguments, {"velocity_scaling": (velocity_scaling, 1.0)} if use_combined_accum else {}, settings
        )


class Adam(Optimizer, torch.optim.Adam):
    """`torch.optim.Adam`. With `amsgrad` it cannot be compiled."""

    first_order_momentum_accum_type: torch.dtype
    second_order_momentum_accum_type: torch.dtype
    max_grad_norm: float

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        *,
        decoupled_weight_decay: bool | None = None,
    ) -> None:
        arguments = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize)
        arguments |= dict(foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused)
        arguments["decoupled_weight_decay"] = decoupled_weight_decay
        settings = _settings(loss_scaling, max_grad_norm, accum_type)
        settings |= _moment_types(first_order_momentum_accum_type, second_order_momentum_accum_type)
        self._start(params, arguments, {}, settings)


class AdamW(Optimizer, torch.optim.AdamW):
    """`torch.optim.AdamW`. Without `bias_correction` the moments are used as they are."""

    bias_correction: bool
    first_order_momentum_accum_type: torch.dtype
    second_order_momentum_accum_type: torch.dtype
    max_grad_norm: float

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        bias_correction: bool | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        arguments = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize)
        arguments |= dict(foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused)
        settings = _settings(loss_scaling, max_grad_norm, accum_type)
        settings |= _moment_types(first_order_momentum_accum_type, second_order_momentum_accum_type)
        settings["bias_correction"] = (bias_correction, True)
        self._start(params, arguments, {}, settings)


class RMSprop(Optimizer, torch.optim.RMSprop):
    """`torch.optim.RMSprop`.

    With `use_tf_variant` the mean square starts at 1, `eps` is under the root, and `lr` is inside the momentum.
    """

    use_tf_variant: bool
    first_order_momentum_accum_type: torch.dtype
    second_order_momentum_accum_type: torch.dtype
    max_grad_norm: float

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor | None = None,
        alpha: float | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        centered: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        use_tf_variant: bool | None = None,
        *,
        capturable: bool | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        arguments = dict(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, centered=centered)
        arguments |= dict(foreach=foreach, maximize=maximize, differentiable=differentiable, capturable=capturable)
        settings = _settings(loss_scaling, max_grad_norm, accum_type)
        settings |= _moment_types(first_order_momentum_accum_type, second_order_momentum_accum_type)
        settings["use_tf_variant"] = (use_tf_variant, False)
        self._start(params, arguments, {}, settings)


class LAMB(Optimizer, LambBase):
    """AdamW whose step for each tensor is in proportion to that tensor's norm.

    With u for Adam's direction plus `weight_decay * w`, the step is `lr * u * min(‖w‖, max_weight_norm) / ‖u‖`. The
    ratio is 1 if either side is 0. By default `lr` is 1e-3, `betas` are (0.9, 0.999), `eps` is 1e-8, `weight_decay` is
    0.01 and `max_weight_norm` is 65500.
    """

    bias_correction: bool
    first_order_momentum_accum_type: torch.dtype
    second_order_momentum_accum_type: torch.dtype
    max_grad_norm: float

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        bias_correction: bool | None = None,
        loss_scaling: float | None = None,
        max_weight_norm: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        arguments = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, max_weight_norm=max_weight_norm)
        settings = _settings(loss_scaling, max_grad_norm, accum_type)
        settings |= _moment_types(first_order_momentum_accum_type, second_order_momentum_accum_type)
        settings["bias_correction"] = (bias_correction, True)
        self._start(params, arguments, {}, settings)

    def _start_parent(self, params: Any, arguments: dict[str, Any]) -> None:
        defaults: dict[str, Any] = dict(
            lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2, max_weight_norm=65500.0
        )
        defaults |= arguments
        for name in ("lr", "eps", "weight_decay", "max_weight_norm"):
            if not defaults[name] >= 0:
                raise ValueError(f"Invalid {name} value: {defaults[name]}; it must be 0 or more")
        if len(defaults["betas"]) != 2 or not all(0 <= beta < 1 for beta in defaults["betas"]):
            raise ValueError(f"Invalid betas: {defaults['betas']}; give two numbers, each at least 0 and less than 1")
        LambBase.__init__(self, params, defaults)


def _settings(loss_scaling: object, max_grad_norm: object, accum_type: object) -> dict[str, tuple[object, object]]:
    return {
        "loss_scaling": (loss_scaling, 1.0),
        "max_grad_norm": (max_grad_norm, math.inf),
        "accum_type": (accum_type, torch.float32),
    }


def _moment_types(first: object, second: object) -> dict[str, tuple[object, object]]:
    return {
        "first_order_momentum_accum_type": (first, torch.float32),
        "second_order_momentum_accum_type": (second, torch.float32),
    }
