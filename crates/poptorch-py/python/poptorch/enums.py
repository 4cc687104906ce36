"""The choices that options and ops take. Names and numbers are PopTorch's."""

import enum

__all__ = [
    "AutoStage",
    "CommGroupType",
    "ConnectionType",
    "DataLoaderMode",
    "HalfFloatCastingBehavior",
    "Liveness",
    "MatMulSerializationMode",
    "MeanReductionStrategy",
    "MultiConvPlanType",
    "OutputMode",
    "OverlapMode",
    "ReductionType",
    "SharingStrategy",
    "SyncPattern",
    "VariableRetrievalMode",
]


class OutputMode(enum.IntEnum):
    """Which micro-batches' results a call returns."""

    Final = 0
    """The last one of each replica."""
    EveryN = 1
    """One in every `output_return_period`."""
    All = 2
    """Every one."""
    Sum = 3
    """Their sum, for each replica."""
    Default = 4
    """`Final` in training and `All` in inference."""


class ReductionType(enum.IntEnum):
    """How several values become one."""

    Sum = 0
    Mean = 1
    NoReduction = 2


class MeanReductionStrategy(enum.IntEnum):
    """When the gradients of micro-batches are divided by their number."""

    Running = 0
    """As each arrives, so that the accumulator always holds a mean and stays small."""
    Post = 1
    """Once, after they have been summed."""
    PostAndLoss = 2
    """An old form that gives the same mean as `Post`."""


class DataLoaderMode(enum.IntEnum):
    """Where a `DataLoader` prepares its batches."""

    Sync = 0
    """In the caller's process, as torch's loader does."""
    Async = 1
    """In a process that runs ahead of the caller."""
    AsyncRebatched = 2
    """Likewise, joining the workers' smaller batches there."""


class SharingStrategy(enum.IntEnum):
    """How a dataset reaches the process that reads ahead."""

    SharedMemory = 0
    """Pickled for a new interpreter, with its tensors in shared memory."""
    FileSystem = 1
    """Through a temporary file."""
    Fork = 2
    """By forking the caller."""
    ForkServer = 3
    """Pickled for a fork of a clean server process."""


class ConnectionType(enum.IntEnum):
    """When a model takes hold of its device."""

    Always = 0
    """Before it compiles."""
    OnDemand = 1
    """When it first runs."""
    Never = 2
    """Not at all: it compiles, and cannot run."""


class SyncPattern(enum.IntEnum):
    """Which IPUs wait for each other at an exchange with the host."""

    Full = 0
    """All of them."""
    SinglePipeline = 1
    """None: each stage of a pipeline goes at its own pace."""
    ReplicaAndLadder = 2
    """Only those that hold the same stage in different replicas."""


class AutoStage(enum.IntEnum):
    """How blocks are given stages when a strategy lists none."""

    SameAsIpu = 0
    """A block's stage is the number of its IPU."""
    AutoIncrement = 1
    """Each new block begins the next stage."""


class Liveness(enum.IntEnum):
    """When tensors leave the chip in phased execution."""

    AlwaysLive = 0
    """Never."""
    OffChipAfterFwd = 1
    """Between the forward and the backward pass."""
    OffChipAfterFwdNoOverlap = 2
    """Likewise, with no loading while the last phase is stored."""
    OffChipAfterEachPhase = 3
    """Between any two phases."""


class MultiConvPlanType(enum.IntEnum):
    """Whether the convolutions of a `MultiConv` share the tiles or take turns on them."""

    Parallel = 0
    Serial = 1


class CommGroupType(enum.IntEnum):
    """How replicas are divided into groups."""

    All = 0
    """One group holds them all."""
    Consecutive = 1
    """Neighbours form a group: (0, 1), (2, 3)."""
    Orthogonal = 2
    """A group's members are as far apart as there are groups: (0, 2), (1, 3)."""
    NoGrouping = 3
    """Each is a group of its own."""


class VariableRetrievalMode(enum.IntEnum):
    """Whose values of a grouped parameter the host receives."""

    OnePerGroup = 0
    AllReplicas = 2


class HalfFloatCastingBehavior(enum.IntEnum):
    """Kept for old scripts. Mixed operands always promote to float32."""

    FloatDowncastToHalf = 0
    HalfUpcastToFloat = 1
    Default = 2


class MatMulSerializationMode(enum.Enum):
    """Which of m, n and p is cut into pieces, in the product of an m x n and an n x p matrix."""

    InputChannels = "input_channels"
    ReducingDim = "reducing_dim"
    OutputChannels = "output_channels"
    Disabled = "none"


class OverlapMode(enum.Enum):
    """The loop within which a tensor's transfer may overlap with computation."""

    NoOverlap = "no_overlap"
    OverlapAccumulationLoop = "overlap_accumulation_loop"
    OverlapDeviceIterationLoop = "overlap_device_iteration_loop"
