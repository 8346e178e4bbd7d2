"""Code lookup: the sum of one table row for each codebook, as a residual vector quantiser decodes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from snakefuse.ir.operator import Operator, Reach
from snakefuse.ir.problem import Problem
from snakefuse.ir.types import Type, require

MAX_TABLE_BYTES = 2**27  # what WebGPU can bind. It also keeps the number of a row exact in fp32.
LARGEST_CODE = 2**20  # in either direction, that arithmetic in a graph may be given


class Book(NamedTuple):
    """One codebook. The code in `channel` must lie in [low, high), and then names the table's row `code + offset`."""

    channel: int
    low: int
    high: int
    offset: int


@dataclass(frozen=True)
class Lookup(Operator):
    """Its inputs are the codes, as whole numbers in fp32; the table, (channels, rows); and the Books, (4, count).

    A code out of range adds nothing. It is the runtime that reports it.
    """

    dtype: torch.dtype = torch.float32
    name = "lookup"

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        codes, table, books = inputs
        require(codes.dtype == torch.float32, "only fp32 holds every code")
        require(len(table.shape) == len(books.shape) == 2 and books.shape[0] == 4, "it needs a table and its books")
        return [Type(self.dtype, table.shape[0], codes.length)]

    def describe(self, inputs: Sequence[Type]) -> str:
        return f"lookup of {inputs[2].shape[1]} code(s)->{inputs[1].shape[0]}"

    def storing(self, dtype: torch.dtype) -> tuple["Lookup", torch.dtype]:
        return replace(self, dtype=dtype), torch.float32

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        table, (channels, low, high, offsets) = operands[0], operands[1][..., None]
        codes = x[:, channels.flatten().long()]
        is_valid = (codes >= low) & (codes < high)
        rows = torch.where(is_valid, codes + offsets, 0).long()
        total = x.new_zeros(len(x), x.shape[2], len(table))
        for book in range(rows.shape[1]):
            total += torch.where(is_valid[:, book, :, None], table.T[rows[:, book]], 0)
        return [total.mT.to(self.dtype)]

    def cost(self, problem: Problem) -> int:
        return super().cost(problem) * problem.operands[1].shape[1]

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        return [Reach()] * len(inputs)


def as_tensor(books: Sequence[Book], device: torch.device) -> Tensor:
    return torch.tensor(books, dtype=torch.float32, device=device).T


def books_in(tensor: Tensor) -> list[Book]:
    return [Book(*each) for each in tensor.T.long().tolist()]
