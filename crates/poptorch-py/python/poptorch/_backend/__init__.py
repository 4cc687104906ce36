"""The `torch.compile` backend called `poptorch`, which keeps PyTorch's own types and semantics."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ..poptorch_core import Error
from .capture import capture
from .function import CompiledFunction
from .held import Held

#: How many programs are kept for a graph with dynamic shapes.
_KEPT = 32


def compile_graph(graph: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> "CompiledGraph":
    """What `torch.compile` calls, by the package's entry point."""
    if settings.get("options") or settings.get("mode") not in (None, "default"):
        raise Error(f"the poptorch backend takes no `mode` or `options`; leave out {settings}")
    return CompiledGraph(graph)


class CompiledGraph:
    """One of Dynamo's graphs, which is compiled for each set of shapes when it first meets them."""

    def __init__(self, graph: GraphModule) -> None:
        self._graph = graph
        self._held = Held(graph)
        # Few graphs do, and the others must not be compiled again for each slice of a data set.
        self._depends_on_offsets = False
        self._functions: OrderedDict[Hashable, CompiledFunction] = OrderedDict()
        # Dynamo passes a Python float that has changed as a tensor, and reads it back with `item`.
        placeholders = graph.graph.find_nodes(op="placeholder")
        self._is_number = [
            bool(node.users) and all(use.target == "item" for use in node.users) for node in placeholders
        ]

    def __call__(self, *args: Any) -> Sequence[Any]:
        held = self._held.tensors()
        args, is_number = (*args, *held), self._is_number + [False] * len(held)
        key = self._key(args, is_number)
        function = self._functions.pop(key, None)
        if function is None:
            function = CompiledFunction(capture(self._graph, args, is_number))
            self._depends_on_offsets |= function.captured.depends_on_offsets
            key = self._key(args, is_number)
        self._functions[key] = function
        if len(self._functions) > _KEPT:
            self._functions.popitem(last=False)
        return function(args)

    def _key(self, args: Sequence[Any], is_number: Sequence[bool]) -> Hashable:
        offsets = [x.storage_offset() for x in args if isinstance(x, torch.Tensor)] if self._depends_on_offsets else []
        return torch.is_grad_enabled(), *map(_signature, args, is_number), *offsets


def _signature(arg: Any, is_number: bool) -> object:
    if not isinstance(arg, torch.Tensor):
        return type(arg), arg
    return repr(arg.item()) if is_number else (arg.dtype, arg.shape, arg.stride(), arg.requires_grad)
