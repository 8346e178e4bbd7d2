"""What the operators' torch compositions share. Only on the CPU are lengths read, so a CUDA graph can hold it all."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def is_autocast_on(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(kind := device.type) and torch.is_autocast_enabled(kind)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if is_autocast_on(device) else nullcontext()


def zero_tails(x: Tensor, ends: Tensor) -> Tensor:
    """x is (B, C, T), and `ends` has each item's length."""
    if has_no_tails(x, ends):
        return x
    return x.masked_fill(torch.arange(x.shape[2], device=x.device) >= ends[:, None, None], 0)


def has_no_tails(x: Tensor, ends: Tensor) -> bool:
    """Whether every item is known to fill x."""
    return ends.is_cpu and min(ends.tolist()) == x.shape[2]
