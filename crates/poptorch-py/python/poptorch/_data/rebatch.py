"""Batches of one size, made from batches of any."""

import contextlib
import copy
import itertools
import pickle
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from .._executor import parsers
from ..poptorch_core import Error
from .producer import items_of

#: What has one entry for each sample: a tensor, or the strings that collating leaves in a sequence.
Column = torch.Tensor | Sequence[str | bytes]


class Rebatched:
    """The batches of `source`, joined and cut along dimension 0 so that each has `size` rows."""

    def __init__(self, source: Any, size: int, drop_last: bool) -> None:
        self._source, self._size, self._drop_last = source, size, drop_last
        self._parsers = parsers.registered()

    def __getstate__(self) -> dict[str, Any]:
        # A new interpreter has not run the script's registrations. Those that do not pickle may be for other types.
        portable = {}
        for kind, parser in self._parsers.items():
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                pickle.dumps((kind, parser))
                portable[kind] = parser
        return {**vars(self), "_parsers": portable}

    def __len__(self) -> int:
        source = self._source
        if not isinstance(source, DataLoader) or source.batch_size is None:
            raise TypeError("the number of rebatched items is known only for a DataLoader that has a batch_size")
        samples: Any = source.dataset if isinstance(source.dataset, IterableDataset) else source.sampler
        whole, rest = divmod(len(source) * source.batch_size if source.drop_last else len(samples), self._size)
        return whole + (rest > 0 and not self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        parts: list[list[Column]] = []
        missing, item = self._size, None
        for item in items_of(self._source):
            columns = list(self._columns(item))
            if len(lengths := {len(column) for column in columns}) != 1:
                raise Error(
                    f"to be rebatched, an item needs tensors that agree in dimension 0; it has {sorted(lengths)}"
                )
            start, rows = 0, lengths.pop()
            while start < rows:
                stop = min(start + missing, rows)
                parts.append([column[start:stop] for column in columns])
                missing, start = missing - (stop - start), stop
                if missing == 0:
                    yield self._join(item, parts)
                    parts, missing = [], self._size
        if parts and not self._drop_last:
            yield self._join(item, parts)

    def _join(self, pattern: Any, parts: list[list[Column]]) -> Any:
        return self._rebuild(pattern, map(_concatenate, zip(*parts, strict=True)))

    def _columns(self, item: Any) -> Iterator[Column]:
        if type(item) in self._parsers:
            yield from self._parsers[type(item)].yieldTensors(item)
        elif _is_column(item):
            yield item
        elif isinstance(item, Mapping):
            yield from itertools.chain.from_iterable(self._columns(item[key]) for key in _in_order(item))
        elif isinstance(item, list | tuple):
            yield from itertools.chain.from_iterable(map(self._columns, item))
        elif item is not None:
            raise Error(
                f"an item's {type(item).__name__} has no rows to be rebatched by; give tensors of one dimension or "
                "more, in lists, tuples, dicts or a type that has a parser from registerCustomArgParser"
            )

    def _rebuild(self, pattern: Any, columns: Iterator[Any]) -> Any:
        if type(pattern) in self._parsers:
            return self._parsers[type(pattern)].reconstruct(pattern, columns)
        if _is_column(pattern):
            return next(columns)
        if isinstance(pattern, Mapping):
            rebuilt = copy.copy(pattern) if isinstance(pattern, MutableMapping) else dict(pattern)
            for key in _in_order(pattern):
                rebuilt[key] = self._rebuild(pattern[key], columns)
            return rebuilt
        if isinstance(pattern, list | tuple):
            fields = [self._rebuild(field, columns) for field in pattern]
            return type(pattern)(*fields) if hasattr(pattern, "_fields") else type(pattern)(fields)
        return None


def _in_order(mapping: Mapping[Any, Any]) -> list[Any]:
    """Two items may list the same keys differently."""
    return sorted(mapping, key=repr)


def _is_column(item: object) -> bool:
    if isinstance(item, list | tuple):
        return len(item) > 0 and all(isinstance(entry, str | bytes) for entry in item)
    return isinstance(item, torch.Tensor) and item.dim() > 0


def _concatenate(pieces: tuple[Any, ...]) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    if isinstance(pieces[0], torch.Tensor):
        return torch.cat(pieces)
    return type(pieces[0])(itertools.chain.from_iterable(pieces))
