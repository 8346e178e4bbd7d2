"""Fused steps over buffers: what a back end is asked to run, at no length in particular."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from snakefuse.frontends.torch.length import Length
from snakefuse.reference import AudioOperation
from snakefuse.reference.contraction import Operation


@dataclass(frozen=True, eq=False)
class Buffer:
    channels: int
    length: Length
    dtype: torch.dtype
    history: int = 0  # its first rows, which a stream carries over from the last rows of the call before


class Window(NamedTuple):
    """Some of a buffer's channels, and in a stream some of its rows."""

    buffer: Buffer
    start: int
    channels: int
    length: Length
    row: int = 0


# A Length stands for each item's, as a number.
Operand: TypeAlias = Window | Tensor | Length


class Step(NamedTuple):
    """How far a convolution or a pad goes on the right follows from the buffers, whatever its operation says."""

    operation: Operation | AudioOperation
    x: Window  # a pointwise step broadcasts it
    operands: list[Operand]
    outputs: list[Window]
    length: Length  # of the outputs, before any sum
    description: str
    weight: Tensor | None = None
    bias: Tensor | None = None
    reach: int = 0  # how far past x's end it reads zeros
    is_exact: bool = True  # no TF32
    second_weight: Tensor | None = None  # makes it a unit: see backends.protocol.FusesUnits

    @property
    def windows(self) -> list[Window]:
        return [self.x, *(each for each in self.operands if isinstance(each, Window)), *self.outputs]
