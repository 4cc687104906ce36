"""The tensors that a graph holds and is not passed, such as an optimizer's. They may change between calls."""

from functools import reduce
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule


class Held:
    def __init__(self, graph: GraphModule) -> None:
        self._places = _places(graph)

    def tensors(self) -> list[torch.Tensor]:
        """Each once, as it is now."""
        found: list[Any] = []
        for owner, name in self._places:
            held = getattr(owner, name)
            if not isinstance(held, nn.Module):
                found.append(held)
                continue
            for layer in held.modules():
                found += [*layer._parameters.values(), *layer._buffers.values(), *vars(layer).values()]
        return list({id(each): each for each in found if isinstance(each, torch.Tensor)}.values())


def _places(graph: GraphModule) -> list[tuple[object, str]]:
    """The owner and the name of each attribute that `graph`, or a graph in it, reads or calls."""
    places: list[tuple[object, str]] = []
    for target in dict.fromkeys(node.target for node in graph.graph.nodes if node.op in ("get_attr", "call_module")):
        *path, name = target.split(".")
        owner = reduce(getattr, path, graph)
        held = getattr(owner, name)
        places += _places(held) if isinstance(held, GraphModule) else [(owner, name)]
    return places
