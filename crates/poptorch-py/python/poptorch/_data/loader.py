"""Torch's loader, with batches of the size that one call of a wrapped model takes."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any, cast

import torch.utils.data

from .._logging import logger
from ..enums import DataLoaderMode
from ..options import Options
from ..poptorch_core import Error
from .accessor import AsynchronousDataAccessor, check_count
from .rebatch import Rebatched
from .samplers import JoinedBatches, Share


class DataLoader(torch.utils.data.DataLoader[Any]):
    """A `torch.utils.data.DataLoader` whose `batch_size` is that of a micro-batch. It freezes `options`.

    Each batch has `combinedBatchSize` samples: a micro-batch for every device iteration, accumulation step and group of
    replicas. That many consecutive batches of a `batch_sampler` are concatenated.

    - `persistent_workers` is on by default if there are workers.
    - `auto_distributed_partitioning` gives each of several processes its own share of a map-style dataset.
    - `mode`: `Async` reads ahead through an `AsynchronousDataAccessor` made with `async_options`. `AsyncRebatched` also
      has workers make batches of `rebatched_worker_size` and joins them, so that only one remainder is dropped, rather
      than one for each worker. So does `Async` without `drop_last`.
    """

    def __init__(
        self,
        options: Options,
        dataset: torch.utils.data.Dataset[Any],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: dict[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Iterable[list[int]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(options, Options):
            raise AssertionError(f"the first argument must be a poptorch.Options, not a {type(options).__name__}")
        mode = DataLoaderMode(mode)
        self._options = options
        self._accessor: AsynchronousDataAccessor | None = None
        is_partitioned = auto_distributed_partitioning and options.Distributed.numProcesses > 1
        groups = options.replication_factor // options.input_group_size
        micro_batches = options.device_iterations * options.Training.gradient_accumulation * groups

        kwargs["num_workers"] = num_workers
        kwargs["persistent_workers"] = num_workers > 0 if persistent_workers is None else persistent_workers
        if batch_sampler is not None:
            if batch_size != 1 or shuffle or rebatched_worker_size is not None:
                raise Error("batch_sampler is mutually exclusive with batch_size, shuffle and rebatched_worker_size")
            if is_partitioned:
                raise Error(
                    "batch_sampler is mutually exclusive with auto_distributed_partitioning=True; turn that off"
                )
            batch_size = getattr(batch_sampler, "batch_size", None)
            kwargs["batch_sampler"] = JoinedBatches(batch_sampler, micro_batches, drop_last)
        elif batch_size is not None:
            check_count(batch_size, "batch_size")
        self._combined_batch_size = combined = None if batch_size is None else batch_size * micro_batches
        if batch_sampler is None:
            kwargs |= {"batch_size": combined, "shuffle": shuffle, "drop_last": drop_last and combined is not None}
            if is_partitioned:
                kwargs |= {"sampler": _share(options, dataset, kwargs), "shuffle": None}
        super().__init__(dataset, **kwargs)
        options._freeze()
        self._warn_of_ragged_batch()

        if mode is not DataLoaderMode.Sync:
            source = self._source(mode, rebatched_worker_size, kwargs)
            self._accessor = AsynchronousDataAccessor(source, **(async_options or {}))

    @property
    def combinedBatchSize(self) -> int | None:
        """The samples in one batch. `None` without batching, or if the batch sampler has no `batch_size`."""
        return self._combined_batch_size

    @property
    def options(self) -> Options:
        """The options that it was made with."""
        return self._options

    def terminate(self) -> None:
        """Ends the process that reads ahead, and any persistent workers."""
        if self._accessor is not None:
            self._accessor.terminate()
        workers, self._iterator = self._iterator, None
        if workers is not None:
            cast(Any, workers)._shutdown_workers()

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return super().__iter__() if self._accessor is None else iter(self._accessor)

    def _source(self, mode: DataLoaderMode, worker_size: int | None, settings: dict[str, Any]) -> Iterable[Any]:
        """What the child process iterates over."""
        size = self.batch_size
        if size is None or mode is DataLoaderMode.Async and self.drop_last:
            if size is None and worker_size is not None:
                raise Error("rebatched_worker_size is mutually exclusive with batch_size=None")
            return torch.utils.data.DataLoader(self.dataset, **settings)
        if worker_size is not None:
            check_count(worker_size, "rebatched_worker_size")
            if worker_size > size:
                raise AssertionError(
                    f"rebatched_worker_size ({worker_size}) must be <= the combined batch size ({size})"
                )
        has_remainders = isinstance(self.dataset, torch.utils.data.IterableDataset) and self.num_workers > 1
        if worker_size in (None, size) and not has_remainders:
            return torch.utils.data.DataLoader(self.dataset, **settings)
        settings = settings | {"batch_size": worker_size or size, "drop_last": False}
        return Rebatched(torch.utils.data.DataLoader(self.dataset, **settings), size, self.drop_last)

    def _warn_of_ragged_batch(self) -> None:
        if self.drop_last or self.batch_size is None or not isinstance(self.sampler, Sized):
            return
        if rest := len(self.sampler) % self.batch_size:
            logger.warning(
                "The number of elements in the dataset (%d) is not divisible by the number of elements processed per "
                "step (%d), so the last batch will have %d; a model compiled for one shape needs drop_last=True",
                len(self.sampler),
                self.batch_size,
                rest,
            )


def _share(options: Options, dataset: object, settings: dict[str, Any]) -> Share:
    if isinstance(dataset, torch.utils.data.IterableDataset):
        raise AssertionError(
            "auto_distributed_partitioning is not supported for an IterableDataset; turn it off, and have the dataset "
            "yield each process's share"
        )
    if settings.get("sampler") is not None:
        raise Error("sampler is mutually exclusive with auto_distributed_partitioning=True; turn that off")
    seed = getattr(options, "random_seed", None) if settings["shuffle"] else None
    if settings["shuffle"] and seed is None:
        raise AssertionError("to shuffle alike in all processes, you must set poptorch.Options.randomSeed()")
    step = settings["batch_size"] if settings["drop_last"] else None
    processes = options.Distributed
    return Share(len(cast(Sized, dataset)), processes.processId, processes.numProcesses, step, seed)
