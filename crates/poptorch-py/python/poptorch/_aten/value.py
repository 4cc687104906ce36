"""The graph's tensors, with the arithmetic that rules are written in."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from .._active import tracer
from .._core import Id

Operand: TypeAlias = "Value | float"


class Value:
    """A tensor of the graph. It never changes. Operands must be of one type, which a Python number takes."""

    __slots__ = ("dtype", "id", "shape", "varies")

    def __init__(self, id: Id, varies: bool = False) -> None:
        self.id = id
        self.dtype, self.shape = tracer().builder.type_of(id)
        #: Whether a gradient may flow back from it.
        self.varies: bool = varies and self.dtype.is_floating_point

    def __repr__(self) -> str:
        return f"Value({self.dtype}, {list(self.shape)})"

    def __bool__(self) -> bool:
        raise TypeError("a value of the graph is neither true nor false")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def axis(self, dim: int) -> int:
        """`dim` counted from the start. As in PyTorch, a scalar takes 0 and -1."""
        rank = max(self.ndim, 1)
        if not -rank <= dim < rank:
            raise IndexError(
                f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})"
            )
        return dim % rank

    def known(self) -> torch.Tensor | None:
        """Its elements, if they depend on constants alone."""
        with tracer().paused():
            return tracer().builder.value_of(self.id)

    def like(self, other: Operand) -> "Value":
        """`other`, which if it is a number takes this value's type."""
        return other if isinstance(other, Value) else scalar(other, self.dtype)

    def to(self, dtype: torch.dtype) -> "Value":
        return self if dtype == self.dtype else op("cast", self, dtype=dtype)

    def detach(self) -> "Value":
        return Value(op("detach", self).id) if self.varies else self

    def reshape(self, shape: Sequence[int]) -> "Value":
        return self if tuple(shape) == self.shape else op("reshape", self, shape=shape)

    def unsqueeze(self, dim: int) -> "Value":
        at = dim % (self.ndim + 1)
        return self.reshape((*self.shape[:at], 1, *self.shape[at:]))

    def squeeze(self, dim: int) -> "Value":
        at = self.axis(dim)
        return self.reshape(self.shape[:at] + self.shape[at + 1 :])

    def permute(self, order: Sequence[int]) -> "Value":
        axes = [self.axis(dim) for dim in order]
        return self if axes == sorted(axes) else op("transpose", self, order=axes)

    def movedim(self, source: int, destination: int) -> "Value":
        order = [axis for axis in range(self.ndim) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.permute(order)

    def expand(self, shape: Sequence[int]) -> "Value":
        return self if tuple(shape) == self.shape else op("expand", self, shape=shape)

    def slice(self, dim: int, start: int | None = None, end: int | None = None, step: int = 1) -> "Value":
        """Python's `x[start:end:step]` along `dim`, for a positive step."""
        size = self.shape[dim]
        start, end, step = slice(start, end, step).indices(size)
        if (start, end, step) == (0, size, 1):
            return self
        return op("slice", self, start=start, end=max(start, end), step=step, axis=dim)

    def select(self, dim: int, index: int) -> "Value":
        at = index % self.shape[dim]
        return self.slice(dim, at, at + 1).squeeze(dim)

    def reduce(self, statistic: str, dims: Sequence[int] | None = None, keep: bool = False) -> "Value":
        """The `sum`, `mean`, `product`, `max`, `min` or `log_sum_exp` along `dims`: all if `None`, none if empty."""
        axes = range(self.ndim) if dims is None else [self.axis(dim) for dim in dims]
        return op(f"reduce_{statistic}", self, axes=list(axes), keep=keep) if axes and self.ndim else self

    def sum(self, dims: Sequence[int] | None = None, keep: bool = False) -> "Value":
        return self.reduce("sum", dims, keep)

    def mean(self, dims: Sequence[int] | None = None, keep: bool = False) -> "Value":
        return self.reduce("mean", dims, keep)

    def eq(self, other: Operand) -> "Value":
        return op("equal", self, self.like(other))

    def ne(self, other: Operand) -> "Value":
        return ~self.eq(other)

    def maximum(self, other: Operand) -> "Value":
        return op("max", self, self.like(other))

    def minimum(self, other: Operand) -> "Value":
        return op("min", self, self.like(other))

    def __add__(self, other: Operand) -> "Value":
        return op("add", self, self.like(other))

    def __radd__(self, other: float) -> "Value":
        return self.like(other) + self

    def __sub__(self, other: Operand) -> "Value":
        return op("sub", self, self.like(other))

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __mul__(self, other: Operand) -> "Value":
        return self if not isinstance(other, Value) and other == 1 else op("mul", self, self.like(other))

    def __rmul__(self, other: float) -> "Value":
        return self * other

    def __truediv__(self, other: Operand) -> "Value":
        """Integers round towards zero."""
        return op("div", self, self.like(other))

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __matmul__(self, other: "Value") -> "Value":
        return op("matmul", self, other)

    def __neg__(self) -> "Value":
        return op("neg", self)

    def __abs__(self) -> "Value":
        return op("abs", self)

    def __lt__(self, other: Operand) -> "Value":
        return op("less", self, self.like(other))

    def __le__(self, other: Operand) -> "Value":
        return op("less_equal", self, self.like(other))

    def __gt__(self, other: Operand) -> "Value":
        return self.like(other) < self

    def __ge__(self, other: Operand) -> "Value":
        return self.like(other) <= self

    def __and__(self, other: "Value") -> "Value":
        return op("and", self, other)

    def __or__(self, other: "Value") -> "Value":
        return op("or", self, other)

    def __invert__(self) -> "Value":
        return op("not", self)


def ops(name: str, *operands: Value | None, **settings: object) -> list[Value]:
    """The outputs of the builder's op `name`. The files in the crate's `src/ops` list the ops and their settings."""
    ids = tracer().builder.op(name, [None if x is None else x.id for x in operands], settings)
    varies = any(x is not None and x.varies for x in operands)
    return [Value(id, varies) for id in ids]


def op(name: str, *operands: Value | None, **settings: object) -> Value:
    """The first of `ops`."""
    return ops(name, *operands, **settings)[0]


def scalar(number: float, dtype: torch.dtype) -> Value:
    return Value(tracer().builder.scalar(number, dtype))


def full(shape: Sequence[int], number: float, dtype: torch.dtype) -> Value:
    return scalar(number, dtype).expand(shape)


def iota(count: int, dtype: torch.dtype = torch.int64) -> Value:
    return op("iota", dtype=dtype, count=count)


def constant(data: object, dtype: torch.dtype | None = None) -> Value:
    """A real tensor or nested lists of numbers, compiled in."""
    with tracer().paused():
        tensor = torch.as_tensor(data, dtype=dtype, device="cpu")
        return Value(tracer().builder.constant(tensor.resolve_neg().contiguous()))


def where(condition: Value, then: Operand, otherwise: Operand) -> Value:
    """At least one of the choices must be a value."""
    typed = then if isinstance(then, Value) else otherwise
    assert isinstance(typed, Value)
    return op("select", condition, typed.like(then), typed.like(otherwise))


def concat(parts: Sequence[Value], dim: int) -> Value:
    return parts[0] if len(parts) == 1 else op("concat", *parts, axis=dim)


def with_gradient_of(value: Value, surrogate: Value) -> Value:
    """The elements of `value`, whose gradient flows as if they were those of `surrogate`."""
    if not surrogate.varies:
        return value.detach()
    # Subtracting a zero keeps the sign of a negative zero, which adding one would not.
    return value.detach() - where(abs(surrogate) < math.inf, surrogate.detach() - surrogate, 0)


def gradients(seeds: Sequence[tuple[Value, Value]], inputs: Sequence[Value]) -> list[Value]:
    """The gradient for each of `inputs`, given pairs of a result and its gradient. They cannot be differentiated."""
    found = tracer().builder.pull_back([(y.id, dy.id) for y, dy in seeds], [x.id for x in inputs])
    varies = any(y.varies or dy.varies for y, dy in seeds)
    pairs = zip(inputs, found, strict=True)
    return [full(x.shape, 0, x.dtype) if id is None else Value(id, varies) for x, id in pairs]


def pull_back(function: Callable[..., Value], inputs: Sequence[Value], seed: Value) -> list[Value]:
    """The gradients of `function` at `inputs`, given that of its result. ATen's backward ops are made so."""
    forks = [Value(op("fork", x).id, varies=True) for x in inputs]
    return gradients([(function(*forks), seed)], forks)
