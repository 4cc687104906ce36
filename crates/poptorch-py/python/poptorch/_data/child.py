"""The parent's hold on the process that reads ahead: starting it, hearing from it, and ending it."""

import contextlib
import mmap
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import socket
from collections.abc import Callable
from multiprocessing import reduction
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from ..enums import SharingStrategy
from ..poptorch_core import Error
from . import producer
from .producer import Begin, End, Failure, Free, Item, Plan
from .slots import anonymous_file

_START_METHODS = {
    SharingStrategy.SharedMemory: "spawn",
    SharingStrategy.FileSystem: "spawn",
    SharingStrategy.Fork: "fork",
    SharingStrategy.ForkServer: "forkserver",
}


class Child:
    """A running producer. It is ended by `stop`, by any failure, when this is collected, and at exit."""

    def __init__(self, dataset: object, plan: Plan, strategy: SharingStrategy) -> None:
        self.memories: dict[int, mmap.mmap] = {}
        self._has_answered = False
        self._strategy = strategy
        context: Any = multiprocessing.get_context(_START_METHODS[strategy])
        self._connection, far_end = context.Pipe()
        parcel = _Parcel(dataset)
        getters: dict[SharingStrategy, object] = {
            SharingStrategy.Fork: self._inherited(dataset),
            SharingStrategy.FileSystem: producer.from_file,
        }
        # Not a daemon, as those may not have workers of their own.
        self._process: BaseProcess = context.Process(
            target=producer.run, args=(far_end, plan, getters.get(strategy, parcel)), name="poptorch-data"
        )
        # Unlike `atexit`, this runs before multiprocessing waits for its children, and never in a fork.
        self.stop = multiprocessing.util.Finalize(self, _stop, (self._process, self._connection), exitpriority=10)
        try:
            with far_end:
                self._process.start()
            self._deliver(dataset, parcel)
        except BaseException as error:
            self.stop()
            if isinstance(error, pickle.PicklingError | AttributeError | TypeError):
                cure = "define its classes and functions at the top of a module, or use SharingStrategy.Fork"
                raise self.error(f"the dataset cannot be pickled ({error}); {cure}") from error
            raise

    def _inherited(self, dataset: object) -> Callable[[Connection], object]:
        near_end = self._connection

        def get(_: Connection) -> object:
            near_end.close()
            return dataset

        return get

    def _deliver(self, dataset: object, parcel: "_Parcel") -> None:
        # If the process has died, `receive` says so.
        with contextlib.suppress(ConnectionError):
            if self._strategy is SharingStrategy.FileSystem:
                with anonymous_file() as file:
                    pickle.dump(dataset, file, pickle.HIGHEST_PROTOCOL)
                    file.seek(0)
                    reduction.send_handle(self._connection, file.fileno(), None)
            elif self._strategy is not SharingStrategy.Fork:
                self._connection.send_bytes(parcel.contents)
                parcel.contents = b""

    def send(self, message: Free | Begin) -> None:
        """If the process has ended, `receive` says why."""
        with contextlib.suppress(OSError):
            self._connection.send(message)

    def receive(self) -> Item | End:
        """Waits for the next message. The memory of an item's slot is then in `memories`."""
        while not self._connection.poll(producer.POLL_SECONDS):
            if not self._process.is_alive() and not self._connection.poll():
                raise self._death()
        try:
            message: Item | End | Failure = self._connection.recv()
            if isinstance(message, Item) and message.has_new_memory:
                with open(reduction.recv_handle(self._connection), "r+b") as file:
                    self.memories[message.slot] = mmap.mmap(file.fileno(), 0)
        except (EOFError, OSError) as error:
            raise self._death() from error
        except BaseException:
            # Half of a message may have been read.
            self.stop()
            raise
        if isinstance(message, Failure):
            raise self.error(f"reading the dataset raised an exception:\n{message.traceback}")
        if isinstance(message, End) and not self._has_answered:
            raise self.error("the dataset is empty, or has less than one batch and drops the last")
        self._has_answered = True
        return message

    def error(self, cause: str) -> Error:
        """Ends the process, and returns the error to raise."""
        self.stop()
        event = "has stopped" if self._has_answered else "failed to start"
        return Error(f"AsynchronousDataAccessor worker thread {event}: {cause}")

    def _death(self) -> Error:
        self.stop()
        code = self._process.exitcode or 0
        cause = f"its process was ended by signal {-code}" if code < 0 else f"its process exited with status {code}"
        if not self._has_answered and self._strategy is not SharingStrategy.Fork:
            cause += '; it imports the main script again, whose work must be under `if __name__ == "__main__":`'
        return self.error(cause)


class _Parcel:
    """Pickles a dataset while a process is being started, which is when locks and shared values allow it.

    The bytes go over the connection afterwards: multiprocessing would block for ever on writing them to a process that
    died while it started.
    """

    def __init__(self, dataset: object) -> None:
        self._dataset = dataset
        self.contents = b""

    def __reduce__(self) -> tuple[Any, ...]:
        self.contents = bytes(reduction.ForkingPickler.dumps(self._dataset))
        return _connection_reader, ()


def _connection_reader() -> Callable[[Connection], object]:
    return producer.from_connection


def _stop(process: BaseProcess, connection: Connection) -> None:
    # Closing would not be noticed while a later fork of this process still has the descriptor.
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as end:
        end.shutdown(socket.SHUT_RDWR)
    connection.close()
    if process.pid is None:
        return
    process.join(producer.GRACE_SECONDS)
    process.kill()
    process.join()
    # Workers may be left in its group. If a process has the number, though, that has been given out again.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if not _exists(process.pid):
            os.killpg(process.pid, signal.SIGKILL)


def _exists(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True
