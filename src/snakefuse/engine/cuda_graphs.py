"""Captures CUDA graphs while the process's other threads go on with their work."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import torch

from snakefuse.engine.lanes import LANES, Turn

_one_capture = threading.Lock()  # at a time, since they share their streams


class Queued(NamedTuple):
    launch: Callable[[], Any]
    turn: Turn | None = None  # without one, it runs alone

    @property
    def is_in_a_lane(self) -> bool:
        return self.turn is not None and self.turn.lane is not None


def is_capturing(device: torch.device) -> bool:
    """Whether work for this device is going into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class GraphMaker:
    """Graphs that run one at a time, and so share the memory of their few temporaries."""

    def __init__(self, device: torch.device) -> None:
        self._streams = [_capture_stream(torch.cuda.current_stream(device).device, lane) for lane in range(LANES)]
        self._stream = self._streams[0]
        self._first: torch.cuda.CUDAGraph | None = None  # a pool lasts as long as one of its graphs

    def capture(self, launch: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # torch.cuda.graph would also wait for the device and empty torch's caches, which takes tens of milliseconds.
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._stream.device)
        with _one_capture:
            # Starting a capture may reset the generator's offset in device memory, which graphs that draw noise read.
            self._stream.wait_stream(current)
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._first.pool() if self._first else None, capture_error_mode="thread_local")
                try:
                    launch()
                finally:
                    graph.capture_end()
            current.wait_stream(self._stream)
        self._first = self._first or graph
        return graph

    def capture_queue(self, queue: Sequence[Queued]) -> torch.cuda.CUDAGraph:
        """Its lanes become the graph's branches."""

        def launch() -> None:
            for are_in_lanes, group in groupby(queue, lambda each: each.is_in_a_lane):
                if are_in_lanes:
                    self._branch([(each.launch, each.turn) for each in group if each.turn])
                else:
                    for each in group:
                        each.launch()

        return self.capture(launch)

    def _branch(self, launches: list[tuple[Callable[[], Any], Turn]]) -> None:
        awaited = {index for _, turn in launches for index in turn.waits_for}
        events: dict[int, torch.cuda.Event] = {}  # a step that has none was in an earlier graph
        for stream in self._streams[1:]:
            stream.wait_stream(self._stream)
        try:
            for launch, turn in launches:
                stream = self._streams[turn.lane or 0]
                for index in events.keys() & turn.waits_for:
                    stream.wait_event(events[index])
                torch.cuda.set_stream(stream)
                launch()
                if turn.step in awaited:
                    events[turn.step] = stream.record_event()
        finally:
            torch.cuda.set_stream(self._stream)
            for stream in self._streams[1:]:
                self._stream.wait_stream(stream)


@cache
def _capture_stream(device: torch.device, lane: int) -> torch.cuda.Stream:
    """`torch.cuda.Stream()` deals out the same 32 in turn. Work that another thread gave to ours would be captured."""
    if not torch.version.hip:
        with suppress(ImportError):  # of cuda-bindings
            from snakefuse.backends.hopper import driver

            return torch.cuda.ExternalStream(driver.new_stream(device.index), device)
    return torch.cuda.Stream(device, priority=-1)  # one of another 32, which few programs use
