"""Which of torch's operators a CUDA graph can hold.

A failed capture can leave torch's generator unusable, so this admits only operators that just launch kernels. It leaves
out cuFFT's, since torch may free a plan that a graph still uses, and cuBLAS's, which would take another workspace.
"""

from typing import Any

import torch
from torch import Tensor

from snakefuse.frontends.torch.trace import leaves, tensors_in

_KERNELS = {"clone", "copy_", "_to_copy", "_unsafe_view", "cat", "stack", "flip", "roll", "repeat", "cumsum"}
_KERNELS |= {"empty", "empty_like", "zeros", "zeros_like", "ones", "ones_like", "full", "full_like", "scalar_tensor"}
_KERNELS |= {"arange", "fill_", "zero_", "rand", "rand_like", "randn", "randn_like"}
_KERNELS |= {"upsample_nearest1d", "upsample_linear1d", "constant_pad_nd", "reflection_pad1d", "replication_pad1d"}


def is_replayable(operator: Any, arguments: Any, result: Any, device: torch.device) -> bool:
    name, given = operator.overloadpacket.__name__, leaves(arguments)
    if not (name in _KERNELS or operator.is_view or torch.Tag.pointwise in operator.tags):
        return False
    if not isinstance(result, Tensor) or any(isinstance(each, torch.Generator) for each in given):
        return False
    if operator.is_view and all(each.dim() == 0 and each.is_cpu for each in tensors_in([result, *given])):
        return True  # a number, on its way to `fill_`
    if name == "lift_fresh":  # `torch.tensor` has copied it from the host
        return False
    # Anything else from the host's memory would be copied from there at each replay.
    tensors = [result] if name == "fill_" else tensors_in([result, *given])
    return all(each.device == device for each in tensors)
