"""From one of Dynamo's graphs to a forward and a backward program."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule, Interpreter, Node

from .._aten.value import Value
from .._capture.alias import Storage
from .._capture.functions import not_in_backend
from .._capture.layout import Layout
from .._capture.tracer import Tracer, check_real
from .._core import Program
from ..poptorch_core import Error
from .results import Computed, Fixed, Result, Shared

#: The nodes with which autograd's transforms begin, before they have changed the thread's state.
_DIFFERENTIATING = {
    "_saved_tensors_hooks_disable": "torch.func.grad`, `vjp` or `jacrev",
    "_grad_increment_nesting": "torch.func.grad`, `vjp` or `jacrev",
    "_jvp_increment_nesting": "torch.func.jvp` or `jacfwd",
    "_enter_dual_level": "torch.autograd.forward_ad",
}


@dataclass
class Captured:
    """The programs, and how their tensors stand to the graph's.

    Input `N` is the graph's argument number N, output `N` a computed tensor, `seed N` the gradient for that output, and
    `gradient N` that for the argument.
    """

    forward: Program = field(init=False)
    backward: Program | None = None
    results: list[Result] = field(default_factory=list)
    #: The position of each argument that is changed in place, with its new value.
    changes: list[tuple[int, Computed]] = field(default_factory=list)
    #: For each output of `forward` that is not just saved, whether it has a gradient.
    varying: list[bool] = field(default_factory=list)
    #: The graph may leave the mode changed, if it ends inside a `no_grad`.
    is_grad_enabled: bool = True
    #: Whether the programs hold only for arguments that start at the same places in their memory.
    depends_on_offsets: bool = False


def capture(graph: GraphModule, args: Sequence[Any], is_number: Sequence[bool]) -> Captured:
    """`args` are the graph's arguments, and then the tensors that it holds."""
    placeholders = graph.graph.find_nodes(op="placeholder")
    tensors = {at: arg for at, arg in enumerate(args) if isinstance(arg, torch.Tensor) and not is_number[at]}
    for at, tensor in tensors.items():
        check_real(f"`{placeholders[at].name}`" if at < len(placeholders) else "an attribute", tensor.dtype)
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
            raise Error(f"the poptorch backend takes only dense tensors on the CPU, not one on {tensor.device}")
    types = {at: (Layout.of(x), x.requires_grad) for at, x in tensors.items()}
    was_enabled = torch.is_grad_enabled()
    tracer = Tracer(is_training=any(varies for _, varies in types.values()), has_poptorch_types=False)
    recorder = _Recorder(tracer)
    with _leaving_transforms(), tracer.tracing(), torch.set_grad_enabled(was_enabled):
        given = {at: recorder.input(at, *ty) for at, ty in types.items()}
        for at in range(len(placeholders), len(args)):
            tracer.substitute(args[at], given[at])
        results = _Runner(graph, tracer).run(*(given.get(at, args[at]) for at in range(len(placeholders))))
        late = recorder.finish(given, results)
    captured = recorder.captured
    captured.depends_on_offsets = tracer.has_seen_offsets
    if late:
        captured.forward, captured.backward = Program.halves(tracer.builder.finish(), late)
    else:
        captured.forward, captured.varying = Program(tracer.builder.finish()), [False] * len(captured.varying)
    return captured


@contextmanager
def _leaving_transforms() -> Iterator[None]:
    """A graph enters and leaves `vmap` by nodes of its own, so an error between them would leave the thread in it."""
    depth = torch._C._functorch.get_dynamic_layer_stack_depth()
    try:
        yield
    except BaseException:
        torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
        raise


