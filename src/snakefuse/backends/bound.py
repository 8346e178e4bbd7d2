"""A kernel that has been picked for a problem."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from snakefuse import debug
from snakefuse.backends.cuda_graphs import is_capturing
from snakefuse.backends.protocol import Kernel
from snakefuse.ir.problem import Problem


class Launch(NamedTuple):
    op: str
    backend: str


class BoundKernel(NamedTuple):
    kernel: Kernel
    problem: Problem
    launch: Launch | None  # what `record()` lists; None if there is nothing to compute

    @contextmanager
    def timed(self, label: str = "") -> Iterator[None]:
        """Prints a line for the launch in the block. The time is the host's, with a wait for the GPU."""
        problem, device = self.problem, self.problem.device
        waits = device.type == "cuda" and not is_capturing(device)
        if waits:
            torch.cuda.current_stream(device).synchronize()
        start = time.perf_counter()
        yield
        if waits:
            torch.cuda.current_stream(device).synchronize()
        taken = "in a CUDA graph" if is_capturing(device) else f"{(time.perf_counter() - start) * 1e3:.3f} ms"
        if self.launch:
            work = f"{'x'.join(map(str, problem.shape))}, {problem.operation.cost(problem) / 1e6:.1f} MFLOP"
            debug.show(f"{label or self.launch.op} [{self.launch.backend}] {work}, {self.kernel.tiling}, {taken}")
