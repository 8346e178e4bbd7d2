"""Captures CUDA graphs while the process's other threads go on with their work.

The graphs are made through NVIDIA's driver. Before torch 2.12, making one of torch's would fail every other thread's
random draws meanwhile. None of ours draws, so they need nothing of torch but a pool for their temporaries.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import torch

from snakefuse.backends import cuda_driver
from snakefuse.forks import new_lock
from snakefuse.passes.overlap import STREAMS, Assignment

_one_capture = new_lock()  # at a time, since they share their streams
_streams: dict[tuple[int, int], torch.cuda.Stream] = {}  # by device and handle


class CudaGraph(Protocol):
    def replay(self) -> None:
        """On the current stream."""


class Queued(NamedTuple):
    launch: Callable[[], Any]
    assignment: Assignment = Assignment(-1, 0)  # by default it runs alone

    @property
    def overlaps(self) -> bool:
        return self.assignment.stream is not None


def in_launch_order(queue: Sequence[Queued]) -> list[Queued]:
    """So that no stream waits for the host while another's launches are queued."""
    groups = (group for _, group in groupby(queue, lambda each: each.overlaps))
    return [each for group in groups for each in sorted(group, key=lambda each: each.assignment.depth)]


def is_capturing(device: torch.device) -> bool:
    """Whether work for this device is going into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def has_graphs(device: torch.device) -> bool:
    """ROCm has only torch's."""
    return device.type == "cuda" and (not torch.version.hip or torch.__version__ >= "2.12")


def current_stream(device: torch.device) -> torch.cuda.Stream:
    """As torch's function, which takes several microseconds."""
    key = device.index, torch._C._cuda_getCurrentRawStream(device.index)
    return _streams.get(key) or _streams.setdefault(key, torch.cuda.current_stream(device))


class GraphMaker:
    """Graphs that run one at a time, and so share the memory of their few temporaries."""

    def __init__(self, device: torch.device) -> None:
        self._streams = [_capture_stream(torch.cuda.current_stream(device).device, each) for each in range(STREAMS)]
        self._stream, self._pool = self._streams[0], torch.cuda.graph_pool_handle()
        self._first: CudaGraph | None = None  # a pool lasts as long as one of its graphs

    def capture(self, launch: Callable[[], None]) -> CudaGraph:
        # torch.cuda.graph would also wait for the device and empty torch's caches, which takes tens of milliseconds.
        graph = torch.cuda.CUDAGraph() if torch.version.hip else _DriverGraph(self._stream)
        callers = torch.cuda.current_stream(self._stream.device)
        with _one_capture, torch.cuda.device(self._stream.device):
            try:
                torch.cuda.set_stream(self._stream)
                graph.capture_begin(self._pool, capture_error_mode="relaxed")
                launch()
                graph.capture_end()
                self._first = self._first or graph
                torch.cuda.set_stream(callers)
            except BaseException:  # an interrupt too, at whichever of those lines
                with suppress(RuntimeError):  # which would hide the cause
                    graph.capture_end()
                torch.cuda.set_stream(callers)
                self._first, self._pool = None, torch.cuda.graph_pool_handle()
                raise
        return graph

    def capture_queue(self, queue: Sequence[Queued]) -> CudaGraph:
        """Its streams become the graph's branches."""

        def launch() -> None:
            for overlaps, group in groupby(queue, lambda each: each.overlaps):
                if overlaps:
                    self._branch(list(group))
                else:
                    for each in group:
                        each.launch()

        return self.capture(launch)

    def _branch(self, launches: list[Queued]) -> None:
        awaited = {index for _, assignment in launches for index in assignment.waits_for}
        events: dict[int, torch.cuda.Event] = {}  # a kernel that has none was in an earlier graph
        for stream in self._streams[1:]:
            stream.wait_stream(self._stream)
        try:
            for launch, assignment in launches:
                stream = self._streams[assignment.stream or 0]
                for index in events.keys() & assignment.waits_for:
                    stream.wait_event(events[index])
                torch.cuda.set_stream(stream)
                launch()
                if assignment.kernel in awaited:
                    events[assignment.kernel] = stream.record_event()
        finally:
            torch.cuda.set_stream(self._stream)
            for stream in self._streams[1:]:
                self._stream.wait_stream(stream)


class _DriverGraph:
    """With the methods of `torch.cuda.CUDAGraph` that are used here."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._device, self._stream = stream.device.index, stream.cuda_stream
        self._pool = (0, 0)

    def capture_begin(self, pool: Any, capture_error_mode: str) -> None:
        self._pool = pool
        cuda_driver.begin_capture(self._stream)
        torch._C._cuda_beginAllocateCurrentThreadToPool(self._device, pool)
        weakref.finalize(self, torch._C._cuda_releasePool, self._device, pool).atexit = False

    def capture_end(self) -> None:
        try:
            self._executable = cuda_driver.end_capture(self._stream)
        finally:
            torch._C._cuda_endAllocateToPool(self._device, self._pool)
        weakref.finalize(self, cuda_driver.destroy, self._executable).atexit = False

    def replay(self) -> None:
        cuda_driver.launch(self._executable, torch._C._cuda_getCurrentRawStream(self._device))


@cache
def _capture_stream(device: torch.device, number: int) -> torch.cuda.Stream:
    """`torch.cuda.Stream()` deals out the same 32 in turn. Work that another thread gave to ours would be captured."""
    if torch.version.hip:
        return torch.cuda.Stream(device, priority=-1)  # one of another 32, which few programs use
    with torch.cuda.device(device):
        return torch.cuda.ExternalStream(cuda_driver.new_stream(), device)
