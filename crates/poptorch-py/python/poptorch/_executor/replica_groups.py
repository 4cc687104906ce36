"""Parameters of which each group of replicas has its own slice.

Replicas take turns on one copy of the weights, so each is told its number by a hidden input, and picks its slice.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .._aten.value import constant, op, with_gradient_of
from .._capture.tracer import Tracer
from ..enums import CommGroupType, ReductionType, VariableRetrievalMode
from ..options import Options
from ..poptorch_core import Error
from .batching import Batching

_GROUPINGS: Any = WeakIdKeyDictionary()


def replicaGrouping(
    self: nn.Parameter, comm_group_type: CommGroupType, shards: int, variable_retrieval_mode: VariableRetrievalMode
) -> None:
    """Makes dimension 0 of this parameter index groups of `shards` replicas. Call it before the model is compiled."""
    if not isinstance(comm_group_type, CommGroupType) or not isinstance(variable_retrieval_mode, VariableRetrievalMode):
        raise AssertionError("replicaGrouping takes a CommGroupType, a number of replicas and a VariableRetrievalMode")
    if not isinstance(shards, int) or shards < 0:
        raise AssertionError(f"shards must be a number of replicas, not {shards!r}")
    _GROUPINGS[self] = comm_group_type, shards, variable_retrieval_mode


def install() -> None:
    """Gives parameters the method. It is on their class, so that no copy or pickle of one needs poptorch."""
    nn.Parameter.replicaGrouping = replicaGrouping  # type: ignore[attr-defined]


def groups_of(state: Mapping[str, torch.Tensor], batching: Batching) -> dict[str, list[int]]:
    """For each grouped parameter, the group of each replica."""
    grouped = {name: _groups(name, tensor, batching.replicas) for name, tensor in state.items() if tensor in _GROUPINGS}
    if grouped and batching.group_size > 1:
        raise Error("`replicaGrouping` cannot yet be used with `inputReplicaGrouping`; repeat the input instead")
    return grouped


def replica_numbers(batching: Batching) -> torch.Tensor:
    """The hidden input."""
    return torch.arange(batching.replicas, device="cpu").repeat(batching.steps)


@contextmanager
def sliced(
    tracer: Tracer, module: nn.Module, groups: Mapping[torch.Tensor, list[int]], input_name: str, options: Options
) -> Iterator[None]:
    """Declares the hidden input, and has `module` hold the replica's slice of each parameter in `groups`."""
    replica = tracer.read(tracer.input(input_name, torch.int64, [1]))
    is_mean = options.Training.accumulation_and_replication_reduction_type == ReductionType.Mean
    slices = {}
    for tensor, numbers in groups.items():
        whole = tracer.read(tensor)
        own = op("gather", whole, op("gather", constant(numbers), replica, axis=0), axis=0).squeeze(0)
        # The step divides by all the replicas, and a slice's mean is over those of its group.
        own = with_gradient_of(own, own * whole.shape[0]) if is_mean and own.varies else own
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


def _groups(name: str, tensor: torch.Tensor, replicas: int) -> list[int]:
    kind, shards, retrieval = _GROUPINGS[tensor]
    shards = {CommGroupType.All: replicas, CommGroupType.NoGrouping: 1}.get(kind, shards)
    if not shards or replicas % shards:
        raise Error(f"`{name}` is in groups of {shards} replicas, which does not divide the {replicas} that there are")
    count = replicas // shards
    if retrieval == VariableRetrievalMode.AllReplicas and shards > 1:
        raise Error(f"`{name}` has one slice for each group, not each replica; use VariableRetrievalMode.OnePerGroup")
    if tensor.shape[:1] != (count,):
        raise Error(
            f"`{name}` has shape {list(tensor.shape)}, but dimension 0 must index its {count} groups of replicas"
        )
    return [at % count if kind == CommGroupType.Orthogonal else at // shards for at in range(replicas)]
