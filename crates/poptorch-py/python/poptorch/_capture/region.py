"""The parts of a capture that hold other code: the bodies of loops, branches, and the backward of a `Function`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from .._active import tracer
from .._aten.value import Value
from .._core import Id

if TYPE_CHECKING:
    from .alias import Storage


class NotABody(BaseException):
    """Code does something that a body cannot. Whoever made the body catches this, and no `except Exception` may."""


class Region:
    """The model itself, and the base of the others. Tensors that are made in a region do not outlive it."""

    def __init__(self, outer: "Region | None" = None) -> None:
        self.outer = outer
        self.is_closed = False

    def within(self, other: "Region | None" = None) -> Iterator["Region"]:
        """Itself and the regions around it, up to but without `other`."""
        region: Region | None = self
        while region is not None and region is not other:
            yield region
            region = region.outer

    def require_inline(self, reason: str) -> None:
        if any(isinstance(region, Body) for region in self.within()):
            raise NotABody(reason)

    def seen(self, storage: "Storage", value: Value) -> Value:
        """What the code in this region reads of an outer storage that holds `value`."""
        return value

    def kept(self, storage: "Storage", new: Value) -> Value:
        """What an outer storage holds once the code in this region has written `new`."""
        return new

    @contextmanager
    def entered(self) -> Iterator[None]:
        active = tracer()
        outer, active.region = active.region, self
        try:
            yield
        finally:
            active.region, self.is_closed = outer, True


class Body(Region):
    """Its ops are cut out of the graph, and become part of one op."""

    def kept(self, storage: "Storage", new: Value) -> Value:
        raise NotABody("it changes a tensor from outside it in place")

    def builds(self, build: Callable[[list[Value]], Sequence[Value | None]]) -> Callable[[list[Id]], list[Id | None]]:
        """`build` as the native module calls it."""

        def run(arguments: list[Id]) -> list[Id | None]:
            losses = tracer().losses
            count = len(losses)
            try:
                with self.entered():
                    results = build([Value(id) for id in arguments])
                if any(each is not None and each.varies for each in [*results, *losses[count:]]):
                    raise NotABody("a gradient flows through it")
            finally:
                del losses[count:]
                # The op that holds the body is added next.
                tracer().begin_operator()
            return [None if each is None else each.id for each in results]

        return run
