"""Works out what the step's kernels need to know of each row, on the device: its lengths, edges and ring cursors."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from snakefuse.ir.length import Length
from snakefuse.passes.streaming import CURSORS, EDGES, StepGraph
from snakefuse.runtime.streaming.plan import StreamPlan


class Rules(NamedTuple):
    """Each has a row for each length, pair of edges, cursor or signal."""

    lengths: Tensor  # its slope and its offset, and the edges that it is cut to or -1
    edges: Tensor  # the window's first row, its rate, and its rows beyond that
    cursors: Tensor  # the window's first row, its rate, the ring's size and the block
    ends: Tensor
    unplanned: Tensor


class Positions:
    def __init__(self, plan: StreamPlan, step: StepGraph, lengths: Sequence[Length]) -> None:
        """`lengths` are the rows of the table that the kernels read."""
        timing, device = plan.timing, plan.model.arguments.device

        def table(rows: Iterable[Sequence[int]]) -> Tensor:
            return torch.tensor([*rows], dtype=torch.int64, device=device)

        # A signal's length is its rate for each whole quantum, and then so many rows for the frames left over.
        signals = [plan.timeline.length, *(each.signal for each in step.edges)]
        ends = {each: [timing.rate(each), *map(each.at, range(timing.quantum))] for each in set(signals)}
        self.rules = rules = Rules(
            table((each.slope, each.at(0), -1 if each.edges is None else each.edges) for each in lengths),
            table((first, length.slope, length.at(0)) for _, (first, length) in step.edges),
            table((each.window.first, each.window.length.slope, each.size, each.block) for each in step.cursors),
            table(ends[each] for each in signals),
            torch.tensor(plan.unplanned, dtype=torch.int64, device=device),
        )
        cut = table((row, each.edges) for row, each in enumerate(lengths) if each.edges is not None)
        self._lengths, self._edges, self._cursors, self._cut = (
            each.t()[..., None].unbind() for each in (*rules[:3], cut)
        )
        self._quantum, self._rates, self._rests = timing.quantum, rules.ends[:, :1], rules.ends[:, 1:]

    def is_unplanned(self, frames: Tensor) -> Tensor:
        return (frames[:, None] == self.rules.unplanned).any(1)

    def ends(self, frames: Tensor) -> Tensor:
        """Of streams with so many frames in all: the output's length, and then that of each pair of edges' signal."""
        return torch.addcmul(self._rests[:, frames % self._quantum], self._rates, frames // self._quantum)

    def tables(
        self, position: Tensor, quanta: Tensor, ends: Tensor | None, slots: Tensor, clock: Tensor
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The table of lengths, and the step's own inputs by port, for rows that go so many quanta on from a position.

        `ends` are given in a flush. `clock` counts the quanta that each slot's rings have ever been given.
        """
        slopes, offsets, _ = self._lengths
        lengths, inputs = torch.addcmul(offsets, slopes, quanta), {}
        if self._edges:
            first_rows, rates, extra_rows = self._edges
            origin, rows = torch.addcmul(first_rows, rates, position), torch.addcmul(extra_rows, rates, quanta)
            first = origin.neg().clamp_(min=0).minimum(rows)
            end = rows if ends is None else (ends[1:] - origin).clamp(first, rows)
            inside = end - first
            inputs[EDGES] = _port(first, end, torch.zeros_like(first), inside)
            if self._cut:
                rows, edges = (each[:, 0] for each in self._cut)
                lengths[rows] = inside[edges].clamp_(min=1)  # a kernel that repeats its last row needs one
        if self._cursors:
            first_rows, rates, sizes, blocks = self._cursors
            in_block = torch.addcmul(first_rows, rates, position) % blocks
            inputs[CURSORS] = _port(*torch.broadcast_tensors(slots, rates * clock % sizes, sizes, in_block))
        return lengths, inputs


def _port(*channels: Tensor) -> Tensor:
    """Four (entries, streams) as (streams, 4 × entries, 1)."""
    return torch.stack([each.T for each in channels], 2).view(channels[0].shape[1], -1, 1)