class _Runner(Interpreter):
    """Runs the graph's nodes, each under the user's own line of source."""

    def __init__(self, graph: GraphModule, tracer: Tracer) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._tracer = tracer

    def run_node(self, n: Node) -> Any:
        self._tracer.given_location = _last_line(n.stack_trace or "")
        return super().run_node(n)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if transform := _DIFFERENTIATING.get(getattr(target, "__name__", "")):
            raise not_in_backend(transform)
        if not isinstance(target, HigherOrderOperator) or target.__name__ == "autograd_function_apply":
            return target(*args, **kwargs)
        if target.__name__ in ("tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap"):
            return _Runner(args[0], self._tracer).run(*args[1:])
        raise not_in_backend(target.__name__)


def _last_line(stack_trace: str) -> tuple[str, int] | None:
    from torch.fx.graph import _parse_stack_trace

    frame = _parse_stack_trace(stack_trace) if stack_trace else None
    return None if frame is None else (frame.file, int(frame.lineno))


class _Recorder:
    """Declares the inputs and outputs, so that results share memory as they do in eager PyTorch."""

    def __init__(self, tracer: Tracer) -> None:
        self.captured = Captured()
        self._tracer = tracer
        self._arguments: dict[Storage, int] = {}
        self._outputs: list[Value] = []

    def input(self, at: int, layout: Layout, varies: bool) -> torch.Tensor:
        tracer = self._tracer
        tensor = tracer.wrap(tracer.read(tracer.input(str(at), layout.dtype, layout.shape, varies=varies)), layout)
        self._arguments[tracer.alias_of(tensor).storage] = at
        return tensor

    def finish(self, given: dict[int, torch.Tensor], results: Sequence[Any]) -> list[str]:
        """Returns the names of the gradients."""
        tracer, captured = self._tracer, self.captured
        captured.is_grad_enabled = torch.is_grad_enabled()
        for storage, at in self._arguments.items():
            if storage.value is not storage.first_value:
                captured.changes.append((at, self._computed(storage.value, Layout.dense(*storage.layout[:2]))))
        uses = Counter(tracer.alias_of(x).storage for x in results if isinstance(x, torch.Tensor))
        bases: dict[Storage, Computed | int] = dict(self._arguments)
        for result in results:
            if not isinstance(result, torch.Tensor):
                captured.results.append(Fixed(result))
                continue
            alias = tracer.alias_of(result)
            storage = alias.storage
            if storage not in bases and uses[storage] == 1:
                captured.results.append(self._computed(alias.read(), alias.layout))
                continue
            if storage not in bases:
                bases[storage] = self._computed(storage.value, storage.layout)
            is_whole = alias.layout == storage.layout
            layout = None if is_whole else alias.layout._replace(offset=alias.layout.offset - storage.layout.offset)
            captured.results.append(Shared(bases[storage], layout, alias.read().varies))
        captured.varying = [value.varies for value in self._outputs]
        return self._add_gradients()

    def _computed(self, value: Value, layout: Layout) -> Computed:
        # In the order of its strides, so that `channels_last` and the like are kept.
        order = sorted(range(value.ndim), key=lambda axis: -layout.strides[axis])
        with self._tracer.paused():
            if not all(layout.strides) or layout.on_meta_device().is_contiguous():
                order = sorted(order)
        stored = value.permute(order)
        self._tracer.builder.output(str(len(self._outputs)), stored.id)
        self._outputs.append(stored)
        back = None if order == sorted(order) else tuple(order.index(axis) for axis in range(value.ndim))
        return Computed(len(self._outputs) - 1, back)

    def _add_gradients(self) -> list[str]:
        tracer = self._tracer
        varying = {at: y for at, y in enumerate(self._outputs) if y.varies}
        sources = {at: storage.first_value for storage, at in self._arguments.items() if storage.first_value.varies}
        seeds = [(y.id, tracer.builder.input(f"seed {at}", y.dtype, y.shape)) for at, y in varying.items()]
        found = tracer.builder.pull_back(seeds, [x.id for x in sources.values()])
        # An argument that no output depends on gets no gradient, which to an optimizer is not the same as zeros.
        named = {f"gradient {at}": id for at, id in zip(sources, found, strict=True) if id is not None}
        for name, id in named.items():
            tracer.builder.output(name, id)
        return list(named)
