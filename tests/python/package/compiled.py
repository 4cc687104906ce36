"""Runs a function of tensors, and its gradients, through the tracer and through eager PyTorch."""

import torch
from torch.utils import _pytree as pytree

from poptorch._aten.value import gradients
from poptorch._capture.tracer import Tracer
from poptorch._core import Program


def run_compiled(function, inputs, seeds=None):
    """The leaves of the result, then the inputs as they are afterwards; and the gradients of the float inputs.

    `seeds` has a gradient, or `None`, for each leaf of the result.
    """
    tracer = Tracer(is_training=seeds is not None, has_poptorch_types=False)
    given, returned = [x.detach().contiguous() for x in inputs], []

    def output(value):
        tracer.builder.output(f"output {len(returned)}", value.id)
        returned.append(value)
        return Output(len(returned) - 1)

    types = [(x.dtype, x.shape, seeds is not None and x.requires_grad) for x in inputs]
    with tracer.tracing():
        traced = [tracer.input(f"input {at}", *ty[:2], varies=ty[2]) for at, ty in enumerate(types)]
        sources = [tracer.read(x) for x in traced if tracer.read(x).varies]
        leaves = pytree.tree_leaves(function(*traced))
        results = [output(tracer.read(x)) if isinstance(x, torch.Tensor) else x for x in [*leaves, *traced]]
        pairs = []
        for leaf, seed in zip(leaves, seeds, strict=True) if seeds else []:
            if seed is not None:
                pairs.append(
                    (tracer.read(leaf), tracer.read(tracer.input(f"seed {len(given)}", seed.dtype, seed.shape)))
                )
                given.append(seed)
        slopes = [output(slope) for slope in gradients(pairs, sources)]
    found = Program(tracer.builder.finish())(given)
    return [found[x] if isinstance(x, Output) else x for x in results], [found[x] for x in slopes]


class Output(int):
    """The position of a program's output."""


def run_eager(function, inputs):
    """What `run_compiled` should give, and random seeds for it."""
    sources = [x.detach().contiguous().requires_grad_(x.requires_grad) for x in inputs]
    # A leaf that needs a gradient may not change in place.
    copies = [x.clone() for x in sources]
    leaves = pytree.tree_leaves(function(*copies))
    generator = torch.Generator().manual_seed(0)
    seeds = [
        torch.randn(x.shape, generator=generator).to(x.dtype) if getattr(x, "requires_grad", False) else None
        for x in leaves
    ]
    pairs = [(x, seed) for x, seed in zip(leaves, seeds, strict=True) if seed is not None]
    sources = [x for x in sources if x.requires_grad]
    slopes = [None] * len(sources)
    if pairs:
        slopes = torch.autograd.grad([x for x, _ in pairs], sources, [seed for _, seed in pairs], allow_unused=True)
    slopes = [
        torch.zeros_like(x) if slope is None else slope.to_dense() for x, slope in zip(sources, slopes, strict=True)
    ]
    return [x.detach() if isinstance(x, torch.Tensor) else x for x in [*leaves, *copies]], slopes, seeds


def assert_like_eager(function, *inputs, **tolerances):
    """Compares results, changed inputs, and the gradients of the inputs that require one."""
    expected, expected_slopes, seeds = run_eager(function, inputs)
    found, slopes = run_compiled(function, inputs, seeds)
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)
    torch.testing.assert_close(slopes, expected_slopes, equal_nan=True, **tolerances)
