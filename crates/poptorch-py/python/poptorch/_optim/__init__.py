"""What an executor needs of an optimizer: its description for the compiler, and the traffic of its state."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from .custody import WAITS, Newest, custody_of
from .translate import Description, translate

if TYPE_CHECKING:
    from ..options import Options

__all__ = ["Description", "describe", "link", "take_loaded_state"]


def describe(
    optimizer: torch.optim.Optimizer, names: dict[int, str], options: "Options", previous: Description | None = None
) -> Description:
    """The optimizer as it is now. `names` has the state name for the `id` of each of the model's parameters.

    With `previous`, the result can replace that in a compiled program, or else this raises an error.
    """
    described = translate(optimizer, names, previous)
    custody, history = custody_of(optimizer), described.history
    if not options._relaxes_optimizer_checks:
        custody.strays.check(optimizer, described.rule)
    if history.latest() is not optimizer:
        history.latest = weakref.ref(optimizer)
        # It returns to a program that has trained on under another optimizer, so the copy that it left with is stale.
        if custody.newest is Newest.WITHDRAWN and custody.described and custody.described.history is history:
            custody.move(optimizer, Newest.NOWHERE)
    custody.described = described
    return described


def link(optimizer: torch.optim.Optimizer, fetch: Callable[[], dict[str, torch.Tensor]] | None) -> None:
    """Lends a described optimizer access to the state on a device, or withdraws it.

    Withdrawing fetches the state a last time, so the device must still have it. It then waits to be uploaded again.
    """
    custody_of(optimizer).link(optimizer, fetch)


def take_loaded_state(optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor] | None:
    """The state that a linked optimizer has and its device lacks, which the caller must now upload.

    A state dict brings the groups' settings too, so describe the optimizer again when there is any.
    """
    return custody_of(optimizer).take(optimizer) if getattr(optimizer, WAITS, False) else None
