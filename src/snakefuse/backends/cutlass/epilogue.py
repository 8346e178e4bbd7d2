"""An epilogue in CUTLASS's terms. D is (M, N, L), and is the program's first output."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch

from snakefuse.expr.program import Program

TYPES = {
    torch.float16: "cutlass::half_t",
    torch.bfloat16: "cutlass::bfloat16_t",
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "uint8_t",  # CUTLASS packs arrays of bool into bits, and torch does not
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
}


class Access(Enum):
    """The kinds of tensor in evt.hpp."""

    SCALAR = "ScalarBroadcast"
    ROW = "RowBroadcast"
    COLUMN = "ColBroadcast"
    LOAD = "AuxLoad"
    STORE = "AuxStore"

    @staticmethod
    def to_read(rows: int, columns: int) -> "Access":
        if rows == 1:
            return Access.SCALAR if columns == 1 else Access.ROW
        return Access.COLUMN if columns == 1 else Access.LOAD


class Field(NamedTuple):
    """A tensor in the argument struct. `slots` are the program's operands that read it."""

    name: str
    dtype: torch.dtype
    access: Access
    slots: tuple[int, ...] = ()


@dataclass(frozen=True)
class Epilogue:
    """`dtype` is that of an output with no cast."""

    name: str
    program: Program
    dtype: torch.dtype
    loads: tuple[Field, ...]

    def __post_init__(self) -> None:
        for index, output in enumerate(self.program.outputs):
            if output.is_sum:
                raise ValueError(
                    f"output {index} of the epilogue is a sum, and only pointwise outputs can be exported: "
                    "return the terms, and add them up outside the kernel"
                )
        if self.output_dtypes[0] == torch.int16:
            raise ValueError(
                "the epilogue's first output is D, which CUTLASS cannot store as torch.int16: "
                "cast it to torch.int32, or return it after another output"
            )

    @property
    def output_dtypes(self) -> list[torch.dtype]:
        return [output.dtype or self.dtype for output in self.program.outputs]

    @property
    def stores(self) -> list[Field]:
        """The outputs after D."""
        return [Field(f"output{index}", dtype, Access.STORE) for index, dtype in enumerate(self.output_dtypes) if index]
