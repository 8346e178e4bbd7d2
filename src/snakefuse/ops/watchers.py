"""Whether anything in torch might look at a call, so that it has to go through its torch.library op."""

import sys
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_watched() -> bool:
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or profiler._is_profiler_enabled
        or is_transformed()
    )


def is_transformed() -> bool:
    """Under torch.func or forward-mode gradients, where a custom op would drop tangents without a word."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def why_composed() -> str:
    """Why a call must be written out in torch's own operators, if it must."""
    if is_exporting_to_onnx():
        return "ONNX has only the standard operators"
    is_needed = not torch.compiler.is_compiling() and is_transformed()
    return "torch.func and forward-mode gradients need the torch composition" if is_needed else ""


def are_plain(tensors: Iterable[Tensor | None]) -> bool:
    """Whether their memory holds their values."""
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN_TYPES or tensor.is_meta or tensor.is_neg() or tensor.is_conj()
        ):
            return False
    return True


def are_tracked(tensors: Iterable[Tensor | None]) -> bool:
    """Whether autograd has to hear of a call on these."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False
