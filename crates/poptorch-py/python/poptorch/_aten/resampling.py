"""Resizing an image, and sampling it at a grid of points."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from .layer_operands import along, common_type, input_gradient, require, require_floats, wanted, widened
from .table import Unsupported, rule
from .value import Value, concat, constant, full, iota, op, pull_back

Ints = Sequence[int]

#: Up to this height plus width, PyTorch's nearest resize ignores the scale of an axis whose size stays or doubles.
_SMALL_IMAGE = 128


def _axes(x: Value, sizes: Ints, scales: Sequence[float | None]) -> list[tuple[int, int, float | None]]:
    """The old size, the new one and the given scale of each spatial axis."""
    given = f"input {list(x.shape)} and output {list(sizes)}"
    require(x.ndim - 2 == len(sizes) == len(scales), f"expected {len(scales)} spatial dimensions, but got {given}")
    require(min(*x.shape[2:], *sizes) > 0, f"Input and output sizes should be greater than 0, but got {given}")
    return list(zip(x.shape[2:], sizes, [scale if scale and scale > 0 else None for scale in scales], strict=True))


def _single(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])


def _nearest(offset: float, x: Value, sizes: Ints, *scales: float | None) -> Value:
    is_small = len(sizes) == 2 and sum(sizes) <= _SMALL_IMAGE
    for axis, (old, new, scale) in enumerate(_axes(x, sizes, scales), 2):
        # Which side of a boundary a position falls on depends on PyTorch's own rounding, which is not the builder's.
        step = _single(1 / scale if scale else old / new)
        picks = [min(math.floor(_single((at + offset) * step)), old - 1) for at in range(new)]
        is_repeat = new % old == 0 and picks == [at // (new // old) for at in range(new)]
        if not is_repeat and not (is_small and offset == 0 and new in (old, 2 * old)):
            x = op("gather", x, constant(picks, torch.int64), axis=axis)
    return op("resize", x, sizes=sizes, interpolation="floor", alignment="origin")


def _interpolated(kind: str, x: Value, sizes: Ints, aligns_corners: bool, *scales: float | None) -> Value:
    axes = _axes(x, sizes, scales)
    if aligns_corners:
        return op("resize", x, sizes=sizes, interpolation=kind, alignment="corners")
    # PyTorch copies an axis that keeps its size, whatever the scale, except in a cubic resize.
    factors = [scale if scale and (old != new or kind == "cubic") else new / old for old, new, scale in axes]
    return op("resize", x, sizes=sizes, interpolation=kind, alignment="half_pixel", scales=factors)


def _antialiased(kind: str, x: Value, sizes: Ints, aligns_corners: bool, *scales: float | None) -> Value:
    factors = []
    for old, new, scale in _axes(x, sizes, scales):
        if aligns_corners and old != new and 1 in (old, new):
            raise Unsupported("cannot align the corners of an axis of one element; set `align_corners=False`")
        # Here PyTorch aligns corners only by its choice of scale.
        factors.append(1.0 if old == new else (new - 1) / (old - 1) if aligns_corners else scale or new / old)
    return op("resize", x, sizes=sizes, interpolation=kind, alignment="half_pixel", scales=factors, antialias=True)


def _resize_backward(resize: Callable[..., Value], seed: Value, sizes: Ints, shape: Ints, *settings: Any) -> Value:
    return input_gradient(lambda x: resize(x, sizes, *settings), full(shape, 0, seed.dtype), seed)


_RESIZES = {
    **{f"upsample_nearest{rank}d": partial(_nearest, 0) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": partial(_nearest, 0.5) for rank in (1, 2, 3)},
    **{f"upsample_{kind}": partial(_interpolated, "linear") for kind in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d": partial(_interpolated, "cubic"),
    "_upsample_bilinear2d_aa": partial(_antialiased, "linear"),
    "_upsample_bicubic2d_aa": partial(_antialiased, "antialiased_cubic"),
}

# PyTorch turns each `vec` overload into the default one.
for _name, _resize in _RESIZES.items():
    rule(f"{_name}.default", is_checked=False)(_resize)
    rule(f"{_name}_backward", is_checked=False)(partial(_resize_backward, _resize))


@rule("grid_sampler", "grid_sampler_2d", "grid_sampler_3d", "_grid_sampler_2d_cpu_fallback", is_checked=False)
def grid_sampler(x: Value, grid: Value, interpolation: int, padding: int, aligns_corners: bool) -> Value:
    dtype = common_type(x, grid)
    require_floats(x, "grid_sample")
    fits = x.ndim == grid.ndim in (4, 5) and (grid.shape[0], grid.shape[-1]) == (x.shape[0], x.ndim - 2)
    require(fits, f"grid_sampler(): a grid of size {list(grid.shape)} does not fit an input of size {list(x.shape)}")
    require(interpolation in range(3) and padding in range(3), "grid_sampler(): unknown interpolation or padding mode")
    border = {"border": ["edge", "reflect"][padding - 1]} if padding else {}
    kind = ["linear", "half_even", "cubic"][interpolation]
    return op("grid_sample", x.to(dtype), grid.to(dtype), interpolation=kind, align_corners=aligns_corners, **border)


@rule("grid_sampler_2d_backward", "grid_sampler_3d_backward", is_checked=False)
def grid_sampler_backward(seed: Value, x: Value, grid: Value, *rest: Any) -> tuple[Value | None, ...]:
    *settings, mask = rest
    return wanted(pull_back(lambda x, grid: grid_sampler(x, grid, *settings), [x, grid], seed), [mask[0], True])


@rule("affine_grid_generator", is_checked=False)
def affine_grid(theta: Value, shape: Ints, aligns_corners: bool) -> Value:
    sizes, rank, wide = shape[2:], len(shape) - 2, widened(theta)
    fits = rank in (2, 3) and theta.shape == (shape[0], rank, rank + 1)
    require(fits, f"affine_grid cannot make a grid for size {list(shape)} from matrices of size {list(theta.shape)}")
    coordinates = [full([], 1, wide.dtype)]
    for axis, size in enumerate(sizes):
        span = max(size - 1, 1) if aligns_corners else size
        coordinates.insert(0, along((iota(size, wide.dtype) * 2 - (size - 1)) / span, axis, rank + 1))
    points = concat([each.expand([*sizes, 1]) for each in coordinates], -1).reshape([math.prod(sizes), rank + 1])
    return (points @ wide.movedim(1, 2)).reshape([shape[0], *sizes, rank]).to(theta.dtype)
