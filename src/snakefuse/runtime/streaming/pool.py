"""Slots for `stream()` and `streams()`. All those of one model share them, so a new stream has nothing to prepare."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from snakefuse.backends.torch_device import upload
from snakefuse.forks import new_lock
from snakefuse.ir.length import Size
from snakefuse.runtime.streaming.noise import new_seeds
from snakefuse.runtime.streaming.table import SlotTable

PIECE_BYTES = 512 * 2**20  # a longer chunk goes through in pieces whose activations take about this much for each item
_FIRST_COUNT = 4


@dataclass(eq=False)
class Lease:
    """A slot is free again once nothing refers to this."""

    slot: int


class Pool:
    def __init__(self, make_table: Callable[[int, int], SlotTable], max_frames: int) -> None:
        self._make_table, self._max_frames = make_table, max_frames
        self.lock, self.table = new_lock(), make_table(_FIRST_COUNT, max_frames)  # only the lock's holder may use it
        self._leases: list[weakref.ref[Lease]] = []  # by slot
        small, large = (self.table.workspace.binding(Size(1, quanta)) for quanta in (4, 64))
        small.compile_ahead()
        piece = max(1, PIECE_BYTES * 60 // (large.bytes - small.bytes + 1)) * self.table.plan.timeline.quantum
        self.piece = min(piece, max_frames) if self.table.has_rings else piece  # in frames

    def open(self, count: int) -> list[Lease]:
        """So many streams with no frames yet. If there is no room for them, the table doubles."""
        with self.lock:
            free = [slot for slot, lease in enumerate(self._leases) if lease() is None]
            leases = list(map(Lease, [*free, *range(len(self._leases), len(self._leases) + count)][:count]))
            if leases[-1].slot >= self.table.state.count:
                larger = self._make_table(1 << leases[-1].slot.bit_length(), self._max_frames)
                larger.state.take_over(self.table.state)
                self.table = larger
            for lease in leases:
                self._leases[lease.slot : lease.slot + 1] = [weakref.ref(lease)]
            index = self.index_of(leases)
            self.table.state.open(index, new_seeds(count) if self.table.plan.noises else index)
            return leases

    def index_of(self, leases: list[Lease]) -> Tensor:
        slots = [each.slot for each in leases]
        return upload(slots, torch.empty(len(slots), dtype=torch.int64, device=self.table.is_stale.device))
