"""Warnings about what an optimizer carries that the device does not act on."""

from collections.abc import Iterable

import torch

from .._logging import logger
from .rule import Rule, variables_of

#: Settings of a whole `poptorch.optim` optimizer. In a group, or on one of torch's optimizers, they have no effect.
_WHOLE_SETTINGS = frozenset(
    (
        "loss_scaling",
        "max_grad_norm",
        "accum_type",
        "velocity_accum_type",
        "first_order_momentum_accum_type",
        "second_order_momentum_accum_type",
        "bias_correction",
        "use_combined_accum",
        "use_tf_variant",
    )
)
_GROUP_SETTINGS = frozenset(("velocity_scaling", "max_weight_norm"))
#: What torch's schedulers add.
_SCHEDULING = frozenset(("step", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"))


class Strays:
    """Remembers the attributes that an optimizer came with, and warns once of each that turns up later."""

    def __init__(self) -> None:
        self._seen: dict[str, set[str]] = {}

    def check(self, optimizer: torch.optim.Optimizer, rule: Rule) -> None:
        if not self._seen:
            _warn_of_python_code(optimizer)
        misplaced = {*optimizer.defaults, *_GROUP_SETTINGS}
        if variables_of(optimizer) is None:
            misplaced |= _WHOLE_SETTINGS
        self._check("optimizer", vars(optimizer), misplaced, rule)
        misplaced = {*_WHOLE_SETTINGS, *_GROUP_SETTINGS}.difference(optimizer.defaults)
        for number, group in enumerate(optimizer.param_groups):
            self._check(f"group {number}", group, misplaced, rule)

    def _check(self, owner: str, names: Iterable[str], misplaced: set[str], rule: Rule) -> None:
        if owner not in self._seen:
            self._seen[owner] = {*names, *_SCHEDULING} - misplaced
        seen = self._seen[owner]
        if seen.issuperset(names):
            return
        strays = [name for name in names if name not in seen and not str(name).startswith("_")]
        seen.update(names)
        if strays:
            logger.warning("Ignoring unexpected %s attribute in %s optimizer: %s", owner, rule.name, strays)


def _warn_of_python_code(optimizer: torch.optim.Optimizer) -> None:
    kind = type(optimizer)
    if kind.__module__ != "poptorch.optim" and not kind.__module__.startswith("torch.optim."):
        logger.warning(
            "%s is a subclass of a supported optimizer: the device follows the built-in rule, and never calls its "
            "`step`",
            kind.__name__,
        )
    hooks = [*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()]
    if any(not getattr(hook, "__module__", "").startswith(f"{__package__}.") for hook in hooks):
        logger.warning("The optimizer has step hooks, which the device never calls")
