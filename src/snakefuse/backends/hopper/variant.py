"""Which of the kernel's forms a layer needs. With a tile, this is all that is compiled in: no length is part of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import torch

from snakefuse.backends.contraction import Contraction, View
from snakefuse.expr.program import Program
from snakefuse.forks import cached_property
from snakefuse.geometry import ceil_div


class Weights(Enum):
    PACKED = "kPacked"
    BY_COLUMN = "kByColumn"  # an (N, K) matrix that TMA reads in place
    BY_CHANNEL = "kByChannel"  # a (K, N) one


class Reader(Enum):
    """How a thread reaches a tensor. All but the first are types in cuda/access.cuh."""

    COLUMN_VALUE = "load_column_value"
    ROW_VALUE = "RowValue"
    STRIDED = "Strided"
    ALIGNED = "Aligned"


class Access(NamedTuple):
    reader: Reader
    dtype: torch.dtype

    @property
    def registers(self) -> int:
        """Held for one octet between its load and its use."""
        words = ceil_div(self.dtype.itemsize, 4)
        return {Reader.ROW_VALUE: words, Reader.STRIDED: 8 * words, Reader.ALIGNED: 2 * self.dtype.itemsize}.get(
            self.reader, 0
        )


# Past this an epilogue is a loop over a thread's octets, which keeps compile time and registers in bounds.
_MAX_UNROLLED_INSTRUCTIONS = 32


@dataclass(frozen=True)
class FusedProgram:
    """A prologue or epilogue, with the way to each of its tensors. A sum's output is None."""

    program: Program
    operands: tuple[Access, ...]
    outputs: tuple[Access | None, ...]

    @cached_property
    def per_element(self) -> set[int]:
        """The nodes that differ from row to row. The rest are hoisted."""
        loads = (
            index
            for index, node in enumerate(self.program.nodes)
            if node.op == "load" and self.operands[node.slot].reader is not Reader.COLUMN_VALUE
        )
        return self.program.dependents([0, *loads])

    @cached_property
    def column_values(self) -> list[int]:
        """The hoisted nodes that the element loop reads. Constants it reads from the kernel's argument."""
        nodes = self.program.nodes
        read = {arg for index in self.per_element for arg in nodes[index].args}
        read.update(output.node for output in self.program.outputs)
        return sorted(index for index in read - self.per_element if nodes[index].op != "const")

    @cached_property
    def instructions(self) -> int:
        return self.program.instructions(self.per_element)

    @property
    def operand_registers(self) -> int:
        return sum(access.registers for access in self.operands)

    @property
    def is_unrolled(self) -> bool:
        return self.instructions <= _MAX_UNROLLED_INSTRUCTIONS and self.operand_registers <= 24

    @property
    def rows_in_flight(self) -> int:
        """How many octets ahead of their use operands are loaded, at the least."""
        return max(1, min(4, 16 // max(1, self.operand_registers))) if self.is_unrolled else 1

    @cached_property
    def registers(self) -> int:
        """What a thread needs beside its accumulators and its operands, estimated from ptxas's reports."""
        addresses = sum(
            10 if access and access.reader is Reader.STRIDED else 4
            for access in (*self.operands, *self.outputs)
            if not access or access.reader is not Reader.COLUMN_VALUE
        )
        sums = 8 * self.outputs.count(None)
        temporaries = 32 if self.instructions > 24 else 0
        stores = max(1, len(self.outputs) - self.outputs.count(None))
        return 27 + stores + 8 * len(self.column_values) + addresses + sums + temporaries


class Variant(NamedTuple):
    dtype: torch.dtype
    chunk: int  # channels in a stage
    weights: Weights
    gather: Access | None  # how producers read the input; None if TMA does
    stacks_chunks: bool  # see for_each_stage in cuda/params.cuh
    padding_mode: str
    prologue: FusedProgram
    epilogue: FusedProgram
    sums_over_rows: bool
    is_ragged: bool
    is_unit: bool  # the prologue runs between two products: see cuda/unit.cuh

    @property
    def epilogue_registers(self) -> int:
        """Accumulators from a weight that was not packed are first exchanged between lanes."""
        return self.epilogue.registers + (0 if self.weights is Weights.PACKED else 14) + 4 * self.is_ragged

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
    outputs = tuple(view and _full_access(view, work.columns) for view in work.outputs)
    return Variant(
        dtype=work.x.dtype,
        # 32 only where 64 would pad the channels by much
        chunk=32 if work.channels <= 288 and 0 < work.channels % 64 <= 32 else 64,
        weights=Weights.PACKED if weight_is_snapshot else _in_place(work),
        gather=None if fits_tma else _full_access(work.x, work.channels),
        stacks_chunks=fits_tma and work.taps == 1,
        padding_mode=work.spec.padding_mode,
        prologue=fuse(work.prologue, work.operands[:split], work.channels, ()),
        epilogue=fuse(work.epilogue, work.operands[split:], work.columns, outputs),
        sums_over_rows=work.is_convolution and None in outputs,
        is_ragged=work.is_ragged,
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


def fuse(program: Program, operands: Sequence[View], width: int, outputs: tuple[Access | None, ...]) -> FusedProgram:
    def access(view: View) -> Access:
        if view.row == 0:
            return Access(Reader.COLUMN_VALUE, view.dtype)
        return _full_access(view, width) if view.column else Access(Reader.ROW_VALUE, view.dtype)

    without_values = replace(program, constants=(0.0,) * len(program.constants))
    return FusedProgram(without_values, tuple(map(access, operands)), outputs)


def _full_access(view: View, width: int) -> Access:
    is_vector = (
        view.has_aligned_rows and width % 8 == 0 and view.dtype in (torch.float16, torch.bfloat16, torch.float32)
    )
    return Access(Reader.ALIGNED if is_vector else Reader.STRIDED, view.dtype)
