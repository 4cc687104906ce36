"""Subscripts whose positions are tensors, as in `x[i]` and `x[i : i + 2]`. PyTorch would read those in Python."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from .. import _core
from .._active import tracer
from .._aten.value import Value, iota, op, scalar, where
from .._core import Id
from ..poptorch_core import Error
from .alias import View
from .functions import intercepts

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8)


@intercepts(torch.Tensor.__getitem__, torch.Tensor.__setitem__)
def _subscript(func: Callable[..., Any], x: torch.Tensor, subscript: Any, *value: Any) -> Any:
    if value and isinstance(subscript, torch.Tensor) and (subscript.dtype, subscript.ndim) == (torch.bool, 0):
        return func(x.unsqueeze(0), subscript.unsqueeze(0), *value)
    parts = list(subscript) if isinstance(subscript, tuple) else [subscript]
    moving = [at for at, part in enumerate(parts) if _moves(part)]
    if not moving:
        return func(x, subscript, *value)
    tracer().begin_operator()
    for at in moving:
        part, axis = parts[at], _axis(parts, at, x.ndim)
        if isinstance(part, slice):
            x, parts[at] = _sliced(x, axis, part), slice(None)
        else:
            x, parts[at] = window(x, axis, position(part), 1), 0
    return func(x, tuple(parts), *value)


@intercepts(torch.narrow, torch.Tensor.narrow)
def _narrow(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(["input", "dim", "start", "length"], args, strict=False)) | kwargs
    if not _moves(given.get("start")):
        return func(*args, **kwargs)
    tracer().begin_operator()
    return window(given["input"], given["dim"], position(given["start"]), int(given["length"]))


def position(x: torch.Tensor) -> Value:
    """A tensor with one integer, as a scalar."""
    value = tracer().read(x)
    if value.numel != 1 or value.dtype not in (*_INTEGERS, torch.uint8):
        raise TypeError(f"only a tensor of one integer can be a position, not {value.dtype} {list(value.shape)}")
    return value.reshape([]).to(torch.int64)


def window(x: torch.Tensor, dim: int, start: Value, size: int, step: int = 1) -> torch.Tensor:
    """A view of every `step`th of `size` elements from `start`, which may count from the end.

    Its shape is static, so a window that does not fit is an error of the step, and is not cut short.
    """
    active, base = tracer(), tracer().alias_of(x)
    axis = base.read().axis(dim)
    length, count = base.layout.shape[axis], -(-size // step)
    if (count - 1) * step >= length or size < 0:
        raise Error(f"a slice of {size} elements does not fit into dimension {dim}, which has {length}")
    offsets = iota(count) * step
    # An index below zero would wrap around once more.
    first = where(start < 0, where(start < -length, length, start + length), start)
    positions = first + offsets
    view = View(
        lambda old: op("gather", old, positions, axis=axis),
        lambda new, old: op("scatter", old, positions, new, axis=axis, combine="replace"),
        has_strides=False,
    )
    _, shape, strides, _ = base.layout
    layout = base.layout._replace(
        shape=(*shape[:axis], count, *shape[axis + 1 :]),
        strides=(*strides[:axis], strides[axis] * step, *strides[axis + 1 :]),
    )
    if not torch.is_grad_enabled():
        base = base.viewed(active.detached, base.layout)
    return active.tensor_for(base.viewed(view, layout))


def _moves(part: Any) -> bool:
    """Whether it is a position, or a slice with a bound, that is known only when the model runs."""
    if isinstance(part, slice):
        return any(map(_is_unknown, (part.start, part.stop)))
    return isinstance(part, torch.Tensor) and part.ndim == 0 and part.dtype in _INTEGERS and _is_unknown(part)


def _is_unknown(bound: Any) -> bool:
    return isinstance(bound, torch.Tensor) and tracer().read(bound).known() is None


def _axis(parts: list[Any], at: int, rank: int) -> int:
    if sum(map(_axis_count, parts)) > rank:
        raise IndexError(f"too many indices for tensor of dimension {rank}")
    if any(part is Ellipsis for part in parts[:at]):
        return rank - sum(map(_axis_count, parts[at:]))
    return sum(map(_axis_count, parts[:at]))


def _axis_count(part: Any) -> int:
    """How many axes a part of a subscript stands for."""
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    if isinstance(part, int | slice):
        return 1
    if isinstance(part, list | tuple):
        depth = 0
        while isinstance(part, list | tuple) and part:
            depth, part = depth + 1, part[0]
        return depth if isinstance(part, bool) else 1
    # A mask may be a tensor or an array of NumPy's.
    return part.ndim if str(getattr(part, "dtype", "")).endswith(("bool", "uint8")) else 1


def _sliced(x: torch.Tensor, axis: int, part: slice) -> torch.Tensor:
    step, origin = 1 if part.step is None else int(part.step), tracer().origin()
    if step <= 0:
        raise ValueError("step must be greater than zero")
    size = None
    if isinstance(part.start, torch.Tensor) and isinstance(part.stop, torch.Tensor):
        start = position(part.start)
        size = _difference(position(part.stop).id, start.id)
    if size is None:
        raise Error(
            f"the size of the slice at {origin} depends on the data, but shapes are static; "
            "write it as `x[i : i + size]`, or use poptorch.dynamic_slice" + tracer().advice_for_dynamic_models(),
            location=str(origin),
        )
    if size < 0:
        raise Error(f"the slice at {origin} has its end less than the start; swap them", location=str(origin))
    # A start that counts from the end and a stop that does not make a slice of another size.
    crosses = (start < 0) & (start + size >= 0)
    return window(x, axis, where(crosses, scalar(x.shape[axis], torch.int64), start), size, step)


def _difference(stop: Id, start: Id) -> int | None:
    """`stop - start`, if both are sums whose unknown terms cancel."""
    builder, constant = tracer().builder, 0
    unknowns: Counter[Id] = Counter()
    pending = [(stop, 1), (start, -1)]
    while pending:
        x, factor = pending.pop()
        value, (name, _, operands) = Value(x), _core.producer(builder, x) or ("", "", [])
        known = [_whole_number(each) for each in operands]
        if (number := _whole_number(x)) is not None:
            constant += factor * number
        elif name in ("add", "sub"):
            pending += [(operands[0], factor), (operands[1], factor if name == "add" else -factor)]
        elif name == "mul" and known != [None, None]:
            pending.append((operands[known.index(None)], factor * (known[0] or known[1] or 0)))
        elif name == "neg":
            pending.append((operands[0], -factor))
        elif name == "reshape" or (name == "cast" and _widens(Value(operands[0]).dtype, value.dtype)):
            pending.append((operands[0], factor))
        else:
            unknowns[next((other for other in unknowns if _are_equal(x, other)), x)] += factor
    return None if any(unknowns.values()) else constant


def _widens(source: torch.dtype, target: torch.dtype) -> bool:
    return source in (*_INTEGERS, torch.uint8) and source.itemsize < target.itemsize


def _whole_number(x: Id) -> int | None:
    value = Value(x)
    elements = value.known() if value.numel == 1 and not value.dtype.is_floating_point else None
    with tracer().paused():
        return None if elements is None else int(elements)


def _are_equal(first: Id, second: Id) -> bool:
    """Whether the same ops made both from the same tensors, as in `x[i[0] : i[0] + 2]`."""
    builder, pending, seen = tracer().builder, [(first, second)], set()
    while pending:
        pair = pending.pop()
        if pair[0] != pair[1] and pair not in seen:
            seen.add(pair)
            a, b = (_core.producer(builder, each) for each in pair)
            if a is None or b is None or a[1] != b[1] or len(a[2]) != len(b[2]):
                return False
            pending += zip(a[2], b[2], strict=True)
    return True
