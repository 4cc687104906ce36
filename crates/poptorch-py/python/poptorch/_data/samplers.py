"""Which samples make each batch."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import cast

import torch
from torch.utils.data import Sampler


class Share(Sampler[int]):
    """One process's contiguous share of the samples. With a `seed` they are first shuffled, anew in each epoch.

    Shares are whole multiples of `step`, or if that is `None`, cover all samples and differ by one at most.
    """

    def __init__(self, samples: int, process: int, processes: int, step: int | None, seed: int | None) -> None:
        each, extra = divmod(samples, processes) if step is None else (samples // (processes * step) * step, 0)
        start = process * each + min(process, extra)
        self._places = range(start, start + each + (process < extra))
        self._samples, self._seed, self._epoch = samples, seed, 0

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[int]:
        # A generator, as torch's loader makes iterators that it never starts, and those are not epochs.
        if self._seed is None:
            yield from self._places
            return
        generator = torch.Generator().manual_seed((self._seed + self._epoch) % 2**64)
        self._epoch += 1
        order = torch.randperm(self._samples, generator=generator)
        yield from order[self._places.start : self._places.stop].tolist()


class JoinedBatches(Sampler[list[int]]):
    """Concatenates every `count` consecutive batches of a batch sampler."""

    def __init__(self, batches: Iterable[Iterable[int]], count: int, drop_last: bool) -> None:
        self._batches, self._count, self._drop_last = batches, count, drop_last

    def __len__(self) -> int:
        whole, rest = divmod(len(cast(Sized, self._batches)), self._count)
        return whole + (rest > 0 and not self._drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        # Each is copied at once, as a sampler may refill the list that it has yielded.
        batches = map(list, self._batches)
        while run := list(itertools.islice(batches, self._count)):
            if len(run) == self._count or not self._drop_last:
                yield list(itertools.chain.from_iterable(run))
