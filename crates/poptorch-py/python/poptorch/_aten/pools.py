"""Pools: sliding, adaptive and fractional."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from .layer_operands import along, batched, batched_as, input_gradient, per_axis, require, unwrapped, widened
from .table import rule
from .value import Value, constant, full, iota, op, where, with_gradient_of

Ints = Sequence[int]


def _sliding(x: Value, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool) -> dict[str, Any]:
    """The settings of the builder's pools, for a batch `x`."""
    rank = x.ndim - 2
    sizes, amounts = per_axis(size, rank, "kernel_size"), per_axis(padding, rank, "padding", least=0)
    strides, dilations = per_axis(stride or sizes, rank, "stride"), per_axis(dilation, rank, "dilation")
    for length, taps, step, amount, gap in zip(x.shape[2:], sizes, strides, amounts, dilations, strict=True):
        span = (taps - 1) * gap + 1
        require(amount <= span // 2, f"pad should be at most half of effective kernel size, but got pad={amount}")
        reach = length + 2 * amount + (step - 1 if ceil_mode else 0)
        require(length and span <= reach, f"Given input size {list(x.shape)}, the pool's output size is too small")
    pairs = [(amount, amount) for amount in amounts]
    return {"size": sizes, "strides": strides, "dilations": dilations, "padding": pairs, "ceil_mode": ceil_mode}


def max_pool(rank: int, x: Value, *settings: Any) -> Value:
    batch = batched(x, rank)
    return batched_as(op("pool", batch, kind="max", **_sliding(batch, *settings)), x)


def max_pool_with_indices(rank: int, x: Value, *settings: Any) -> tuple[Value, Value]:
    batch = batched(x, rank)
    indices = op("max_pool_indices", batch, kind="max", **_sliding(batch, *settings))
    return max_pool(rank, x, *settings), batched_as(indices, x)


def avg_pool(
    rank: int,
    x: Value,
    size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Value:
    require(divisor != 0, "divisor must be not zero")
    batch = batched(x, rank)
    batch = batch if x.dtype.is_floating_point else batch.to(torch.float64)
    settings = _sliding(batch, size, stride, padding, [1], ceil_mode)
    y = op("pool", batch, kind="average" if counts_padding else "average_without_padding", **settings)
    if divisor is None:
        return batched_as(y, x).to(x.dtype)
    # With a last window's overhang as padding, every mean has the same divisor.
    axes = zip(batch.shape[2:], y.shape[2:], settings["size"], settings["strides"], settings["padding"], strict=True)
    pairs = [(pad, max((count - 1) * step + taps - pad - length, 0)) for length, count, taps, step, (pad, _) in axes]
    means = op("pool", widened(batch), kind="average", **settings | {"padding": pairs, "ceil_mode": False})
    sums = means * math.prod(settings["size"])
    return batched_as((sums if x.dtype.is_floating_point else op("round", sums)) / divisor, x).to(x.dtype)


def _even_windows(x: Value, counts: Ints) -> list[int] | None:
    """The size of an adaptive pool's windows, if they tile the batch `x`."""
    require(all(x.shape[2:]), f"an adaptive pool needs non-empty spatial dimensions, but got {list(x.shape)}")
    pairs = list(zip(x.shape[2:], counts, strict=True))
    return [size // count for size, count in pairs] if all(n and size % n == 0 for size, n in pairs) else None


def _adaptive_windows(size: int, count: int) -> tuple[Value, Value]:
    """The positions in each window, `[count, taps]`, of which a short one repeats its last; and their lengths."""
    windows = [range(at * size // count, -(-(at + 1) * size // count)) for at in range(count)]
    taps = max(map(len, windows), default=1)
    positions = [window[min(tap, len(window) - 1)] for window in windows for tap in range(taps)]
    return constant(positions, torch.int64).reshape([count, taps]), constant(list(map(len, windows)), torch.int64)


def adaptive_avg_pool(rank: int, x: Value, output_size: Ints) -> Value:
    y, counts = batched(x, rank), per_axis(output_size, rank, "output_size", least=0)
    if set(counts) == {1}:
        return batched_as(op("global_average_pool", y), x)
    if sizes := _even_windows(y, counts):
        return avg_pool(rank, x, sizes, sizes, [0], False, True)
    y = widened(y)
    for axis, count in enumerate(counts, 2):
        positions, lengths = _adaptive_windows(y.shape[axis], count)
        is_inside = iota(positions.shape[1]) < lengths.unsqueeze(1)
        is_inside = is_inside.reshape([*positions.shape, *[1] * (y.ndim - axis - 1)])
        sums = where(is_inside, op("gather", y, positions, axis=axis), 0).sum([axis + 1])
        y = sums / along(lengths.to(y.dtype), axis, y.ndim)
    return batched_as(y, x).to(x.dtype)


def adaptive_max_pool(rank: int, x: Value, output_size: Ints) -> tuple[Value, Value]:
    batch, counts = batched(x, rank), per_axis(output_size, rank, "output_size", least=0)
    if sizes := _even_windows(batch, counts):
        return max_pool_with_indices(rank, x, sizes, sizes, [0], [1], False)
    return _maxima(x, [_adaptive_windows(*pair)[0] for pair in zip(batch.shape[2:], counts, strict=True)])


def fractional_max_pool(rank: int, x: Value, size: Ints, output_size: Ints, samples: Value) -> tuple[Value, Value]:
    batch, windows = batched(x, rank), []
    axes = zip(per_axis(size, rank, "kernel_size"), per_axis(output_size, rank, "output_size"), strict=True)
    for axis, (taps, count) in enumerate(axes):
        last = batch.shape[axis + 2] - taps
        require(count - 1 <= last, f"a window of {taps} is too large for {count} outputs from {list(x.shape)}")
        # In two dimensions, PyTorch's first sample is for the width.
        shift = widened(samples.detach()).select(2, 1 - axis if rank == 2 else axis).unsqueeze(-1)
        step, numbers = last / max(count - 1, 1), iota(count, shift.dtype)
        starts = op("floor", (numbers + shift) * step) - op("floor", shift * step)
        windows.append(where(numbers.eq(count - 1), last, starts).to(torch.int64).unsqueeze(-1) + iota(taps))
    return _maxima(x, windows)


def _planes(x: Value, rank: int) -> Value:
    """`x` with its last `rank` axes as one."""
    return x.reshape([*x.shape[:-rank], math.prod(x.shape[-rank:])])


def _picked(rank: int, x: Value, indices: Value) -> Value:
    """The elements at `indices`, which count through the last `rank` axes of `x`."""
    return op("gather_elements", _planes(x, rank), _planes(indices, rank), axis=-1).reshape(indices.shape)


def _maxima(x: Value, windows: Sequence[Value]) -> tuple[Value, Value]:
    """Each window's first maximum and its index, given positions `[…, windows, taps]` along each spatial axis."""
    rank, flat = len(windows), full([], 0, torch.int64)
    batch = batched(x, rank)
    for axis, positions in enumerate(windows):
        sizes = [size if at == axis else 1 for size in positions.shape[-2:] for at in range(rank)]
        flat = flat * batch.shape[axis + 2] + positions.reshape([*positions.shape[:-2], *sizes])
    flat = flat.expand([*batch.shape[:2], *flat.shape[-2 * rank :]])
    tapped = op("gather_elements", _planes(batch, rank), _planes(flat, 2 * rank), axis=-1).reshape(flat.shape)
    winners = op("argmax", _planes(tapped, rank), axis=-1, keep=True)
    indices = batched_as(op("gather_elements", _planes(flat, rank), winners, axis=-1).squeeze(-1), x)
    return _picked(rank, x, indices), indices


def max_unpool(rank: int, x: Value, indices: Value, output_size: Ints, *_: Ints) -> Value:
    fits = x.ndim - rank in (1, 2) and x.shape == indices.shape and len(output_size) == rank
    require(fits, f"cannot unpool {list(x.shape)} to {list(output_size)} by indices of shape {list(indices.shape)}")
    zeros = full([*x.shape[:-rank], math.prod(output_size)], 0, x.dtype)
    operands = zeros, unwrapped(_planes(indices, rank), zeros.shape[-1]), _planes(x, rank)
    # Where windows overlap an index repeats, and PyTorch gives each of its values the gradient.
    kept, summed = (op("scatter_elements", *operands, axis=-1, combine=how) for how in ("replace", "add"))
    return with_gradient_of(kept, summed).reshape([*x.shape[:-rank], *output_size])


def _max_pool_backward(rank: int, seed: Value, x: Value, *rest: Any) -> Value:
    return input_gradient(lambda x: _picked(rank, x, rest[-1]), x, seed)


def _avg_pool_backward(rank: int, seed: Value, x: Value, *settings: Any) -> Value:
    return input_gradient(lambda x: avg_pool(rank, x, *settings), x, seed)


def _adaptive_avg_pool_backward(rank: int, seed: Value, x: Value) -> Value:
    return input_gradient(lambda x: adaptive_avg_pool(rank, x, seed.shape[-rank:]), x, seed)


_POOLS: list[tuple[Any, Ints, str]] = [
    (max_pool, (1, 2, 3), "max_pool#d"),
    (max_pool_with_indices, (1, 2, 3), "max_pool#d_with_indices"),
    (avg_pool, (1, 2, 3), "avg_pool#d"),
    (adaptive_avg_pool, (1, 2, 3), "adaptive_avg_pool#d"),
    (adaptive_avg_pool, (2, 3), "_adaptive_avg_pool#d"),
    (adaptive_max_pool, (1, 2, 3), "adaptive_max_pool#d"),
    (fractional_max_pool, (2, 3), "fractional_max_pool#d"),
    (max_unpool, (2, 3), "max_unpool#d"),
    (_max_pool_backward, (2, 3), "max_pool#d_with_indices_backward"),
    (_max_pool_backward, (2, 3), "adaptive_max_pool#d_backward"),
    (_max_pool_backward, (2, 3), "fractional_max_pool#d_backward"),
    (_avg_pool_backward, (2, 3), "avg_pool#d_backward"),
    (_adaptive_avg_pool_backward, (2, 3), "_adaptive_avg_pool#d_backward"),
]

for _function, _ranks, _name in _POOLS:
    for _rank in _ranks:
        rule(_name.replace("#", str(_rank)), is_checked=False)(partial(_function, _rank))
