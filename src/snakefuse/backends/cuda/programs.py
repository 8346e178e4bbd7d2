"""A program with the way to each of its tensors: all that a kernel has compiled in of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import torch

from snakefuse.backends.contraction import Contraction, View
from snakefuse.expr.program import Program
from snakefuse.forks import cached_property
from snakefuse.geometry import ceil_div


class Reader(Enum):
    """How a thread reaches a tensor. All but the first are types in kernels/access.cuh."""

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
    gate: "FusedProgram | None" = None  # which its one output goes through: see gates.py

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
        return self.gate.instructions // 2 if self.gate else self.program.instructions(self.per_element)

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


def fuse(program: Program, operands: Sequence[View], width: int, outputs: tuple[Access | None, ...]) -> FusedProgram:
    def access(view: View) -> Access:
        if view.row == 0:
            return Access(Reader.COLUMN_VALUE, view.dtype)
        return full_access(view, width) if view.column else Access(Reader.ROW_VALUE, view.dtype)

    without_values = replace(program, constants=(0.0,) * len(program.constants))
    return FusedProgram(without_values, tuple(map(access, operands)), outputs)


def fuse_epilogue(work: Contraction) -> FusedProgram:
    outputs = tuple(view and full_access(view, work.columns) for view in work.outputs)
    fused = fuse(work.epilogue, work.operands[work.prologue.operand_count :], work.columns, outputs)
    other_sum = View(0, 1, 0, torch.float32)
    return replace(fused, gate=fuse(work.gate, [other_sum], work.columns, outputs)) if work.gate else fused


def full_access(view: View, width: int) -> Access:
    is_vector = (
        view.has_aligned_rows and width % 8 == 0 and view.dtype in (torch.float16, torch.bfloat16, torch.float32)
    )
    return Access(Reader.ALIGNED if is_vector else Reader.STRIDED, view.dtype)
