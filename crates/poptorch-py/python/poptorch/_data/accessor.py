"""A dataset, read ahead by another process."""

import multiprocessing
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ..enums import SharingStrategy
from ..poptorch_core import Error
from .child import Child
from .producer import Begin, End, Free, Item, Plan
from .rebatch import Rebatched
from .slots import Unpacker

#: The slots that items may occupy in the caller's hands. A `for` loop holds one item while it asks for the next.
_LENDABLE_SLOTS = 2


class AsynchronousDataAccessor:
    """Iterates over a dataset or a loader in a child process, which hands the items over in shared memory.

    Each `iter` starts an epoch. Items are anything that pickles. They stay valid for as long as they are kept, and
    their tensors are not copied unless two earlier items are still kept.

    - `buffer_size`: how many items the process may read ahead.
    - `miss_sleep_time_in_ms`: has no effect, as neither side polls.
    - `load_indefinitely`: whether it starts on the next epoch before that is asked for.
    - `early_preload`: whether it reads more than one item before the first `iter`.
    - `sharing_strategy`: how the dataset gets there. All but `Fork` pickle it, and import the main script again.
    - `rebatched_size`: joins and cuts the items along dimension 0, into batches of this size.
    """

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy = SharingStrategy.ForkServer,
        rebatched_size: int | None = None,
    ) -> None:
        check_count(buffer_size, "buffer_size")
        strategy = SharingStrategy(sharing_strategy)
        if rebatched_size is not None:
            check_count(rebatched_size, "rebatched_size")
            dataset = Rebatched(dataset, rebatched_size, drop_last=bool(getattr(dataset, "drop_last", False)))
        self._dataset = dataset
        self._epoch = -1
        self._lent: dict[int, weakref.ref[memoryview]] = {}

        start_method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        seed = int(torch.randint(2**63 - 1, (), device="cpu"))
        plan = Plan(buffer_size + _LENDABLE_SLOTS, load_indefinitely, early_preload, seed, start_method)
        self._child = Child(dataset, plan, strategy)
        try:
            self._first: Item | End | None = self._child.receive()
        except BaseException:
            self.terminate()
            raise

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Iterator[Any]:
        self._check_running()
        self._epoch += 1
        self._child.send(Begin(self._epoch))
        return self._items(self._epoch)

    def terminate(self) -> None:
        """Ends the process and its workers. This also happens when the accessor is collected, and at exit."""
        self._child.stop()
        self._child.memories.clear()

    def _items(self, epoch: int) -> Iterator[Any]:
        while True:
            self._check_running()
            if epoch != self._epoch:
                raise Error("a later `iter` has started another epoch; an accessor serves one iterator at a time")
            for slot in [slot for slot, memory in self._lent.items() if memory() is None]:
                del self._lent[slot]
                self._child.send(Free(slot))
            message, self._first = self._first or self._child.receive(), None
            if isinstance(message, End):
                if message.epoch == epoch:
                    return
            elif message.epoch == epoch:
                yield self._unpack(message)
            else:
                self._child.send(Free(message.slot))

    def _unpack(self, item: Item) -> Any:
        memory, copies = memoryview(self._child.memories[item.slot]), len(self._lent) >= _LENDABLE_SLOTS
        if not copies:
            self._lent[item.slot] = weakref.ref(memory)
        try:
            return Unpacker(item.skeleton, memory, copies=copies).load()
        finally:
            if copies:
                self._child.send(Free(item.slot))

    def _check_running(self) -> None:
        if not self._child.stop.still_active():
            raise Error("the AsynchronousDataAccessor has been terminated; make a new one")


def check_count(value: object, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} is {value!r}; it must be a whole number, 1 or more")
