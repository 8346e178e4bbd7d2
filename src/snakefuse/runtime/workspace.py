"""The arena, and the bounded cache of what is bound to it.

A call takes the next capacity on a ladder, and its kernels skip the rows that it does not fill. So a few
bindings serve every length. They take no device memory, and are made ahead; the arena grows only when a call needs it.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from snakefuse.backends import BACKENDS
from snakefuse.forks import new_lock
from snakefuse.frontends.torch.arguments import Size
from snakefuse.geometry import round_up
from snakefuse.runtime.binding import Binder, Binding
from snakefuse.runtime.cuda_graphs import GraphMaker, has_graphs
from snakefuse.runtime.plan import Plan
from snakefuse.runtime.replay import ArenaReplay, Replay

MAX_BINDINGS = 128
_SMALLEST_CAPACITY = 4
_BOUND_AHEAD = 16  # from the example's length over this, to that times this


def capacity_for(frames: int) -> int:
    """Four to each doubling: 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, ..."""
    frames = max(frames, _SMALLEST_CAPACITY)
    return round_up(frames, 1 << (frames.bit_length() - 3))


class Workspace:
    def __init__(
        self, plan: Plan, backend: str | None, parent: "Workspace | None" = None, kind: type[ArenaReplay] = ArenaReplay
    ) -> None:
        self._binder: Binder = Binder(plan, backend, parent._binder if parent else None)
        self._device, self._kind = plan.arguments.device, kind
        self._is_cuda = self._device.type == "cuda"
        # torch's composition would do the work of the whole capacity, and gains nothing from a graph on a CPU.
        is_on_cpu_kernels = backend is None and self._device.type == "cpu" and not BACKENDS["cpu"].toolchain_fault()
        self._has_ladder = self._is_cuda or is_on_cpu_kernels or backend not in (None, "reference")
        self._bindings: dict[Size, Binding] = {}  # the last is the latest used
        self._replays: dict[Size, Replay] = {}
        self._latest: tuple[Size, Replay] | None = None  # with the size that was asked for
        self._arena = self._allocate(0)
        self._graph_maker = GraphMaker(self._device) if has_graphs(self._device) else None
        self._stream = torch.cuda.current_stream(self._device) if self._is_cuda else None  # of the latest call
        self._lock = new_lock()

    @property
    def bytes(self) -> int:
        return self._arena.numel()

    def binding(self, size: Size) -> Binding:
        size = self._on_ladder(size)
        with self._lock:
            binding = self._bindings.pop(size) if size in self._bindings else Binding(self._binder, size)
            self._bindings[size] = binding
            if len(self._bindings) > MAX_BINDINGS:
                oldest = next(iter(self._bindings))
                del self._bindings[oldest]
                self._replays.pop(oldest, None)
                self._latest = None
            return binding

    def bind_ahead(self, example: Size) -> None:
        """And let go of the arena, which the checks may have made larger than calls will need."""
        self._release()
        frames = max(1, example.frames // _BOUND_AHEAD)
        while self._is_cuda and frames <= example.frames * _BOUND_AHEAD:
            binding = self.binding(Size(example.batch, frames))
            frames = binding.size.frames + 1
            binding.stages  # noqa: B018 - which binds its kernels

    @contextmanager
    def borrow(self, size: Size) -> Iterator[Replay]:
        """The arena is the caller's until the block ends, and on the device until its work there has."""
        with self._lock:
            yield self.replay_for(size)

    def replay_for(self, size: Size) -> Replay:
        """`borrow`, for a caller that holds `lock` itself, which is quicker."""
        if self._is_cuda and torch.cuda.is_current_stream_capturing():
            # The caller's graph may be replayed at any time, so it gets memory from its own pool.
            binding = self.binding(size)
            return self._kind(binding, self._allocate(binding.bytes), None)
        self._follow_stream()
        if not self._latest or self._latest[0] != size:
            self._latest, binding = None, self.binding(size)
            self._latest = size, self._replays.get(binding.size) or self._place(binding)
        return self._latest[1]

    @property
    def lock(self) -> AbstractContextManager[Any]:
        return self._lock

    def _on_ladder(self, size: Size) -> Size:
        return Size(size.batch, capacity_for(size.frames) if self._has_ladder else max(size.frames, 2))

    @torch.inference_mode(False)  # a tensor made in that mode could not be written to outside it
    def _place(self, binding: Binding) -> Replay:
        if binding.bytes > self.bytes:
            self._release()  # the old one goes back first
            self._arena = self._allocate(binding.bytes)
        replay = self._replays[binding.size] = self._kind(binding, self._arena, self._graph_maker)
        return replay

    def _release(self) -> None:
        self._replays.clear()
        self._latest = None
        self._arena = self._allocate(0)

    def _follow_stream(self) -> None:
        if self._stream and torch._C._cuda_getCurrentRawStream(self._device.index) != self._stream.cuda_stream:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_stream(self._stream)
            self._arena.record_stream(stream)
            for replay in self._replays.values():
                assert isinstance(replay, ArenaReplay)
                replay.keep_for(stream)
            self._stream = stream

    def _allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)
