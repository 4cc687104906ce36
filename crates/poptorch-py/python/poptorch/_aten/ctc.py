"""Connectionist temporal classification, unrolled over time."""

import math
from collections.abc import Sequence

import torch

from .layer_operands import require, require_floats, unwrapped, widened
from .losses import MEAN, loss, reduced
from .value import Value, concat, constant, full, iota, op, where, with_gradient_of

#: Stands for the logarithm of zero, whose sums would have gradients of NaN.
_IMPOSSIBLE = -1e30

Lengths = Value | Sequence[int]


@loss("ctc_loss")
def ctc_loss(
    log_probabilities: Value,
    targets: Value,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int,
    reduction: int,
    zeroes_infinity: bool,
) -> Value:
    require_floats(log_probabilities, "ctc_loss")
    is_batched = log_probabilities.ndim != 2
    x = widened(log_probabilities if is_batched else log_probabilities.unsqueeze(1))
    require(x.ndim == 3 and x.numel, f"log_probs must be [steps, batch, classes] and not empty, but is {list(x.shape)}")
    steps, batch, classes = x.shape
    require(0 <= blank < classes, "blank must be in label range")
    require(targets.ndim in (1, 2), f"targets must have 1 or 2 dimensions, but have {targets.ndim}")
    durations, _ = _lengths(input_lengths, batch, steps, "input_lengths")
    counts, longest = _lengths(target_lengths, batch, targets.shape[-1], "target_lengths")
    labels = _labels(targets.to(torch.int64), counts, longest, blank)

    is_live = iota(steps).unsqueeze(1) < durations
    losses = -_log_likelihood(where(is_live.unsqueeze(2), x, 0), labels, is_live, counts, blank)
    is_impossible = losses > _IMPOSSIBLE * -0.5
    losses = where(is_impossible, 0 if zeroes_infinity else math.inf, losses)
    if x.varies:
        # PyTorch's gradient has each probability added to it, which the log-softmax before the loss then takes away.
        slopes = where(is_impossible.unsqueeze(1), 0 if zeroes_infinity else math.nan, op("exp", x.detach()))
        losses += with_gradient_of(full(x.shape, 0, x.dtype), x * where(is_live.unsqueeze(2), slopes, 0)).sum([0, 2])
    losses = losses / counts.maximum(1).to(x.dtype) if reduction == MEAN else losses
    return reduced(losses if is_batched else losses.reshape([]), reduction).to(log_probabilities.dtype)


def _lengths(given: Lengths, batch: int, most: int, what: str) -> tuple[Value, int]:
    """A length for each row, and a bound on them. One that is out of range is an error, now or when the step runs."""
    lengths = given if isinstance(given, Value) else constant(given, torch.int64)
    require(not lengths.dtype.is_floating_point, f"{what} must be integral")
    require(lengths.numel == batch, f"{what} must be of size batch_size")
    if not isinstance(given, Value):
        require(min(given) >= 0 and max(given) <= most, f"Expected {what} to be from 0 to {most}, but got {given}")
        return lengths, max(given)
    return op("gather", iota(most + 1), unwrapped(lengths.reshape([batch]), most + 1), axis=0), most


def _labels(targets: Value, counts: Value, longest: int, blank: int) -> Value:
    """Each row's labels, `[batch, longest]`, with blanks after its last."""
    is_used = iota(longest) < counts.unsqueeze(1)
    if targets.ndim == 2:
        require(targets.shape[0] == counts.numel, f"Expected {counts.numel} rows of targets, got {targets.shape[0]}")
        return where(is_used, targets.slice(1, 0, longest), blank)
    starts = op("cumsum", counts, axis=0) - counts
    return where(is_used, op("gather", targets, where(is_used, starts.unsqueeze(1) + iota(longest), 0), axis=0), blank)


def _log_likelihood(x: Value, labels: Value, is_live: Value, counts: Value, blank: int) -> Value:
    """The forward algorithm. A state is a place in a row's labels, with blanks between and around them."""
    (steps, batch, classes), states = x.shape, 2 * labels.shape[1] + 1
    blanks = full([*labels.shape, 1], blank, torch.int64)
    spaced = concat([blanks, labels.unsqueeze(2)], 2).reshape([batch, states - 1])
    spaced = concat([spaced, full([batch, 1], blank, torch.int64)], 1)
    emitted = op("gather_elements", x, unwrapped(spaced, classes).expand([steps, batch, states]), axis=2)
    emitted = where(emitted < _IMPOSSIBLE, _IMPOSSIBLE, emitted)
    # A blank may be skipped only between two labels that differ.
    may_skip = spaced.ne(concat([full([batch, 2], blank, torch.int64), spaced], 1).slice(1, 0, states))
    before = full([batch, 2], _IMPOSSIBLE, x.dtype)
    reached = where(iota(states).eq(0), x.like(0), _IMPOSSIBLE).expand([batch, states])
    peaks = []
    for step in range(steps):
        shifted = concat([before, reached], 1)
        ways = reached, shifted.slice(1, 1, -1), where(may_skip, shifted.slice(1, 0, -2), _IMPOSSIBLE)
        following = concat([way.unsqueeze(0) for way in ways], 0).reduce("log_sum_exp", [0]) + emitted.select(0, step)
        # Kept near zero, where floats are dense: the gradient is an exponential of their differences.
        peaks.append(following.detach().reduce("max", [1], keep=True))
        reached = where(is_live.select(0, step).unsqueeze(1), following - peaks[-1], reached)
    shift = where(is_live.movedim(0, 1), concat(peaks, 1), 0).sum([1])
    # A path ends on the last label or on the blank after it.
    ends = counts.unsqueeze(1) * 2 + iota(2) + 1
    return op("gather_elements", concat([before, reached], 1), ends, axis=1).reduce("log_sum_exp", [1]) + shift
