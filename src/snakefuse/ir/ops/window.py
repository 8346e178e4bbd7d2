"""Padding in a stream's step, where each item's signal starts and ends at rows of its own: see ir/step.py."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snakefuse.ir.length import ZERO, Length
from snakefuse.ir.operator import Operator
from snakefuse.ir.problem import Problem
from snakefuse.ir.types import Type, require

MODES = ("zeros", "reflect", "replicate")


@dataclass(frozen=True)
class Window(Operator):
    """Row r is row r + offset of x, which is padded past its edges as `mode` says. Past its own edges it is zero.

    Its inputs are x, x's edges and its own. A `shift` of 1 moves x's first edge to row 0. One of -1 reads an x that
    has been so moved, while the edges are still those from before.
    """

    rows: Length
    offset: int = 0
    mode: str = "zeros"
    value: float = 0.0
    shift: int = 0
    farthest: int = 0  # that any row moves
    capacity: int = 0  # of the rows, once it is fitted to a problem
    name = "window"

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, *edges = inputs
        require(self.mode in MODES and abs(self.shift) <= 1, "it has no such mode or shift")
        require(edges == [Type(torch.float32, 2)] * 2, "it needs x's edges and its own")
        return [x._replace(length=self.rows)]

    def fit(self, problem: Problem) -> Problem:
        return problem._replace(operation=replace(self, rows=ZERO, capacity=problem.shape[2]))

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        (first, end), (own_first, own_end) = (each.long().unbind(1) for each in operands)
        rows = torch.arange(self.capacity, device=x.device)
        places = rows + self.offset + first * (self.shift > 0)
        is_padding = (places < first) | (places >= end)
        if self.mode == "reflect":
            places = end - 1 - (end - 1 - first - (places - first).abs()).abs()
        places = (places.clamp(first, end - 1) - first * (self.shift < 0)).clamp(0, x.shape[2] - 1)
        y = x.mT[torch.arange(len(x), device=x.device)[:, None], places]
        if self.mode == "zeros":
            y.masked_fill_(is_padding[..., None], self.value)
        return [y.masked_fill_(((rows < own_first) | (rows >= own_end))[..., None], 0).mT]

    def compose_ragged(self, x: Tensor, operands: Sequence[Tensor], ends: Tensor, output_ends: Tensor) -> list[Tensor]:
        return self.compose(x, operands)  # its own edges lie within its length
