"""How `check` and `demo` time a model beside eager torch."""

import torch

from snakefuse.cli.bench.timing import Call, wall_microseconds
from snakefuse.cli.placement import Placement
from snakefuse.runtime.plan import PRECISIONS


def eager_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Of the baseline for a precision. On a CPU the half types are slow in torch, and would flatter us."""
    return PRECISIONS[precision] if device.type == "cuda" else torch.float32


def milliseconds(call: Call, device: torch.device) -> float:
    """The median of a few calls, Python included."""
    is_gpu = device.type == "cuda"
    for _ in range(3 if is_gpu else 1):  # the first calls pick algorithms and record graphs
        call()
    return wall_microseconds(call, device, repeats=11 if is_gpu else 3) / 1e3


def eager_on(where: Placement, how: str) -> str:
    """torch cannot use an adapter."""
    return f"{how}, torch on the CPU" if where.backend == "webgpu" else how


def beside_eager(ours: float, theirs: float, how: str) -> str:
    return f"{ours:.2f} ms, eager torch {theirs:.2f} ms: {theirs / ours:.2f}× ({how})"
