"""Checks of values on the GPU, each one launch that writes nothing unless it fails. See protocol.RaisesAlarms."""

from functools import cache

import torch
from torch import Tensor

from snakefuse.backends.triton.launcher import Launcher
from snakefuse.backends.triton.source import Signature

_BLOCKS, _WARPS = 256, 8
_TENSORS = {"unless_finite": ["values"], "unless_equal": ["memory", "places", "expected"]}
_ELEMENTS = {"unless_finite": 1024, "unless_equal": 512}  # of a block, at a time


def launch(kernel: str, tensors: tuple[Tensor, ...], flag: Tensor, bit: int) -> None:
    first = tensors[0]
    launcher = _launcher(kernel, first.device, first.dtype, first.data_ptr() % 16 == 0)
    launcher(*tensors, flag, tensors[-1].numel(), bit)


def source_of(kernel: str) -> str:
    signature, narrow = Signature(is_wide=True), "{}.to(tl.int32)"
    tensors = map(signature.tensor, (*_TENSORS[kernel], "flag"))
    arguments = [*tensors, signature.integer(0), narrow.format(signature.integer(0)), str(_ELEMENTS[kernel])]
    body = [f"alarm.{kernel}({', '.join(arguments)})"]
    return signature.module(f"fused_{kernel}", ["from snakefuse.backends.triton.device import alarm"], body)


@cache
def _launcher(kernel: str, device: torch.device, dtype: torch.dtype, is_aligned: bool) -> Launcher:
    """One for each dtype and alignment, as a Launcher needs."""
    return Launcher(source_of(kernel), _BLOCKS if device.type == "cuda" else 2, _WARPS, 1, device)
