"""A graph's memory on its device, and the bounded cache of what is bound to it.

A call takes the next capacity on a ladder, and its kernels skip the rows that it does not fill. So a few
bindings serve every length. They take no device memory, and are made ahead; the blocks grow only when a call needs it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest

import torch

from snakefuse.backends.device import Block
from snakefuse.forks import new_lock
from snakefuse.geometry import round_up
from snakefuse.ir.length import Size
from snakefuse.runtime.binding import Binding
from snakefuse.runtime.executable import Executable
from snakefuse.runtime.replay import Replay

MAX_BINDINGS = 128
_SMALLEST_CAPACITY = 4
_BOUND_AHEAD = 16  # from the example's length over this, to that times this


def capacity_for(frames: int) -> int:
    """Four to each doubling: 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, ..."""
    frames = max(frames, _SMALLEST_CAPACITY)
    return round_up(frames, 1 << (frames.bit_length() - 3))


class Workspace:
    def __init__(self, executable: Executable) -> None:
        self.executable, self._device = executable, executable.device
        self.lock = new_lock()  # its holder has the blocks
        self._bindings: dict[Size, Binding] = {}  # the last is the latest used
        self._replays: dict[Size, Replay] = {}
        self._latest: tuple[Size, Replay] | None = None  # with the size that was asked for
        self._blocks: list[Block] = []
        self._block_sizes: list[int] = []

    @property
    def bytes(self) -> int:
        return sum(self._block_sizes)

    def binding(self, size: Size) -> Binding:
        is_tight = self.executable.target.is_step and size.frames <= 2  # so that a server's usual step fills its tiles
        is_rounded = self._device.skips_unused_rows
        size = size if is_tight else Size(size.batch, capacity_for(size.frames) if is_rounded else max(size.frames, 2))
        with self.lock:
            binding = self._bindings.pop(size) if size in self._bindings else Binding(self.executable, size)
            self._bindings[size] = binding
            if len(self._bindings) > MAX_BINDINGS:
                oldest = next(iter(self._bindings))
                del self._bindings[oldest]
                self._replays.pop(oldest, None)
                self._latest = None
            return binding

    def bind_ahead(self, at_other_lengths: bool = True) -> None:
        """And let go of the blocks, which the checks may have made larger than calls will need."""
        self._release()
        batch, example = self.executable.target.example
        frames = max(1, example // _BOUND_AHEAD)
        is_wanted = at_other_lengths and not (self._device.is_host or self._device.doubling_bytes)
        while is_wanted and frames <= example * _BOUND_AHEAD:
            binding = self.binding(Size(batch, frames))
            frames = binding.size.frames + 1
            binding.stages  # noqa: B018 - which binds its kernels

    @contextmanager
    def borrow(self, size: Size) -> Iterator[Replay]:
        """The blocks are the caller's until the `with` ends, and on the device until its work there has."""
        with self.lock:
            yield self.replay_for(size)

    def replay_for(self, size: Size) -> Replay:
        """`borrow`, for a caller that holds `lock` itself, which is quicker."""
        if not self._device.begin_call():
            binding = self.binding(size)
            return Replay(binding, list(map(self._device.allocate, binding.placement.block_sizes)))
        if not self._latest or self._latest[0] != size:
            self._latest, binding = None, self.binding(self._with_headroom(size))
            self._latest = size, self._replays.get(binding.size) or self._place(binding)
        return self._latest[1]

    def placed(self, size: Size) -> Replay | None:
        """The one that an earlier call at this size left, if it is still there."""
        return self._replays.get(self.binding(size).size)

    def _with_headroom(self, size: Size) -> Size:
        if not self._device.doubling_bytes:
            return size
        held = max((each.frames for each in self._replays if each.batch == size.batch), default=0)
        growth = 2 if size.frames > held and self.bytes < self._device.doubling_bytes else 1
        return Size(size.batch, max(size.frames, growth * held))

    @torch.inference_mode(False)  # a tensor made in that mode could not be written to outside it
    def _place(self, binding: Binding) -> Replay:
        sizes = list(map(max, zip_longest(self._block_sizes, binding.placement.block_sizes, fillvalue=0)))
        if sizes != self._block_sizes:
            self._release()  # the old ones go back first
            self._blocks, self._block_sizes = list(map(self._device.allocate, sizes)), sizes
        replay = self._replays[binding.size] = Replay(binding, self._blocks)
        return replay

    def _release(self) -> None:
        self._latest, self._block_sizes = None, []
        self._replays.clear()
        self._blocks = []
        self._device.forget_blocks()
