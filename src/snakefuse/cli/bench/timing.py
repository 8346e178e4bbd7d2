"""How calls are timed."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]


def microseconds(calls: Sequence[Call], device: torch.device, repeats: int = 15) -> float:
    """The median time of one call.

    On a GPU the calls are replayed from a CUDA graph, so Python is not measured. Each should have inputs of its
    own, so that the L2 cache is not either.
    """
    if device.type != "cuda":
        calls[0]()
        return statistics.median(wall_microseconds(call, device, repeats=1) for call in calls)

    with torch.cuda.device(device):
        for call in (*calls, *calls):
            call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = [call() for _ in range(3) for call in calls]
        time.sleep(0.05)  # let the clocks recover from whatever ran before
        graph.replay()
        times: list[float] = []
        for _ in range(repeats):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1e3 / len(results))
    return statistics.median(times)


def wall_microseconds(call: Call, device: torch.device, repeats: int) -> float:
    """The median wall-clock time of one call that has been warmed up, Python included."""
    times = []
    for _ in range(repeats):
        _wait_for(device)
        start = time.perf_counter()
        call()
        _wait_for(device)
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
