"""Searches among label sequences and among points."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch

from ..poptorch_core import Error
from .common import apply_custom, check_integers, check_tensors, compiled
from .control import repeat


def ctc_beam_search_decoder(
    probs: torch.Tensor, lengths: torch.Tensor, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> list[torch.Tensor]:
    """The likeliest label sequences for log-probabilities `[T, N, C]`, of which sample `n` has `lengths[n]` steps.

    Gives their log-probabilities `[N, top_paths]`, their lengths, and their labels `[N, top_paths, T]`, which are
    padded with zeros.
    """
    check_tensors("ctc_beam_search_decoder", probs=probs, lengths=lengths)
    settings = {"blank": blank, "beam_width": beam_width, "top_paths": top_paths}
    check_integers("ctc_beam_search_decoder", **settings)

    def search(*inputs: torch.Tensor) -> list[torch.Tensor]:
        return apply_custom(("poptorch", "ctc_beam_search", 1), inputs, settings)

    scores, *labels = compiled(search, probs.detach().float(), lengths.long())
    return [scores.to(probs.dtype), *labels]


def fps(src: torch.Tensor, ptr: Sequence[int], ratio: float = 0.5, random_start: bool = False) -> torch.Tensor:
    """Farthest point sampling: the indices of `ratio` of the points of each `src[ptr[n] : ptr[n + 1]]`, rounded up."""
    check_tensors("fps", src=src)
    bounds = ptr.tolist() if isinstance(ptr, torch.Tensor) else ptr
    if not isinstance(bounds, list | tuple) or not all(isinstance(each, int) for each in bounds):
        raise Error(f"`ptr` of poptorch.fps must be a list of integers, not {ptr!r}")
    if len(bounds) < 2 or bounds[0] != 0 or bounds[-1] != len(src) or sorted(bounds) != list(bounds):
        raise Error(f"`ptr` of poptorch.fps must rise from 0 to the number of points, {len(src)}, but is {bounds}")
    if not isinstance(ratio, int | float) or not 0 < ratio <= 1:
        raise Error(f"`ratio` of poptorch.fps must be above 0 and at most 1, not {ratio!r}")
    points = _points(src)
    samples = [_farthest(points[a:b], ratio, random_start) + a for a, b in pairwise(bounds) if a < b]
    return torch.cat(samples) if samples else torch.zeros(0, dtype=torch.int64)


def _farthest(points: torch.Tensor, ratio: float, random_start: bool) -> torch.Tensor:
    # In 32 bits, as `torch_cluster` counts.
    count = int((torch.tensor(float(len(points)), dtype=torch.float32) * ratio).ceil())
    turns = torch.arange(count)

    def choose(turn: torch.Tensor, last: torch.Tensor, gaps: torch.Tensor, chosen: torch.Tensor) -> list[torch.Tensor]:
        gaps = torch.minimum(gaps, (points - points[last]).square().sum(1))
        return [turn + 1, gaps.argmax(), gaps, torch.where(turns == turn, last, chosen)]

    zero = torch.zeros((), dtype=torch.int64)
    first = torch.randint(len(points), ()) if random_start else zero
    return repeat(count, choose, [zero, first, torch.full_like(points[:, 0], math.inf), turns])[3]


def nearest(
    x: torch.Tensor,
    y: torch.Tensor,
    batch_x: torch.Tensor | Sequence[int] | None = None,
    batch_y: torch.Tensor | Sequence[int] | None = None,
) -> torch.Tensor:
    """For each point of `x`, the index of the nearest one of `y` in its batch. Every batch of `x` must have one."""
    check_tensors("nearest", x=x, y=y)
    x, y = _points(x), _points(y)
    if x.shape[1] != y.shape[1]:
        raise Error(f"the points of `x` have {x.shape[1]} coordinates and those of `y` {y.shape[1]}; they must agree")
    distances = (x[:, None] - y).square().sum(2)
    if batch_x is None and batch_y is None:
        return distances.argmin(1)
    is_together = _batches("batch_x", batch_x, len(x))[:, None] == _batches("batch_y", batch_y, len(y))
    found = distances.masked_fill(~is_together, math.inf).argmin(1)
    # A point with no partner gets an index that is out of range, which is an error.
    return torch.arange(len(y))[torch.where(is_together.any(1), found, len(y))]


def _points(x: torch.Tensor) -> torch.Tensor:
    flat = x.detach().flatten(1) if x.ndim > 1 else x.detach().reshape(-1, 1)
    return flat.to(torch.promote_types(x.dtype, torch.float32))


def _batches(name: str, batch: torch.Tensor | Sequence[int] | None, count: int) -> torch.Tensor:
    numbers = torch.zeros(count, dtype=torch.int64) if batch is None else torch.as_tensor(batch)
    if numbers.shape != (count,):
        raise Error(f"`{name}` must have a number for each of {count} points, but has shape {list(numbers.shape)}")
    return numbers
