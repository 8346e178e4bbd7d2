"""The memory of so many slots, and one stream's share of it as a dict of tensors."""

from collections.abc import Callable, Mapping
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from snakefuse.ir.length import ONE
from snakefuse.passes.memory import StatePart
from snakefuse.passes.streaming import StepGraph
from snakefuse.runtime.streaming.plan import StreamPlan


class Counters(NamedTuple):
    """The columns of `State.counters`."""

    is_open: Tensor
    frames: Tensor  # that the stream has been given
    seed: Tensor
    has_nan: Tensor  # from its input, and so not from an overflow
    clock: Tensor  # the quanta that the slot's rings have been given, by all its streams


_SAVED_COUNTERS = ("frames", "seed", "has_nan")


class State:
    """Each table has a row for each slot, then `spare`, which takes what is dropped, and `blank`, which stays zero."""

    def __init__(self, plan: StreamPlan, step: StepGraph, parts: list[StatePart], count: int) -> None:
        device, self._timeline, self._parts = plan.model.arguments.device, plan.timeline, parts
        self.count, self.spare, self.blank = count, count, count + 1

        def table(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(count + 2, *shape, dtype=dtype, device=device)

        self.counters = table(len(Counters._fields))
        self.histories = table(sum(each.bytes for each in parts) // 8)
        # The frames that wait for their quantum to fill, and the arguments with no time axis, which a flush needs.
        rows = {port: 1 if port.length == ONE else port.length.at(plan.timeline.held_frames) for port in plan.inputs}
        self.held = {port.index: table(port.channels, rows[port], dtype=torch.float32) for port in rows if rows[port]}
        self._rings = {key: (step.graph.weights[key].mT, cursor) for key, cursor in step.rings.items()}
        self._runs = _runs_of(parts, device)

    @property
    def bytes_per_slot(self) -> int:
        return sum(each[0].nbytes for each in self._tables(with_rings=True))

    def sums(self, histories: Tensor) -> list[Tensor]:
        """Of each row of packed histories, for each dtype. They are finite if all its numbers are."""
        runs = ((histories[:, words].view(dtype), is_used) for words, dtype, is_used in self._runs)
        return [
            (run if is_used is None else run.where(is_used, 0)).sum(1, dtype=torch.float32) for run, is_used in runs
        ]

    def open(self, slots: Tensor, seeds: Tensor) -> None:
        """With no frames yet."""
        for table in self._tables(with_rings=False):
            table.index_fill_(0, slots, 0)
        counters = Counters(*self.counters.T)
        counters.is_open.index_fill_(0, slots, 1)
        counters.seed.index_copy_(0, slots, seeds.to(slots.device))

    def copy_of(self, slots: Tensor, with_rings: bool) -> Callable[["State"], None]:
        """What to call to put these slots back, here or in a larger state. A ring outlasts one step by itself."""
        rows = [each[slots] for each in self._tables(with_rings)]

        def put_back(state: State) -> None:
            for table, its_rows in zip(state._tables(with_rings), rows, strict=True):
                table.index_copy_(0, slots, its_rows)

        return put_back

    def take_over(self, smaller: "State") -> None:
        for ours, theirs in zip(self._tables(True), smaller._tables(True), strict=True):
            ours[: smaller.count] = theirs[: smaller.count]

    def save(self, slot: int) -> dict[str, Tensor]:
        saved = {name: each.clone(memory_format=torch.contiguous_format) for name, each in self._views(slot).items()}
        for key, (ring, rows, unused) in self._ring_rows(slot).items():
            saved[key] = ring[rows]
            saved[key][:unused] = 0  # which were another stream's
        return saved

    def shapes(self) -> dict[str, torch.Size]:
        """Of what `save` returns."""
        rings = {key: torch.Size([cursor.kept, ring.shape[2]]) for key, (ring, cursor) in self._rings.items()}
        return {name: each.shape for name, each in self._views(0).items()} | rings

    def restore(self, slot: int, saved: Mapping[str, Tensor]) -> None:
        for name, view in self._views(slot).items():
            view.copy_(saved[name])
        for key, (ring, rows, _) in self._ring_rows(slot).items():
            ring[rows] = saved[key].to(ring)
        Counters(*self.counters[slot]).is_open.fill_(1)

    def _tables(self, with_rings: bool) -> list[Tensor]:
        rings = (ring for ring, _ in self._rings.values() if with_rings)
        return [self.counters, self.histories, *self.held.values(), *rings]

    def _views(self, slot: int) -> dict[str, Tensor]:
        counters = Counters(*self.counters[slot])
        views = {name: getattr(counters, name) for name in _SAVED_COUNTERS}
        views |= {f"argument.{index}": each[slot] for index, each in self.held.items()}
        words = self.histories[slot].split([each.bytes // 8 for each in self._parts]) if self._parts else ()
        for part, its_words in zip(self._parts, words, strict=True):
            views[part.name] = its_words.view(part.first.type.dtype).view(part.rows, -1)[:, : part.first.channels]
        return views

    def _ring_rows(self, slot: int) -> dict[str, tuple[Tensor, Tensor, int]]:
        """Each ring, its rows from the oldest on, and how many of those lie before the signal's start."""
        _, frames, _, _, clock = self.counters[slot].tolist()
        found = {}
        for key, (ring, ((first, length), kept, size, _)) in self._rings.items():
            rows = (torch.arange(-kept, 0, device=ring.device) + clock * length.slope) % size
            found[key] = ring[slot], rows, max(0, kept - first - length.slope * self._timeline.consumed(frames))
        return found


def _runs_of(parts: list[StatePart], device: torch.device) -> list[tuple[slice, torch.dtype, Tensor | None]]:
    """For each dtype, its words, and which of its elements are no padding if any are."""
    runs, start = [], 0
    for dtype, group in groupby(parts, lambda each: each.first.type.dtype):
        rows = [(torch.arange(each.pitch, device="cpu") < each.first.channels).repeat(each.rows) for each in group]
        is_used = torch.cat(rows)
        words = slice(start, start := start + len(is_used) * dtype.itemsize // 8)
        runs.append((words, dtype, None if is_used.all() else is_used.to(device)))
    return runs
