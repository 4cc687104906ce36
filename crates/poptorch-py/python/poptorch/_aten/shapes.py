"""Operators that copy a tensor's elements to places that the shapes alone decide."""

import math
from collections.abc import Sequence

import torch

from .positions import flat, gather, resized, to_slices
from .table import borrow, expected, rule
from .value import Value, concat, full, iota, op
from .views import transpose, undiagonal

Pair = Sequence[int]

borrow("slice_backward", "select_backward", "diagonal_backward", "unfold_backward", "_chunk_cat")


@rule("repeat")
def repeat(x: Value, repeats: Sequence[int]) -> Value:
    return op("tile", x.reshape((1,) * (len(repeats) - x.ndim) + x.shape), repeats=repeats)


@rule("flip", "prims::rev")
def flip(x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.numel > 1 else []:
        x = op("flip", x, axis=dim)
    return x


@rule("roll")
def roll(x: Value, shifts: Sequence[int], dims: Sequence[int]) -> Value:
    if x.numel <= 1:
        return x
    if not dims:
        return roll(flat(x), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        if cut := -shift % x.shape[dim]:
            x = concat([x.slice(dim, cut), x.slice(dim, 0, cut)], dim)
    return x


@rule("rot90")
def rot90(x: Value, turns: int, dims: Pair) -> Value:
    first, second = dims
    x = flip(x, [[], [second], [first, second], [first]][turns % 4])
    return transpose(x, first, second) if turns % 2 else x


@rule("tril")
def tril(x: Value, diagonal: int) -> Value:
    return op("tril", x, diagonal=diagonal)


@rule("triu")
def triu(x: Value, diagonal: int) -> Value:
    return op("triu", x, diagonal=diagonal)


@rule("diag_embed")
def diag_embed(x: Value, offset: int, first: int, second: int) -> Value:
    return undiagonal(x, full(expected()[1], 0, x.dtype), offset, first, second)


@rule("block_diag")
def block_diag(blocks: Sequence[Value]) -> Value:
    dtype, (_, width) = expected()
    rows, start = [], 0
    for block in blocks:
        block = block.reshape((1, 1, *block.shape)[-2:]).to(dtype)
        rows.append(op("pad", block, amounts=[0, start, 0, width - start - block.shape[1]]))
        start += block.shape[1]
    return concat(rows, 0)


@rule("pixel_shuffle")
def pixel_shuffle(x: Value, factor: int) -> Value:
    *planes, height, width = x.shape
    blocks = x.reshape([math.prod(planes) // factor**2, factor, factor, height, width])
    return blocks.permute([0, 3, 1, 4, 2]).reshape(expected()[1])


@rule("pixel_unshuffle")
def pixel_unshuffle(x: Value, factor: int) -> Value:
    *planes, height, width = x.shape
    blocks = x.reshape([math.prod(planes), height // factor, factor, width // factor, factor])
    return blocks.permute([0, 2, 4, 1, 3]).reshape(expected()[1])


@rule("channel_shuffle", "native_channel_shuffle")
def channel_shuffle(x: Value, groups: int) -> Value:
    return x.reshape(resized(x.shape, 1, groups, x.shape[1] // groups)).movedim(1, 2).reshape(x.shape)


@rule("constant_pad_nd")
def constant_pad(x: Value, amounts: Sequence[int], filling: float) -> Value:
    before, after = _sides(x, amounts)
    if 0 in (x := _cropped(x, before, after)).shape:
        return full(expected()[1], filling, x.dtype)
    if filling == 0 and math.copysign(1, filling) > 0:
        return op("pad", x, amounts=[max(amount, 0) for amount in before + after])
    for axis in range(x.ndim):
        first, last = (
            [full(resized(x.shape, axis, side[axis]), filling, x.dtype)] if side[axis] > 0 else []
            for side in (before, after)
        )
        x = concat([*first, x, *last], axis)
    return x


@rule("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(x: Value, amounts: Sequence[int]) -> Value:
    return _continued(x, amounts, "reflect")


@rule("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(x: Value, amounts: Sequence[int]) -> Value:
    return _continued(x, amounts, "edge")


@rule("_pad_circular")
def circular_pad(x: Value, amounts: Sequence[int]) -> Value:
    before, after = _sides(x, amounts)
    return op("pad_with", x, amounts=before + after, border="wrap")


@rule("im2col")
def im2col(x: Value, size: Pair, dilation: Pair, padding: Pair, stride: Pair) -> Value:
    padded = op("pad", x, amounts=[*[0] * (x.ndim - 2), *padding] * 2)
    planes = padded.reshape([math.prod(x.shape[:-2]), math.prod(padded.shape[-2:])])
    return gather(planes, _window_positions(padded.shape[-2:], size, dilation, stride), 1).reshape(expected()[1])


@rule("col2im")
def col2im(x: Value, image: Pair, size: Pair, dilation: Pair, padding: Pair, stride: Pair) -> Value:
    padded = [length + 2 * amount for length, amount in zip(image, padding, strict=True)]
    positions, count = _window_positions(padded, size, dilation, stride), math.prod(expected()[1][:-2])
    blank = full([count, math.prod(padded)], 0, x.dtype)
    planes = to_slices(positions, 1)(blank, x.reshape([count, *positions.shape]), "add").reshape([count, *padded])
    margins = [0, -padding[0], -padding[1]]
    return _cropped(planes, margins, margins).reshape(expected()[1])


def _sides(x: Value, amounts: Sequence[int]) -> tuple[list[int], list[int]]:
    """The amounts before and after each axis, from PyTorch's pairs, which start with the last."""
    pairs = [*amounts, *[0] * (2 * x.ndim - len(amounts))]
    return pairs[0::2][::-1], pairs[1::2][::-1]


def _cropped(x: Value, before: Sequence[int], after: Sequence[int]) -> Value:
    """`x` without what the negative amounts take."""
    for axis, size in enumerate(x.shape):
        x = x.slice(axis, -min(before[axis], 0), max(size + min(after[axis], 0), 0))
    return x


def _continued(x: Value, amounts: Sequence[int], border: str) -> Value:
    # What one side crops may still be repeated on the other.
    before, after = _sides(x, amounts)
    padded = op("pad_with", x, amounts=[max(amount, 0) for amount in before + after], border=border)
    return _cropped(padded, before, after)


def _window_positions(image: Pair, size: Pair, dilation: Pair, stride: Pair) -> Value:
    """Where each element of each window lies in a flattened image: `[row in it, column in it, its row, its column]`."""

    def along(axis: int) -> Value:
        count = (image[axis] - dilation[axis] * (size[axis] - 1) - 1) // stride[axis] + 1
        return (iota(size[axis], torch.int32) * dilation[axis]).unsqueeze(1) + iota(count, torch.int32) * stride[axis]

    return (along(0) * image[1]).unsqueeze(1).unsqueeze(3) + along(1).unsqueeze(1)
