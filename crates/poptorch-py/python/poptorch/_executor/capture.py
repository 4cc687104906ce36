"""Runs a model once, on tensors without elements, to make its graph."""

import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass

import torch

from .. import _ops, _placement
from .._aten.value import Value, op
from .._capture.alias import Alias, Storage
from .._capture.tracer import Tracer
from .._core import Graph
from .._memory import check_unshared
from ..options import Options
from ..poptorch_core import Error
from . import loss, replica_groups
from .arguments import Arguments
from .batching import Batching
from .fixed import warning_of_fixed_state
from .model import Model
from .ranks import Group
from .restoring import restoring, restoring_arguments
from .structure import Leaves, Structure

# Two executors may share layers, which a capture changes for a while.
_ONE_AT_A_TIME = threading.RLock()


@dataclass(frozen=True)
class Recipe:
    """What is settled when a model is first compiled, and holds for each later capture."""

    model: Model
    options: Options
    #: The names of the parameters that are trained, or `None` for inference.
    trained: Collection[str] | None
    modes: dict[str, bool]
    #: Present if it trains with other processes.
    group: Group | None


@dataclass(frozen=True)
class Capture:
    graph: Graph
    #: Built from the graph's first outputs.
    results: Structure
    result_count: int
    #: For each of the outputs that follow, the place of the input whose new value it is.
    changed_inputs: dict[str, int]
    #: The weights and buffers that a run changes.
    changed_state: set[str]


def capture(recipe: Recipe, arguments: Arguments, *, is_first: bool) -> Capture:
    """Only a model's first capture gives warnings."""
    model, options, trained = recipe.model, recipe.options, recipe.trained or ()
    batching, state = Batching.of(options), model.state()
    shapes = [batching.micro_shape(name, shape) for name, _, shape in arguments.tensors]
    names = _distinct([name for name, _, _ in arguments.tensors], state)
    groups = replica_groups.groups_of(state, batching.replicas, options)
    layers = model.module.named_modules() if options._has_module_scopes else ()
    tracer = Tracer(
        is_training=recipe.trained is not None,
        has_poptorch_types=True,
        layer_names={id(layer): name for name, layer in layers},
        location_excludes=options._location_excludes,
    )
    tracer.builder.set_formulas(options._native(tracer.is_training))
    # The gradient of an input can be anchored.
    anchored = {name for name, _, _ in options._anchors.values()}

    with _ONE_AT_A_TIME, _without_dynamo(), model.in_modes(recipe.modes), restoring(model.module), tracer.tracing():
        olds = {name: tracer.state(name, tensor, is_trained=name in trained) for name, tensor in state.items()}
        inputs = [
            tracer.input(name, dtype, shape, varies=f"Gradient___{name}" in anchored)
            for name, (_, dtype, _), shape in zip(names, arguments.tensors, shapes, strict=True)
        ]
        # `unsqueeze_` and its kin give a tensor another alias.
        aliases = [tracer.alias_of(each) for each in inputs]
        input_values = [tracer.read(each) for each in inputs]
        args, kwargs = arguments.build(inputs)
        leaves = Leaves(merges_repeats=True)
        with (
            restoring_arguments([*args, *kwargs.values()]),
            warning_of_fixed_state(tracer, model.module) if is_first else nullcontext(),
            replica_groups.sliced(tracer, model.module, groups, options) if groups else nullcontext(),
            _placement.capturing(tracer, options),
        ):
            result = model.function(*args, **kwargs)
            results = leaves.describe("output", result)

        if tracer.is_training:
            with tracer.paused():
                tracer.flags.check(state, trained)
        _check_rebound(tracer, state)
        returned = {name: tracer.read(tensor) for name, tensor in zip(*_named(leaves), strict=True)}
        outputs = dict(returned)
        _ops.check_overlap(tracer, options, input_values, list(outputs.values()))
        changed_inputs = {}
        for at, (name, given, alias) in enumerate(zip(names, inputs, aliases, strict=True)):
            if (new := _new_input(tracer, name, given, alias)) is not None:
                outputs[f"new {name}"], changed_inputs[f"new {name}"] = new, at
        for name, value in outputs.items():
            # A constant would be returned once, and not for each micro-batch.
            tracer.builder.output(name, (value if value.varies else op("fork", value)).id)

        news = {name: new for name, tensor in state.items() if (new := tracer.new_value(tensor)) is not None}
        for name, new in news.items():
            tracer.builder.update(olds[name].id, new.id)
        losses = loss.candidates(tracer, result) if tracer.is_training else []
        if len(losses) == 1:
            tracer.builder.set_loss(loss.total(losses[0]).id)
            if is_first:
                loss.warn_of_later_arithmetic(tracer, losses[0], returned)

    if tracer.is_training:
        loss.check_count(len(losses))
    changed = {*trained, *news}
    check_unshared(state, changed, "make them one object, as in `a.weight = b.weight`, or clone one")
    return Capture(tracer.builder.finish(), results, len(leaves.found), changed_inputs, changed)


@contextmanager
def _without_dynamo() -> Iterator[None]:
    """Has what was given to `torch.compile` run as it is written, or Dynamo would trace the tracer."""
    with ExitStack() as stack:
        # Where Dynamo is already running, it refuses.
        with suppress(RuntimeError):
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _named(leaves: Leaves) -> tuple[list[str], list[torch.Tensor]]:
    return _distinct([leaf.name for leaf in leaves.found], ()), [leaf.tensor for leaf in leaves.found]


def _distinct(names: list[str], taken: Collection[str]) -> list[str]:
    """`names`, each with as many primes as make it unlike the others and those that are `taken`."""
    found: dict[str, None] = {}
    for name in names:
        while name in found or name in taken:
            name += "'"
        found[name] = None
    return list(found)


def _new_input(tracer: Tracer, name: str, tensor: torch.Tensor, first: Alias) -> Value | None:
    """What the caller's tensor is to hold after the call, if the model has changed it."""
    if not tracer.is_rebound(tensor):
        return None if first.storage.value is first.storage.first_value else first.storage.value
    if tracer.alias_of(tensor).layout[:2] != first.layout[:2]:
        raise Error(f"the `.data` of the input {name} is given another type or shape; assign the new tensor to a name")
    return tracer.read(tensor)


def _check_rebound(tracer: Tracer, state: dict[str, torch.Tensor]) -> None:
    """The next call starts with a separate copy of each."""
    owners: dict[Storage, str] = {}
    for name, tensor in state.items():
        other = owners.setdefault(tracer.alias_of(tensor).storage, name)
        if other != name:
            raise Error(f"`{other}` and `{name}` are made to share memory by setting `.data`; set it to a clone")
