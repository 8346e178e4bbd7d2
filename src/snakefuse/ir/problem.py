"""One operator on tensors of known sizes. It is metadata only, so a kernel can be planned with no device."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from snakefuse.ir.operator import Operator


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_aligned: bool = True  # starts on a 16-byte boundary

    @staticmethod
    def of(tensor: Tensor) -> "TensorInfo":
        return TensorInfo(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.data_ptr() % 16 == 0)

    def broadcast_strides(self, rank: int) -> tuple[int, ...]:
        """0 along an axis that is missing or has one entry."""
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True))
        return (0,) * (rank - len(strides)) + strides

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


class Problem(NamedTuple):
    """A call of an operator, or a node of a graph at one size. Its inputs are x, the weights and then the operands."""

    operation: "Operator"
    device: torch.device
    x: TensorInfo
    operands: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    shape: tuple[int, ...]  # that its program runs over, before any sum
    weights: tuple[TensorInfo, ...] = ()  # which a kernel may pack
    weight_is_snapshot: bool = False  # they never change, so they are packed only once
    allows_tf32: bool = False
    is_ragged: bool = False  # each item has its own length: see `Ragged` in backends/protocol.py
    is_step: bool = False  # of streams, whose items may have only a few rows each
    spare_rows: int = 0  # of its shape, that no call will fill
    allows_partial_sums: bool = False  # a sum may come with one more, last axis, which the caller sums over

    @property
    def is_empty(self) -> bool:
        return 0 in (*self.x.shape, *self.shape) or all(0 in each.shape for each in self.outputs)
