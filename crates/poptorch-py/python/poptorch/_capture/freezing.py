"""`requires_grad` as the model sets it while it runs. The real tensors keep their flags."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from ..poptorch_core import Error


@dataclass
class _Flag:
    #: Kept, so that no other tensor takes its id.
    tensor: torch.Tensor
    is_on: bool
    #: Whether it had a gradient to lose. Another tensor may still gain one, by a change in place.
    had_gradient: bool
    was_used_while_on: bool = False


class Flags:
    def __init__(self) -> None:
        self._flags: dict[int, _Flag] = {}
        #: The ids of the real tensors that were used before the model set their flags.
        self._used_as_given: set[int] = set()

    def get(self, tensor: torch.Tensor) -> bool | None:
        """What the model has last set, if anything."""
        flag = self._flags.get(id(tensor))
        return None if flag is None else flag.is_on

    def set(self, tensor: torch.Tensor, is_on: bool, *, has_gradient: bool) -> None:
        self._flags.setdefault(id(tensor), _Flag(tensor, is_on, has_gradient)).is_on = is_on

    def is_frozen(self, tensor: torch.Tensor) -> bool:
        flag = self._flags.get(id(tensor))
        return flag is not None and flag.had_gradient and not flag.is_on

    def note_use(self, tensor: torch.Tensor) -> None:
        """For a real tensor that an operator is given."""
        if torch.is_grad_enabled():
            if flag := self._flags.get(id(tensor)):
                flag.was_used_while_on |= flag.is_on
            else:
                self._used_as_given.add(id(tensor))

    def check(self, state: Mapping[str, torch.Tensor], trained: Collection[str]) -> None:
        """Autograd goes by the flag that `forward` leaves, as well as by that at each use. One graph cannot."""
        for name, tensor in state.items():
            flag = self._flags.get(id(tensor))
            if flag is None or not (flag.was_used_while_on or id(tensor) in self._used_as_given):
                continue
            if name in trained and not flag.is_on:
                raise Error(
                    f"`{name}` is used, and then left with requires_grad=False by the model's forward; set it back "
                    "before `forward` returns, or freeze it before the model is compiled"
                )
            if flag.is_on and not tensor.requires_grad and isinstance(tensor, torch.nn.Parameter):
                raise Error(
                    f"`{name}` is frozen, and is given requires_grad=True in the model's forward, which is too late "
                    "to have it trained; unfreeze it before the model is compiled"
                )
