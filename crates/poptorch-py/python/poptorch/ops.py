"""What a model can use besides PyTorch's operators. All of it is also `poptorch.<name>`."""

from ._ops.control import cond, for_loop
from ._ops.foreign import CPU, custom_op
from ._ops.markers import (
    Attribute,
    NameScope,
    identity_loss,
    isRunningOnIpu,
    nop,
    recomputationCheckpoint,
    serializedMatMul,
    set_available_memory,
)
from ._ops.multi_conv import MultiConv
from ._ops.overlap import set_overlap_for_input, set_overlap_for_output
from ._ops.printing import ipu_print_tensor
from ._ops.searches import ctc_beam_search_decoder, fps, nearest
from ._ops.slicing import dynamic_slice, dynamic_update
from ._placement.blocks import BeginBlock, Block, BlockFunction, removeBlocks

__all__ = [
    "CPU",
    "Attribute",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "MultiConv",
    "NameScope",
    "cond",
    "ctc_beam_search_decoder",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "for_loop",
    "fps",
    "identity_loss",
    "ipu_print_tensor",
    "isRunningOnIpu",
    "nearest",
    "nop",
    "recomputationCheckpoint",
    "removeBlocks",
    "serializedMatMul",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
]
