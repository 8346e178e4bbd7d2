"""Which of the kernel's forms a layer needs. With a tile, this is all that is compiled in: no length is part of it."""

import math
from enum import Enum
from typing import NamedTuple

import torch

from snakefuse.backends.contraction import Contraction
from snakefuse.backends.cuda.programs import Access, FusedProgram, full_access, fuse, fuse_epilogue
from snakefuse.geometry import round_up


class Weights(Enum):
    PACKED = "kPacked"
    BY_COLUMN = "kByColumn"  # an (N, K) matrix that TMA reads in place
    BY_CHANNEL = "kByChannel"  # a (K, N) one


class Variant(NamedTuple):
    dtype: torch.dtype
    chunk: int  # channels in a stage
    used_channels: int  # of those: fewer if the only chunk ends in zeros
    weights: Weights
    gather: Access | None  # how producers read the input; None if TMA does
    stacks_chunks: bool  # see for_each_stage in kernels/params.cuh
    padding_mode: str
    prologue: FusedProgram
    epilogue: FusedProgram
    sums_over_rows: bool
    is_ragged: bool
    shares_tiles: bool  # between items, if the plan says so: see `shift` in kernels/params.cuh
    is_unit: bool  # the prologue runs between two products: see kernels/unit.cuh

    @property
    def epilogue_registers(self) -> int:
        """Accumulators from a weight that was not packed are first exchanged between lanes."""
        return (
            self.epilogue.registers
            + (0 if self.weights is Weights.PACKED else 14)
            + 4 * self.is_ragged
            + 10 * self.shares_tiles
        )

    @property
    def column_values(self) -> int:
        """How many the consumers keep in shared memory for each column."""
        return len(self.epilogue.column_values) + self.is_unit * len(self.prologue.column_values)

    def weight_box(self, columns: int) -> int:
        """The columns that one copy takes. A (K, N) matrix has them along its rows, which the swizzle limits."""
        return math.gcd(columns, 64) if self.weights is Weights.BY_CHANNEL else columns

    @property
    def producer_warpgroups(self) -> int:
        return 2 if self.gather else 1


def variant_of(work: Contraction, weight_is_snapshot: bool) -> Variant:
    split = work.prologue.operand_count
    fits_tma = (
        work.x.has_aligned_rows
        and (work.x.row > 0 or work.input_rows == 1)
        and (work.spec.groups == 1 or work.channels % 8 == 0)
        and (work.spec.stride == 1 or work.spec.transposed)
        and work.spec.padding_mode == "zeros"
        and (work.prologue.is_identity or work.is_unit)
    )
    chunk = 32 if work.channels <= 288 and 0 < work.channels % 64 <= 32 else 64  # 32 only where 64 would pad much
    return Variant(
        dtype=work.x.dtype,
        chunk=chunk,
        used_channels=min(chunk, round_up(work.channels, 16)),
        weights=Weights.PACKED if weight_is_snapshot else _in_place(work),
        gather=None if fits_tma else full_access(work.x, work.channels),
        stacks_chunks=fits_tma and work.taps == 1,
        padding_mode=work.spec.padding_mode,
        prologue=fuse(work.prologue, work.operands[:split], work.channels, ()),
        epilogue=fuse_epilogue(work),
        sums_over_rows=work.is_convolution and None in work.outputs,
        is_ragged=work.is_ragged,
        shares_tiles=work.is_step and fits_tma and work.are_items_alike,
        is_unit=work.is_unit,
    )


def _in_place(work: Contraction) -> Weights:
    """Packing a plain matrix on every call would cost a tenth of a large matmul."""
    weight = work.weight
    if (
        work.taps == work.spec.groups == 1
        and weight.dtype == work.x.dtype
        and weight.is_aligned
        and not weight.batch % 8
    ):
        if weight.channel == 1 and weight.column > 0 and weight.column % 8 == 0:
            return Weights.BY_COLUMN
        if weight.column == 1 and weight.channel > 0 and weight.channel % 8 == 0:
            return Weights.BY_CHANNEL
    return Weights.PACKED
