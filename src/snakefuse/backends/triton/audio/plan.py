"""What a planner returns. Planning needs no device."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from snakefuse.ir.problem import TensorInfo


class Buffer(NamedTuple):
    """What a kernel writes. Partial sums lie along `summed_axis`; atomics would not give the same bits on every run."""

    info: TensorInfo
    summed_axis: int | None = None


class AudioPlan(NamedTuple):
    """One launch. The entry point takes x, the operands, the buffers and then `scalars`.

    A ragged problem's lengths, the outputs' and then x's, come before the scalars.
    """

    text: str
    grid: int
    scalars: list[float]
    buffers: list[Buffer]
    warps: int = 4
    registers: int | None = None  # the most that a thread may take

    @property
    def tiling(self) -> str:
        return f"{self.grid} blocks of {self.warps} warps"


def needs_64_bits(tensors: Iterable[TensorInfo]) -> bool:
    """Whether an index or an offset may pass 2³¹. Those that a mask hides may wrap around."""
    largest = 0
    for shape, strides, *_ in tensors:
        reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        largest = max(largest, reach, math.prod(shape))
    return largest >= 2**31 - 2**24
