"""Checks and times one workload."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import snakefuse as sf
from snakefuse.cli.bench.timing import microseconds
from snakefuse.cli.bench.workloads import Inputs, Workload

# Prepares what it needs from one set of inputs, and returns the call to time.
Contender = Callable[[Workload, Inputs], Callable[[], Tensor]]


class Figure(NamedTuple):
    microseconds: float
    max_error: float  # of any one sample, against float64


@dataclass(frozen=True)
class Row:
    workload: Workload
    backend: str
    figures: dict[str, Figure]

    def speedup(self, peer: str = "eager", ours: str = "snakefuse") -> float:
        return self.figures[peer].microseconds / self.figures[ours].microseconds

    @property
    def teraflops(self) -> float:
        return self.workload.flops / self.figures["snakefuse"].microseconds / 1e6


CONTENDERS: dict[str, Contender] = {
    "eager": lambda workload, inputs: partial(workload.eager, inputs),
    "snakefuse": Workload.fused,
}


def input_sets(workload: Workload, device: torch.device, dtype: torch.dtype) -> list[Inputs]:
    """The same in every process, and enough of them that a call does not find its own in the cache."""
    torch.manual_seed(0)
    return [workload.inputs(device, dtype) for _ in range(8 if device.type == "cuda" else 3)]


def max_error(result: Tensor, exact: Tensor) -> float:
    return (result.to(exact.device).reshape(exact.shape) - exact).abs().max().item()


@torch.inference_mode()
def measure(
    workload: Workload, device: torch.device, dtype: torch.dtype, contenders: Mapping[str, Contender] = CONTENDERS
) -> Row:
    sets = input_sets(workload, device, dtype)
    exact = workload.exact(sets[0])
    with sf.record() as launches:
        workload.fused(sets[0])()

    figures = {}
    cudnn = torch.backends.cudnn
    was_tuning, cudnn.benchmark = cudnn.benchmark, True  # the peers' best setting
    try:
        for name, prepare in contenders.items():
            calls = [prepare(workload, inputs) for inputs in sets]
            error = max_error(calls[0](), exact)
            figures[name] = Figure(microseconds(calls, device), error)
    finally:
        cudnn.benchmark = was_tuning
    return Row(workload, launches[0].backend, figures)
