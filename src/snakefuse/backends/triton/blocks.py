"""Which contraction a layer takes, and in what blocks. No length is consulted, so none causes a compile."""

from typing import NamedTuple

import torch

from snakefuse.backends.contraction import Contraction
from snakefuse.geometry import round_up


class Target(NamedTuple):
    """What matters about a GPU."""

    shared_bytes: int
    is_nvidia: bool  # has TF32, and PTX's fast sine
    warp_size: int = 32  # 64 on AMD's CDNA cards, and 32 on its RDNA ones
    can_overlap_launches: bool = False  # from compute capability 9 on

    @property
    def is_rdna(self) -> bool:
        return not self.is_nvidia and self.warp_size == 32


class Blocks(NamedTuple):
    contraction: str  # a function in device/conv.py
    rows: int
    columns: int
    channels: int
    warps: int = 4
    stages: int = 1


def choose_blocks(work: Contraction, target: Target, uses_tf32: bool) -> Blocks:
    is_channels_last = work.x.column == 1
    if work.is_depthwise:
        columns = cover(work.columns * work.spec.groups, 64 if is_channels_last else 8)
        # More rows to a thread share its weights and column values among more samples.
        is_light = work.x.has_aligned_rows and work.prologue.is_identity and _instructions(work) <= 24
        return Blocks("depthwise", min(512, (4096 if is_light else 2048) // columns), columns, 1)
    if work.is_narrow:
        channels = cover(work.channels, 256 if is_channels_last else 64)
        return Blocks("narrow", 2048 // channels, 1, channels)

    # A ragged problem has one row only if it has no time axis.
    if work.is_ragged and work.input_rows == work.output_rows == 1 and not (uses_tf32 or work.has_short_items):
        channels = cover(work.channels, 256)
        return Blocks("one_row", 1, cover(work.columns, min(64, 4096 // channels)), channels)

    if work.x.dtype == torch.float32 and not uses_tf32:
        return Blocks("dense", 64, least_padding(work.columns, (64, 32, 16)), 16, stages=2)
    columns = least_padding(work.columns, (128, 64, 32, 16))
    channels = least_padding(work.channels, (64, 32, 16) if work.x.dtype.itemsize == 2 else (32, 16))
    if target.is_rdna:  # each half of a wave holds both whole operands of a matrix instruction, so larger blocks spill
        return Blocks("dense", 64, min(columns, 64), min(channels, 32), warps=8, stages=2)
    if work.has_short_items:  # there are few rows in all, so only small blocks fill the GPU
        return Blocks("dense", 64, min(columns, 32), channels, stages=4)
    # Triton spreads an epilogue over all of a thread's elements at once, so a long one spills unless they are few.
    if _instructions(work) > (32 if None in work.outputs else 64):
        return Blocks("dense", 64, min(columns, 64), channels, warps=8, stages=3)
    if not (work.x.has_aligned_rows and work.prologue.is_identity):
        return Blocks("dense", 128, columns, channels, warps=8, stages=2)  # x passes through registers
    # Leave room for a second or third block on the SM, whose main loop hides this one's epilogue.
    warps, share = (4, 72 * 1024) if columns <= 64 else (8, 96 * 1024)
    stages = min(target.shared_bytes, share) // ((128 + columns) * channels * work.x.dtype.itemsize)
    return Blocks("dense", 128, columns, channels, warps, min(4, stages))


def _instructions(work: Contraction) -> int:
    return work.epilogue.instructions(work.epilogue.dependents([0]))


def cover(size: int, limit: int) -> int:
    """The smallest power of two that holds `size`, up to `limit`."""
    return min(limit, 1 << (size - 1).bit_length())


def least_padding(size: int, choices: tuple[int, ...]) -> int:
    """The largest block that pads `size` by at most an eighth more than the smallest does."""
    return next(block for block in choices if round_up(size, block) <= 1.125 * round_up(size, choices[-1]))
