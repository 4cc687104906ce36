"""Runs a captured graph as one node of PyTorch's autograd."""

from collections.abc import Sequence
from typing import Any

import torch

from .._core import Program
from .._memory import end_of
from ..poptorch_core import Error
from .capture import Captured


class CompiledFunction:
    """Takes the arguments of Dynamo's graph, and gives its results."""

    def __init__(self, captured: Captured) -> None:
        self.captured = captured
        names = [*captured.forward.inputs, *(captured.backward.inputs if captured.backward else [])]
        names += [name.removeprefix("gradient ") for name in (captured.backward.outputs if captured.backward else [])]
        #: The positions of the arguments that either program reads, or that get a gradient.
        self.positions = sorted({int(name) for name in names if name.isdigit()})
        self.names = [str(at) for at in self.positions]
        self._changed = {at for at, _ in captured.changes}

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        captured = self.captured
        if self._changed:
            self._check_apart(args)
        if captured.backward is None:
            outputs = _run(captured.forward, [_plain(args[int(name)]) for name in captured.forward.inputs])
            results = self._conclude(args, outputs)
        else:
            with torch.enable_grad():
                # The backward pass needs the values from before any change.
                tensors = [_plain(args[at].clone() if at in self._changed else args[at]) for at in self.positions]
                results = self._conclude(args, _Node.apply(self, *tensors))
        torch.set_grad_enabled(captured.is_grad_enabled)
        return results

    def _conclude(self, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> list[Any]:
        for at, change in self.captured.changes:
            new, target = change.make(args, outputs), args[at]
            is_seen = new.requires_grad and not (target.is_leaf and target.requires_grad)
            with torch.set_grad_enabled(is_seen):
                target.copy_(new)
        with torch.enable_grad():
            return [result.make(args, outputs) for result in self.captured.results]

    def _check_apart(self, args: Sequence[Any]) -> None:
        spans = sorted(
            (x.data_ptr(), end_of(x), at) for at, x in enumerate(args) if isinstance(x, torch.Tensor) and x.numel()
        )
        end_of_any = end_of_changed = 0
        for start, end, at in spans:
            if start < (end_of_any if at in self._changed else end_of_changed):
                raise Error("an argument that is changed in place shares its memory with another; clone one of them")
            end_of_any = max(end_of_any, end)
            end_of_changed = max(end_of_changed, end) if at in self._changed else end_of_changed


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: CompiledFunction, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        captured = function.captured
        assert captured.backward is not None
        known = dict(zip(function.names, tensors, strict=True))
        outputs = _run(captured.forward, [known[name] for name in captured.forward.inputs])
        known |= {name: x for name, x in zip(captured.forward.outputs, outputs, strict=True) if not name.isdigit()}
        ctx.function = function
        ctx.save_for_backward(*(known.get(name) for name in captured.backward.inputs))
        ctx.mark_non_differentiable(*(y for y, varies in zip(outputs, captured.varying, strict=False) if not varies))
        return tuple(outputs[: len(captured.varying)])

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Error("the poptorch backend has no second derivative; drop `create_graph`, or run this part eagerly")
        program = ctx.function.captured.backward
        pairs = zip(program.inputs, ctx.saved_tensors, strict=True)
        inputs = [_plain(seeds[int(name.removeprefix("seed "))] if x is None else x) for name, x in pairs]
        found = dict(zip(program.outputs, program(inputs), strict=True))
        return None, *(found.get(f"gradient {name}") for name in ctx.function.names)


def _run(program: Program, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    # From PyTorch's generator, so that `torch.manual_seed` repeats a run.
    return program(inputs, int(torch.randint(2**63 - 1, ())) if program.is_random else None)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_neg().contiguous()
