"""How a call's inputs are cut into micro-batches."""

from dataclasses import dataclass

import torch

from ..enums import CommGroupType
from ..options import Options


@dataclass(frozen=True)
class Batching:
    iterations: int
    accumulation: int
    replicas: int
    #: How many replicas are given the same input.
    group_size: int
    has_consecutive_groups: bool

    @classmethod
    def of(cls, options: Options) -> "Batching":
        counts = options.device_iterations, options.Training.gradient_accumulation, options.replication_factor
        return cls(*counts, options.input_group_size, options.input_cgt != CommGroupType.Orthogonal)

    @property
    def steps(self) -> int:
        """The micro-batches of each replica."""
        return self.iterations * self.accumulation

    @property
    def groups(self) -> int:
        return self.replicas // self.group_size

    def micro_shape(self, name: str, shape: torch.Size) -> tuple[int, ...]:
        """What `forward` sees of the input `name`."""
        chunks, rows = self.steps * self.groups, shape[0] if shape else 1
        if rows % chunks:
            raise AssertionError(
                f"Invalid batch dimension: the input {name} has shape {list(shape)}, but its dimension 0 must be a "
                f"multiple of {chunks}: {self.iterations} device iterations times {self.accumulation} accumulated "
                f"micro-batches times {self.groups} replicas with inputs of their own"
            )
        return (rows // chunks, *shape[1:]) if shape else ()

    def as_input(self, results: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """Every micro-batch's new value of an input, less those of all but the first replica in each group."""
        if self.group_size == 1 or not results.numel():
            return results.reshape(shape)
        if self.has_consecutive_groups:
            return results.view(self.steps, self.groups, self.group_size, -1)[:, :, 0].reshape(shape)
        return results.view(self.steps, self.group_size, -1)[:, 0].reshape(shape)
