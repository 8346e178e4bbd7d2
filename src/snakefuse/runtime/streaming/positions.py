"""Works out what the step's kernels need to know of each row, on the device: its lengths, edges and ring cursors."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from snakefuse.ir.length import Length
from snakefuse.passes.streaming import CURSORS, EDGES, StepGraph
from snakefuse.runtime.streaming.plan import StreamPlan


class Positions:
    """Its constants have one row for each length, pair of edges or cursor, so they broadcast over the streams."""

    def __init__(self, plan: StreamPlan, step: StepGraph, lengths: Sequence[Length]) -> None:
        """`lengths` are the rows of the table that the kernels read."""
        timing, device = plan.timing, plan.model.arguments.device

        def columns(rows: Iterable[Sequence[int]]) -> Sequence[Tensor]:
            return torch.tensor([*rows], dtype=torch.int64, device=device).t()[..., None].unbind()

        self._quantum = timing.quantum
        self._lengths = columns((each.slope, each.at(0)) for each in lengths)
        self._cut = columns((row, each.edges) for row, each in enumerate(lengths) if each.edges is not None)
        self._edges = columns((first, length.slope, length.at(0)) for _, (first, length) in step.edges)
        self._cursors = columns(
            (each.window.first, each.window.length.slope, each.size, each.block) for each in step.cursors
        )

        # A signal's length is its rate for each whole quantum, and then so many rows for the frames left over.
        signals = [plan.timeline.length, *(each.signal for each in step.edges)]
        rests = {each: [each.at(frames) for frames in range(timing.quantum)] for each in set(signals)}
        self._rests = torch.tensor([rests[each] for each in signals], device=device)
        (self._rates,) = columns([timing.rate(each)] for each in signals)
        self._unplanned = torch.tensor(plan.unplanned, dtype=torch.int64, device=device)

    def is_unplanned(self, frames: Tensor) -> Tensor:
        return (frames[:, None] == self._unplanned).any(1)

    def ends(self, frames: Tensor) -> Tensor:
        """Of streams with so many frames in all: the output's length, and then that of each pair of edges' signal."""
        return torch.addcmul(self._rests[:, frames % self._quantum], self._rates, frames // self._quantum)

    def tables(
        self, position: Tensor, quanta: Tensor, ends: Tensor | None, slots: Tensor, clock: Tensor
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """The table of lengths, and the step's own inputs by port, for rows that go so many quanta on from a position.

        `ends` are given in a flush. `clock` counts the quanta that each slot's rings have ever been given.
        """
        slopes, offsets = self._lengths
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
