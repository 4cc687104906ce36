"""Parameters of which each group of replicas has its own slice.

Replicas take turns on one copy of the weights, so each reads its own number, and picks its slice. They are
counted through all processes.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .._aten.value import Value, constant, op, with_gradient_of
from .._capture.tracer import Tracer
from ..enums import CommGroupType, ReductionType, VariableRetrievalMode
from ..options import Options
from ..poptorch_core import Error

_GROUPINGS: Any = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Slices:
    """How the replicas use one parameter."""

    #: For each replica, the slices that its gradient goes to. It reads the first.
    trained: list[list[int]]
    groups: int


def replicaGrouping(
    self: nn.Parameter, comm_group_type: CommGroupType, shards: int, variable_retrieval_mode: VariableRetrievalMode
) -> None:
    """Makes dimension 0 of this parameter index groups of `shards` replicas. Call it before the model is compiled.

    With `AllReplicas` it indexes the replicas themselves, and the slices of one group are and stay equal.
    """
    if not isinstance(comm_group_type, CommGroupType) or not isinstance(variable_retrieval_mode, VariableRetrievalMode):
        raise AssertionError("replicaGrouping takes a CommGroupType, a number of replicas and a VariableRetrievalMode")
    if not isinstance(shards, int) or shards < 0:
        raise AssertionError(f"shards must be a number of replicas, not {shards!r}")
    _GROUPINGS[self] = comm_group_type, shards, variable_retrieval_mode


def install() -> None:
    """Gives parameters the method. It is on their class, so that no copy or pickle of one needs poptorch."""
    nn.Parameter.replicaGrouping = replicaGrouping  # type: ignore[attr-defined]


def groups_of(state: Mapping[str, torch.Tensor], replicas: int, options: Options) -> dict[torch.Tensor, Slices]:
    """The grouped parameters, if each process has so many `replicas`."""
    replicas *= options.Distributed.numProcesses
    return {tensor: _slices(name, tensor, replicas) for name, tensor in state.items() if tensor in _GROUPINGS}


@contextmanager
def sliced(
    tracer: Tracer, module: nn.Module, groups: Mapping[torch.Tensor, Slices], options: Options
) -> Iterator[None]:
    """Has `module` hold the replica's slice of each parameter in `groups`."""
    replica = Value(tracer.builder.replica_number())
    if not tracer.is_training:
        # Only a session that trains knows of the other processes.
        replica += options.Distributed.processId * options.replication_factor
    is_mean = options.Training.accumulation_and_replication_reduction_type == ReductionType.Mean
    slices = {}
    for tensor, use in groups.items():
        members = op("gather", tracer.read(tensor), op("gather", constant(use.trained), replica, axis=0), axis=0)
        own = total = op("gather", members, constant(0), axis=0)
        for member in range(1, members.shape[0]):
            total = total + op("gather", members, constant(member), axis=0)
        # The step divides by all the replicas, and a slice's mean is over those of its group.
        own = with_gradient_of(own, total * (use.groups if is_mean else 1)) if own.varies else own
        slices[id(tensor)] = tracer.wrap(own)
        tracer.alias_of(slices[id(tensor)]).storage.refusal = "a parameter with `replicaGrouping` is changed in place"
    tables: list[dict[str, Any]] = [layer._parameters for layer in module.modules()]
    places = [(table, key, old) for table in tables for key, old in table.items() if id(old) in slices]
    try:
        for table, key, old in places:
            table[key] = slices[id(old)]
        yield
    finally:
        for table, key, old in places:
            table[key] = old


def _slices(name: str, tensor: torch.Tensor, replicas: int) -> Slices:
    kind, shards, retrieval = _GROUPINGS[tensor]
    shards = {CommGroupType.All: replicas, CommGroupType.NoGrouping: 1}.get(kind, shards)
    if not shards or replicas % shards:
        raise Error(f"`{name}` is in groups of {shards} replicas, which does not divide the {replicas} that there are")
    count, is_per_replica = replicas // shards, retrieval == VariableRetrievalMode.AllReplicas
    size, what = (replicas, "replicas") if is_per_replica else (count, "groups of replicas")
    if tensor.shape[:1] != (size,):
        raise Error(f"`{name}` has shape {list(tensor.shape)}, but dimension 0 must index its {size} {what}")
    groups = [at % count if kind == CommGroupType.Orthogonal else at // shards for at in range(replicas)]
    if not is_per_replica:
        return Slices([[group] for group in groups], count)
    members = [[at for at in range(replicas) if groups[at] == group] for group in groups]
    for at, (first, *_) in enumerate(members):
        if not torch.equal(tensor[at], tensor[first]):
            raise Error(f"replicas {first} and {at} share `{name}`, but its slices for them differ; make them equal")
    return Slices(members, count)
