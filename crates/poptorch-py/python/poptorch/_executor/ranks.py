"""The connection between processes that train together, over `torch.distributed` with gloo."""

import atexit
import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from ..options import Options
from ..poptorch_core import Error

#: Its own for each default group, so that a script's collectives cannot come between those of a step.
_GROUPS: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


class Group:
    """What a native session calls to reach the other ranks."""

    def __init__(self, rank: int, ranks: int) -> None:
        """Every rank must make one at the same point."""
        if not dist.is_initialized():
            dist.init_process_group("gloo", rank=rank, world_size=ranks)
            atexit.register(_leave)
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        if dist.group.WORLD not in _GROUPS:
            _GROUPS[dist.group.WORLD] = dist.new_group(backend="gloo")
        # Gloo's threads must end with `destroy_process_group`, or they can abort the process as Python exits.
        self._group = weakref.ref(_GROUPS[dist.group.WORLD])
        self._room = torch.empty(0, dtype=torch.uint8, device="cpu")

    def room(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        """A vector of `size` bytes, whose memory the next call uses again."""
        if len(self._room) < size:
            with torch.inference_mode(False):
                self._room = torch.empty(size, dtype=torch.uint8, device="cpu")
        return self._room[:size].view(dtype)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        dist.all_reduce(tensor, group=self._alive())

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        dist.broadcast(tensor, root, group=self._alive())

    def _alive(self) -> Any:
        if (group := self._group()) is None:
            raise Error("the process group has been destroyed")
        return group


def connect(options: Options) -> Group | None:
    """The connection for a model that trains with these `options`, unless it does so alone."""
    rank, ranks = options.Distributed.processId, options.Distributed.numProcesses
    if ranks == 1:
        return None
    if not dist.is_available() or not (dist.is_initialized() or {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()):
        raise Error(
            f"training across {ranks} processes needs a connection between them, or each would train a model of its "
            "own; start them with `torchrun`, set MASTER_ADDR and MASTER_PORT, call "
            "`torch.distributed.init_process_group` first, or call `options.Distributed.disable()` to train alone"
        )
    try:
        return Group(rank, ranks)
    except (RuntimeError, ValueError) as problem:
        raise Error(f"process {rank} of {ranks} cannot connect to the others: {problem}") from problem


def facts(options: Options) -> list[tuple[str, str]]:
    """What must be the same on all ranks, besides what the session knows. The seed decides how loaders shuffle."""
    return [("the `randomSeed`", "unset" if options.random_seed is None else str(options.random_seed))]


def _leave() -> None:
    _GROUPS.clear()
    if dist.is_initialized():
        dist.destroy_process_group()
