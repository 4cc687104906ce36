"""The device's update rules in eager PyTorch, for the `step` of a model that is not wrapped."""

import math
from typing import Any

import torch

from .rule import Family, Group, Rule, max_grad_norm, rule_of, state_types, variables_of


def step(optimizer: torch.optim.Optimizer) -> None:
    """Updates every parameter that has a gradient. Gradients are not changed, and carry no loss scale."""
    rules = [rule_of(optimizer, group) for group in optimizer.param_groups]
    clipping = _clipping_factor(optimizer)
    for rule, group in zip(rules, optimizer.param_groups, strict=True):
        _, first_type, second_type = state_types(optimizer, rule)
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            weight, gradient = _widened(parameter), _widened(parameter.grad.to_dense())
            gradient = gradient if clipping is None else gradient * clipping
            gradient = -gradient if group.get("maximize") else gradient
            update = _Update(rule, group, optimizer.state[parameter], weight, first_type, second_type)
            if rule.family is Family.SGD:
                new = update.combined_sgd(gradient) if _combines(optimizer, rule, group) else update.sgd(gradient)
            else:
                new = update.rmsprop(gradient) if rule.family is Family.RMSPROP else update.adam(gradient)
            parameter.copy_(torch.view_as_complex(new) if parameter.is_complex() else new)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real if real.dtype is torch.float64 else real.float()


def _clipping_factor(optimizer: torch.optim.Optimizer) -> torch.Tensor | None:
    limit = max_grad_norm(optimizer)
    if not limit > 0:
        raise ValueError(f"max_grad_norm is {limit}; it must be above 0")
    gradients = [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
    if limit == math.inf or not gradients:
        return None
    norm = torch.stack([_widened(gradient.to_dense()).square().sum() for gradient in gradients]).sum().sqrt()
    return torch.clamp(limit / (norm + 1e-6), max=1.0)


def _combines(optimizer: torch.optim.Optimizer, rule: Rule, group: Group) -> bool:
    variables = variables_of(optimizer)
    may_have_momentum = group["momentum"] != 0 or variables is not None and not variables.isConstant("momentum")
    return rule.is_combined and may_have_momentum


class _Update:
    """One parameter's update. Each rule returns the new weight, and replaces moments rather than writing into them."""

    def __init__(
        self,
        rule: Rule,
        group: Group,
        state: dict[str, Any],
        weight: torch.Tensor,
        first_type: torch.dtype | None,
        second_type: torch.dtype | None,
    ) -> None:
        self.rule, self.group, self.state, self.weight = rule, group, state, weight
        self.first_type, self.second_type = first_type, second_type
        self.rate, self.decay = float(group["lr"]), float(group["weight_decay"])

    def sgd(self, gradient: torch.Tensor) -> torch.Tensor:
        momentum, direction = self.group["momentum"], self._decayed(gradient)
        if momentum != 0:
            velocity = direction.clone()
            if self.state.get("momentum_buffer") is not None:
                velocity = self._old("momentum_buffer") * momentum + velocity * (1 - self.group["dampening"])
            self._keep("momentum_buffer", velocity, self.first_type)
            direction = direction + velocity * momentum if self.group["nesterov"] else velocity
        return self.weight - direction * self.rate

    def combined_sgd(self, gradient: torch.Tensor) -> torch.Tensor:
        """The state holds all of the next velocity but that step's gradient."""
        momentum: float = self.group["momentum"]
        scaling: float = self.group.get("velocity_scaling", 1.0)
        share: float = scaling * (1 - self.group["dampening"] if momentum != 0 else 1)
        velocity = decayed = self._decayed(gradient) * scaling
        if "combined_velocity" in self.state:
            velocity = self._old("combined_velocity") + gradient * share
        direction = decayed + velocity * momentum if self.group["nesterov"] else velocity
        new = self.weight - direction * (self.rate / scaling)
        self._keep("combined_velocity", velocity * momentum + new * (share * self.decay), self.first_type)
        return new

    def adam(self, gradient: torch.Tensor) -> torch.Tensor:
        """Also AdamW and LAMB."""
        is_lamb = self.rule.family is Family.LAMB
        decays_gradient = not (is_lamb or self.rule.decouples_decay)
        gradient = self._decayed(gradient) if decays_gradient else gradient
        (beta1, beta2), steps = map(float, self.group["betas"]), self._count_step()
        first = self._keep("exp_avg", self._old("exp_avg").lerp(gradient, 1 - beta1), self.first_type)
        second = self._old("exp_avg_sq") * beta2 + gradient * (1 - beta2) * gradient
        self._keep("exp_avg_sq", second, self.second_type)
        if self.group.get("amsgrad"):
            second = self._keep("max_exp_avg_sq", second.maximum(self._old("max_exp_avg_sq")), self.second_type)
        if self.rule.corrects_bias:
            first, second = first / (1 - beta1**steps), second / (1 - beta2**steps)
        direction = first / (second.sqrt() + self.group["eps"])
        direction = direction if decays_gradient else self._decayed(direction)
        return self.weight - direction * (self.rate * self._trust(direction) if is_lamb else self.rate)

    def _trust(self, direction: torch.Tensor) -> float:
        weight_norm = min(float(self.weight.norm()), float(self.group["max_weight_norm"]))
        direction_norm = float(direction.norm())
        return 1.0 if weight_norm == 0 or direction_norm == 0 else weight_norm / direction_norm

    def rmsprop(self, gradient: torch.Tensor) -> torch.Tensor:
        gradient, is_tensorflow = self._decayed(gradient), self.rule.is_tensorflow
        alpha, epsilon, momentum = self.group["alpha"], self.group["eps"], self.group["momentum"]
        self._count_step()
        spread = self._old("square_avg", first=float(is_tensorflow)) * alpha + gradient * (1 - alpha) * gradient
        self._keep("square_avg", spread, self.first_type)
        if self.rule.is_centered:
            mean = self._keep("grad_avg", self._old("grad_avg").lerp(gradient, 1 - alpha), self.second_type)
            spread = spread - mean * mean
        if is_tensorflow:
            change: torch.Tensor = gradient / (spread + epsilon).sqrt() * self.rate
        else:
            change = gradient / (spread.sqrt() + epsilon)
        if momentum != 0:
            change = self._keep("momentum_buffer", self._old("momentum_buffer") * momentum + change, None)
        return self.weight - (change if is_tensorflow else change * self.rate)

    def _decayed(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.decay == 0 else tensor + self.weight * self.decay

    def _count_step(self) -> float:
        steps = float(self.state.get("step", 0)) + 1
        self.state["step"] = torch.tensor(steps)
        return steps

    def _old(self, key: str, first: float = 0.0) -> torch.Tensor:
        stored: torch.Tensor | None = self.state.get(key)
        return torch.full_like(self.weight, first) if stored is None else stored.to(self.weight)

    def _keep(self, key: str, value: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
        """Stores a moment, and returns it as it was before rounding."""
        self.state[key] = value if dtype is None else value.to(dtype)
        return value
