"""Padding of the last axis, and its gradient."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Pad:
    """A negative amount crops, once the other side is padded. `mode` is one of geometry.PADDING_MODES."""

    left: int
    right: int
    mode: str
    value: float = 0.0
    name = "pad1d"

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        return [self.apply(x)]

    def apply(self, x: Tensor) -> Tensor:
        left, right = torch.sym_max(self.left, 0), torch.sym_max(self.right, 0)
        if self.mode == "zeros":
            padded = F.pad(x, (left, right), value=self.value)
        else:
            # torch wants a channel axis for these.
            rows = x if x.dim() == 3 and x.shape[1] else x.reshape(math.prod(x.shape[:-1]), 1, x.shape[-1])
            padded = F.pad(rows, (left, right), self.mode).reshape(*x.shape[:-1], x.shape[-1] + left + right)
        return padded.narrow(-1, left - self.left, x.shape[-1] + self.left + self.right)

    def adjoint(self, gradient: Tensor) -> Tensor:
        """x's gradient: each padded sample's goes to the sample that it copies. It keeps the layout."""
        left, right = torch.sym_max(self.left, 0), torch.sym_max(self.right, 0)
        if self.left < 0 or self.right < 0:
            gradient = F.pad(gradient, (left - self.left, right - self.right))
        length = gradient.shape[-1] - left - right
        before, inner, after = torch.split(gradient, [left, length, right], -1)
        if self.mode == "zeros":
            return inner
        if self.mode == "replicate":
            margins = [(0, before.sum(-1, keepdim=True)), (length - 1, after.sum(-1, keepdim=True))]
        elif self.mode == "reflect":
            margins = [(1, before.flip(-1)), (length - 1 - right, after.flip(-1))]
        else:
            margins = [(length - left, before), (0, after)]
        inner = inner.clone()
        for start, margin in margins:
            inner.narrow(-1, start, margin.shape[-1]).add_(margin)
        return inner
