"""Each operator as a composition of torch operations: the definition, the fallback and the second derivative.

    contraction  conv1d, conv_transpose1d, matmul and linear
    pointwise    a program by itself
    padding, antialias, spectral, moments
    ragged       the same, where each item of a batch has its own length

Like the kernels, a composition works in fp32 and rounds each output once.
"""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch
from torch import Tensor


class AudioOperation(Hashable, Protocol):
    """An operator with no weight to pack, apart from its tensors."""

    @property
    def name(self) -> str: ...

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, in any layout. They may alias the arguments."""


def is_autocast_on(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(kind := device.type) and torch.is_autocast_enabled(kind)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if is_autocast_on(device) else nullcontext()
