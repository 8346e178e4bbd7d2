"""Captures CUDA graphs while the process's other threads go on with their work."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch

_one_capture = threading.Lock()  # at a time, since they share a stream


def is_capturing(device: torch.device) -> bool:
    """Whether work for this device is going into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class GraphMaker:
    """Graphs that run one at a time, and so share the memory of their few temporaries."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _capture_stream(torch.cuda.current_stream(device).device)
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


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """`torch.cuda.Stream()` deals out the same 32 in turn. Work that another thread gave to ours would be captured."""
    if not torch.version.hip:
        with suppress(ImportError):  # of cuda-bindings
            from snakefuse.backends.hopper import driver

            return torch.cuda.ExternalStream(driver.new_stream(device.index), device)
    return torch.cuda.Stream(device, priority=-1)  # one of another 32, which few programs use
