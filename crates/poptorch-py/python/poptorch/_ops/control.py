"""Loops and conditionals. Each becomes one op if it can, and is otherwise written out, as a gradient needs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .. import _core
from .._active import ACTIVE, tracer
from .._aten.value import Value, op, where
from .._capture.alias import Storage
from .._capture.functions import Interceptor, intercepts
from .._capture.region import Body, NotABody, Region
from .._core import Id
from ..poptorch_core import Error
from .common import check_integers, check_tensors, tensor_list

Step = Callable[[list[Value]], list[Value]]


def for_loop(count: int, body: Callable[..., Any], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Calls `body(*inputs)`, and then `body` on its own results, `count` times in all. They must keep their types.

    As in PopTorch, outside a compiled model it calls `body` only once.
    """
    tensor_list("for_loop", "inputs", inputs)
    check_integers("for_loop", count=count)
    if count < 0:
        raise Error(f"`count` of poptorch.for_loop must not be negative, but is {count}")
    return repeat(1 if ACTIVE.get() is None else count, body, inputs)


def repeat(count: int, body: Callable[..., Any], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    active = ACTIVE.get()
    if active is None:
        for _ in range(count):
            inputs = _results("for_loop", body(*(x.clone() for x in inputs)))
        return inputs

    def trip(carried: list[Value]) -> list[Value]:
        return _conformed(_call("for_loop", body, carried), carried, "the body of poptorch.for_loop", "it takes")

    active.begin_operator()
    values = [active.operand(x) for x in inputs]
    try:
        if any(x.varies for x in values):
            raise NotABody("a gradient flows through it")
        values = _outputs(_core.repeat(active.builder, count, [x.id for x in values], _body(trip)))
    except NotABody:
        for _ in range(count):
            values = trip(values)
    return [active.wrap(x) for x in values]


def cond(
    condition: torch.Tensor | bool,
    then_body: Callable[..., Any],
    then_inps: list[torch.Tensor],
    else_body: Callable[..., Any],
    else_inps: list[torch.Tensor],
) -> list[torch.Tensor]:
    """The results of `then_body(*then_inps)` if `condition`, one element, is true, and else those of the other."""
    branches = [
        (then_body, tensor_list("cond", "then_inps", then_inps)),
        (else_body, tensor_list("cond", "else_inps", else_inps)),
    ]
    active = ACTIVE.get()
    if not isinstance(condition, bool):
        check_tensors("cond", condition=condition)
        if condition.numel() != 1:
            raise Error(
                f"the condition of poptorch.cond has {condition.numel()} elements; give one, or use torch.where"
            )
    if active is None or isinstance(condition, bool) or active.read(condition).known() is not None:
        body, inputs = branches[not condition]
        return _results("cond", body(*(x.clone() for x in inputs)))

    active.begin_operator()
    holds = active.read(condition).detach().reshape([]).to(torch.bool)
    first: list[Value] = []

    def then(_: list[Value]) -> list[Value]:
        first[:] = _call("cond", then_body, [active.operand(x) for x in then_inps])
        return first

    def otherwise(_: list[Value]) -> list[Value]:
        results = _call("cond", else_body, [active.operand(x) for x in else_inps])
        return _conformed(results, first, "the second branch of poptorch.cond", "the first gives")

    try:
        values = _outputs(_core.if_else(active.builder, holds.id, _body(then), _body(otherwise)))
    except NotABody:
        with Guarded(holds).entered():
            then([])
        with Guarded(~holds).entered():
            values = [where(holds, a, b) for a, b in zip(first, otherwise([]), strict=True)]
    return [active.wrap(x) for x in values]


@intercepts(torch.ops.higher_order.cond)
def _torch_cond(_: Any, condition: Any, then: Callable[..., Any], otherwise: Callable[..., Any], operands: Any) -> Any:
    structures = []

    def flattened(branch: Callable[..., Any]) -> Callable[..., Any]:
        def run(*tensors: torch.Tensor) -> Any:
            leaves, structure = pytree.tree_flatten(branch(*tensors))
            structures.append(structure)
            return leaves

        return run

    # PyTorch takes a mode off its stack while that handles a call.
    with Interceptor():
        leaves = cond(condition, flattened(then), list(operands), flattened(otherwise), list(operands))
    if structures[0] != structures[-1]:
        raise Error("the branches of torch.cond return different structures; make them agree")
    return pytree.tree_unflatten(leaves, structures[0])


class Guarded(Region):
    """A branch that runs whether or not it is taken, but changes nothing and passes no gradient on unless it is."""

    def __init__(self, is_taken: Value) -> None:
        super().__init__(tracer().region)
        self._is_taken = is_taken

    def seen(self, storage: Storage, value: Value) -> Value:
        # A zero gradient for its results is not enough, as zero times an infinite slope is NaN.
        return where(self._is_taken, value, value.detach()) if value.varies else value

    def kept(self, storage: Storage, new: Value) -> Value:
        return where(self._is_taken, new, storage.value)


def _body(step: Step) -> Callable[[list[Id]], list[Id | None]]:
    return Body(tracer().region).builds(step)


def _outputs(ids: list[Id]) -> list[Value]:
    """They are detached, as the op reads any weight that its body reads under `no_grad`."""
    return [op("detach", Value(id)) if tracer().is_training else Value(id) for id in ids]


def _call(function: str, body: Callable[..., Any], arguments: list[Value]) -> list[Value]:
    active = tracer()
    return [active.operand(x) for x in _results(function, body(*map(active.wrap, arguments)))]


def _results(function: str, returned: Any) -> list[torch.Tensor]:
    results = list(returned) if isinstance(returned, list | tuple) else [] if returned is None else [returned]
    for each in results:
        if not isinstance(each, torch.Tensor):
            raise Error(f"a body of poptorch.{function} must return tensors, not {type(each).__name__}")
    return results


def _conformed(results: list[Value], wanted: Sequence[Value], who: str, other: str) -> list[Value]:
    if tracer().has_poptorch_types and len(results) == len(wanted):
        # These are one type in PopTorch.
        pairs = zip(results, wanted, strict=True)
        results = [x.to(y.dtype) if {x.dtype, y.dtype} == {torch.int32, torch.int64} else x for x, y in pairs]
    found, expected = ([f"{x.dtype} {list(x.shape)}" for x in each] for each in (results, wanted))
    if found != expected:
        raise Error(f"{who} gives ({', '.join(found)}) but {other} ({', '.join(expected)}); they must match")
    return results
