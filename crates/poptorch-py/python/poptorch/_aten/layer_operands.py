"""What the layers and the losses do to their operands.

Their meta kernels are slow Python that imports much of PyTorch's compiler, so they check their own arguments.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import torch

from .._active import tracer
from .numerics import working_type
from .value import Value, op, pull_back, where


def require(condition: object, problem: str) -> None:
    """Raises what PyTorch does for arguments that make no sense."""
    if not condition:
        raise RuntimeError(problem)


def common_type(*operands: Value | None) -> torch.dtype:
    """The type that the operands share. PopTorch lets floats of different widths meet, in the widest."""
    dtypes = list(dict.fromkeys(x.dtype for x in operands if x is not None))
    may_mix = tracer().has_poptorch_types and all(dtype.is_floating_point for dtype in dtypes)
    require(len(dtypes) == 1 or may_mix, f"expected the operands to have the same dtype, but got {dtypes}")
    return reduce(torch.promote_types, dtypes)


def widened(x: Value) -> Value:
    return x.to(working_type(x.dtype))


def cast(x: Value | None, dtype: torch.dtype) -> Value | None:
    return None if x is None else x.to(dtype)


def require_floats(x: Value, layer: str) -> None:
    require(x.dtype.is_floating_point, f"{layer} is not implemented for {x.dtype}; convert its input to floats")


def broadcast_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    columns = [set(sizes) - {1} for sizes in zip(*([1] * (rank - len(x)) + list(x) for x in shapes), strict=True)]
    require(all(len(sizes) < 2 for sizes in columns), f"the shapes {[list(x) for x in shapes]} do not broadcast")
    return tuple(max(sizes, default=1) for sizes in columns)


def require_fit(x: Value, shape: Sequence[int], what: str) -> None:
    """`x` must broadcast to `shape`."""
    require(broadcast_shape(x.shape, shape) == tuple(shape), f"{what} of shape {list(x.shape)} must fit {list(shape)}")


def per_axis(setting: Sequence[int] | int, rank: int, what: str, least: int = 1) -> list[int]:
    """A number for each of `rank` spatial axes, where one may serve them all."""
    numbers = [setting] if isinstance(setting, int) else list(setting)
    require(len(numbers) in (1, rank), f"{what} must be a single int or {rank} of them, but got {numbers}")
    require(min(numbers) >= least, f"{what} must be at least {least}, but got {numbers}")
    return numbers * rank if len(numbers) == 1 else numbers


def batched(x: Value, rank: int) -> Value:
    """`x` as a batch of channels with `rank` spatial axes."""
    expected = f"{rank + 1}D (unbatched) or {rank + 2}D (batched)"
    require(x.ndim - rank in (1, 2), f"Expected {expected} input, but got input of size: {list(x.shape)}")
    return x if x.ndim == rank + 2 else x.unsqueeze(0)


def batched_as(y: Value, x: Value) -> Value:
    """A batch of results, without its first axis if the input `x` had none."""
    return y if y.ndim == x.ndim else y.squeeze(0)


def along(vector: Value, axis: int, rank: int) -> Value:
    """`vector`, shaped to broadcast along one of `rank` axes."""
    return vector.reshape([vector.numel if at == axis % rank else 1 for at in range(rank)])


def unwrapped(indices: Value, count: int) -> Value:
    """Indices of which a negative one stops a gather with an error, where it would count from the end."""
    wide = indices.to(torch.int64)
    return where(wide < 0, wide - count, wide)


def dropped(x: Value, ratio: float) -> Value:
    require(0 <= ratio <= 1, f"dropout probability has to be between 0 and 1, but got {ratio}")
    return x if ratio == 0 else x * 0 if ratio == 1 else op("dropout", x, ratio=ratio)


def input_gradient(function: Callable[[Value], Value], x: Value, seed: Value) -> Value:
    return pull_back(function, [x], seed)[0]


def wanted(gradients: Sequence[Value | None], mask: Sequence[bool]) -> tuple[Value | None, ...]:
    """The results of a backward operator, which gives only those that its `output_mask` asks for."""
    return tuple(gradient if is_wanted else None for gradient, is_wanted in zip(gradients, mask, strict=True))
