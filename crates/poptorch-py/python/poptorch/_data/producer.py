"""The child process, which reads a dataset into the ring of slots."""

import contextlib
import itertools
import mmap
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, cast

import torch

from .slots import Packed, anonymous_file

#: How long the process gets to finish the item that it is reading, once it has been told to stop.
GRACE_SECONDS = 1.0
#: How often each side looks whether the other is alive. A closed connection usually tells it at once.
POLL_SECONDS = 0.5


class Plan(NamedTuple):
    slots: int
    loads_indefinitely: bool
    preloads: bool
    seed: int
    #: How the parent would have started a `DataLoader`'s workers.
    start_method: str


class Item(NamedTuple):
    epoch: int
    slot: int
    skeleton: bytes
    #: If so, the descriptor of the slot's new memory follows.
    has_new_memory: bool


class End(NamedTuple):
    epoch: int


class Failure(NamedTuple):
    traceback: str


class Free(NamedTuple):
    """From the parent: a slot can be written again."""

    slot: int


class Begin(NamedTuple):
    """From the parent: it now wants this epoch, and no more of earlier ones."""

    epoch: int


class _Stopped(BaseException):
    """The parent has hung up."""


def from_connection(connection: Connection) -> object:
    return connection.recv()


def from_file(connection: Connection) -> object:
    with open(reduction.recv_handle(connection), "rb") as file:
        return pickle.load(file)


def run(connection: Connection, plan: Plan, get_dataset: Callable[[Connection], object]) -> None:
    """The process's main function."""
    # In a group of its own it can be ended together with its workers, and Ctrl-C is the parent's to handle.
    os.setpgid(0, 0)
    os.register_at_fork(after_in_child=connection.close)
    multiprocessing.set_start_method(plan.start_method, force=True)
    # The threads of a pool do not survive a fork, and the cores are for the model.
    torch.set_num_threads(1)
    try:
        dataset = get_dataset(connection)
        _seed(plan.seed)
        _Producer(connection, plan).produce(dataset)
    except _Stopped:
        pass
    except BaseException:
        with contextlib.suppress(OSError):
            connection.send(Failure(traceback.format_exc()))


def items_of(dataset: Any) -> Iterable[Any]:
    """One epoch. A map-style dataset need not raise `IndexError` at its end."""
    if hasattr(dataset, "__iter__") or not hasattr(dataset, "__len__"):
        return cast(Iterable[Any], dataset)
    return (dataset[index] for index in range(len(dataset)))


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)


class _Producer:
    def __init__(self, connection: Connection, plan: Plan) -> None:
        self._connection, self._plan = connection, plan
        self._memories: dict[int, mmap.mmap] = {}
        # The listener changes these three.
        self._changed = threading.Condition()
        self._free = list(range(plan.slots))
        self._wanted = -1
        self._is_stopped = False
        threading.Thread(target=self._listen, args=(os.getppid(),), daemon=True).start()

    def produce(self, dataset: object) -> None:
        for epoch in itertools.count():
            self._produce_epoch(dataset, epoch)

    def _produce_epoch(self, dataset: object, epoch: int) -> None:
        for item in items_of(dataset):
            self._wait_until(lambda: bool(self._free) or self._wanted > epoch)
            if self._wanted > epoch:
                break
            self._send_item(epoch, self._free.pop(), Packed(item))
            self._wait_until(lambda: self._plan.preloads or self._wanted >= 0)
        self._connection.send(End(epoch))
        self._wait_until(lambda: self._wanted >= (epoch if self._plan.loads_indefinitely else epoch + 1))

    def _send_item(self, epoch: int, slot: int, packed: Packed) -> None:
        if slot in self._memories and packed.size <= len(self._memories[slot]):
            packed.write(self._memories[slot])
            self._connection.send(Item(epoch, slot, packed.skeleton, has_new_memory=False))
            return
        with anonymous_file() as file:
            file.truncate(max(packed.size, mmap.PAGESIZE))
            self._memories[slot] = mmap.mmap(file.fileno(), 0)
            packed.write(self._memories[slot])
            self._connection.send(Item(epoch, slot, packed.skeleton, has_new_memory=True))
            reduction.send_handle(self._connection, file.fileno(), None)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_stopped or condition())
        if self._is_stopped:
            raise _Stopped

    def _listen(self, parent: int) -> None:
        with contextlib.suppress(EOFError, OSError):
            while os.getppid() == parent:
                if self._connection.poll(POLL_SECONDS):
                    self._obey(self._connection.recv())
        with self._changed:
            self._is_stopped = True
            self._changed.notify()
        # The dataset may be stuck, and a parent that was killed cannot end this process.
        time.sleep(GRACE_SECONDS)
        os.killpg(os.getpid(), signal.SIGKILL)

    def _obey(self, message: Free | Begin) -> None:
        with self._changed:
            if isinstance(message, Free):
                self._free.append(message.slot)
            else:
                self._wanted = message.epoch
            self._changed.notify()
