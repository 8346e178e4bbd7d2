"""Times a kernel by itself, and fits a heuristic's costs to such times. It needs scipy."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from scipy.optimize import minimize
from torch import Tensor

from snakefuse.backends.cuda_graphs import GraphMaker
from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.ir.problem import Problem

CYCLES_A_MICROSECOND = 1700


class Timings(NamedTuple):
    """Of one layer, with each of its tiles."""

    cycles: Callable[[Any], numpy.ndarray]  # as modelled with these costs
    microseconds: numpy.ndarray


class Timer:
    """Each launch has weights of its own, which start in device memory, as a model's do."""

    def __init__(self, problem: Problem) -> None:
        def filled(infos: Sequence[Any], scale: float = 1.0) -> list[Tensor]:
            return [
                each.allocate(problem.device).copy_(scale * torch.randn(each.shape, device=problem.device))
                for each in infos
            ]

        (self._x, *self._operands), self.outputs = filled([problem.x, *problem.operands]), filled(problem.outputs)
        self._weights, self._packed = filled(problem.weights, 0.02), {}
        lengths = torch.full((1 + problem.shape[0],), problem.shape[2], dtype=torch.int32, device=problem.device)
        self._ragged, self._graphs = Ragged(self.outputs, lengths, lengths), GraphMaker(problem.device)
        self._evictor = torch.empty(2**26, dtype=torch.uint8, device=problem.device)
        self._count = 2 if problem.operation.cost(problem) > 1e10 else 8

    def microseconds(self, kernel: Kernel) -> float:
        if kernel.weight_format not in self._packed:
            self._packed[kernel.weight_format] = [kernel.pack(self._weights) for _ in range(self._count)]
        weights, times = self._packed[kernel.weight_format], []
        graph = self._graphs.capture(
            lambda: [kernel.run(self._x, [it, *self._operands], self._ragged) for it in weights]
        )
        for _ in range(3):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self._evictor.zero_()
            start.record()
            graph.replay()
            end.record()
            times.append((start, end))
        end.synchronize()
        return 1e3 * min(start.elapsed_time(end) for start, end in times) / self._count


def losses(layers: Sequence[Timings], costs: Any, doubt: float = 1e-6) -> numpy.ndarray:
    """Each pick's time over the best. Tiles that the model puts within `doubt` of each other share the pick."""
    found = []
    for cycles, times in layers:
        logarithms = numpy.log(cycles(costs))
        found.append(numpy.average(times, weights=numpy.exp((logarithms.min() - logarithms) / doubt)) / times.min())
    return numpy.array(found)


def fit(layers: Sequence[Timings], current: Any) -> Any:
    """The picks matter most, and then the times. The picks are made soft, which gives the search a slope to follow."""
    start = numpy.log(current)

    def objective(logarithms: numpy.ndarray) -> float:
        costs = current._make(numpy.exp(logarithms))
        errors = numpy.concatenate(
            [numpy.log(cycles(costs) / CYCLES_A_MICROSECOND / times) for cycles, times in layers]
        )
        drift = ((logarithms - start) ** 2).sum()
        return numpy.log(losses(layers, costs, 0.02)).mean() + (errors**2).mean() + 2e-4 * drift

    found = minimize(objective, start, method="L-BFGS-B", options={"maxiter": 30})
    return current._make(float(f"{cost:.3g}") for cost in numpy.exp(found.x))


def print_fit(layers: Sequence[Timings], current: Any) -> None:
    fitted = fit(layers, current)
    for name, costs in (("current", current), ("fitted", fitted)):
        lost = losses(layers, costs)
        print(f"With the {name} costs, a pick's time over the best: {lost.mean():.3f}, at worst {lost.max():.2f}")
    print(fitted)
