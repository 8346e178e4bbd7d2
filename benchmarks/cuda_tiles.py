"""Times the `cuda` back end's tiles on a spread of layers, shows what the heuristic loses, and fits its costs again.

    python benchmarks/cuda_tiles.py times.json    # measures, unless that file exists

It needs scipy. Run it after a change to the kernel, and put the costs that it prints into cuda/tiles.py.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import Tensor

import snakefuse as sf
from snakefuse.backends.contraction import lower
from snakefuse.backends.cuda import conv, tiles
from snakefuse.backends.cuda.gpu import Chip, Gpu, gpu_of
from snakefuse.backends.cuda.tiles import Choice, Costs
from snakefuse.backends.cuda.variant import conv_source
from snakefuse.backends.cuda_graphs import GraphMaker
from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.ir.problem import Problem

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from harness import problem_of

ARCHITECTURES = (90, 86)
MOST_TIMED = 32  # choices for a layer: those that the model likes best


class Case(NamedTuple):
    channels: int
    columns: int
    taps: int
    rows: int
    batch: int = 1
    dilation: int = 1
    stride: int = 1  # over 1, it is transposed

    def problem(self, device: str) -> Problem:
        """With Snake, and if it has one tap, a skip too. Several items are a stream's step."""
        x = torch.empty(self.batch, self.rows + (self.taps - 1) * self.dilation, self.channels, dtype=torch.half).mT
        weight, snake = x.new_empty(self.columns, self.channels, self.taps), torch.empty(self.columns)
        skip, activation = x.new_empty(self.batch, self.rows, self.columns).mT, sf.FusedActivation.snake(snake)

        def call() -> Any:
            if self.stride > 1:
                up, first_rows = weight.transpose(0, 1), x[..., : self.rows + 1]
                return sf.conv_transpose1d(first_rows, up, None, self.stride, self.stride, epilogue=activation)
            epilogue = (lambda y: F.leaky_relu(y + skip)) if self.taps == 1 else activation
            return sf.conv1d(x, weight, dilation=self.dilation, epilogue=epilogue)

        flags = {"is_ragged": True, "weight_is_snapshot": True, "is_step": self.batch > 1}
        return problem_of(call)._replace(device=torch.device(device), **flags)


def cases() -> Iterator[Case]:
    for (width, rows), share in product(
        [(32, 220), (64, 110), (96, 240), (128, 55), (192, 80), (384, 20)], (8, 100, 1000)
    ):
        yield from (Case(width, width, taps, rows * share, 1, dilation) for taps, dilation in [(1, 1), (3, 1), (7, 9)])
        yield Case(2 * width, width, 8, rows * share // 4, stride=4)
    for width, rows in product((256, 768), (32, 600, 6000)):
        yield from (Case(width, width, 7, rows, 1, 3), Case(2 * width, width, 16, rows // 8, stride=8))
    for (channels, columns), rows in product([(512, 512), (1024, 3072), (3072, 1024)], (2, 16, 64, 125, 500, 4000)):
        yield Case(channels, columns, 1, rows)
    for batch in (16, 64, 256):
        yield from (Case(768, 768, 7, 32, batch, each) for each in (1, 9))
        yield from (
            Case(1024, 1536, 7, 4, batch),
            Case(1536, 768, 16, 4, batch, stride=8),
            Case(768, 768, 1, 32, batch),
        )


def options_of(case: Case, chip: Chip) -> tuple[conv.ConvPlan, tuple[Choice, ...]]:
    plan = conv.plan_conv(case.problem("cuda:0"), chip)
    return plan, tiles.choices(plan.layer, conv.shared_rows(lower(plan.problem)), chip)


def modelled(plan: conv.ConvPlan, counts: tiles.Counts, chip: Chip, costs: Costs) -> Any:
    work = lower(plan.problem)
    return tiles.cycles(counts, plan.layer, work.batch, work.rows_per_phase, chip.processors, costs)


def get_ready(gpu: Gpu) -> None:
    found = [options_of(case, gpu.chip) for case in cases()]
    gpu.load_all([*{conv_source(plan.variant, each.tile) for plan, options in found for each in options}])


class Timer:
    """Each launch has weights of its own, which start in device memory, as a model's do."""

    def __init__(self, problem: Problem) -> None:
        def filled(infos: Sequence[Any], scale: float = 1.0) -> list[Tensor]:
            return [each.allocate(problem.device).normal_(0, scale) for each in infos]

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


def sweep(case: Case, gpu: Gpu) -> dict[str, Any]:
    plan, options = options_of(case, gpu.chip)
    ranks = modelled(plan, tiles.counts_of(options, plan.layer), gpu.chip, tiles.COSTS).argsort()
    timer, times, first = Timer(plan.problem), {}, None
    for choice in map(options.__getitem__, ranks[:MOST_TIMED]):
        times[name_of(choice)] = timer.microseconds(conv.ConvKernel(plan.problem, plan._replace(choice=choice), gpu))
        first = timer.outputs[0].clone() if first is None else first
        torch.testing.assert_close(timer.outputs[0], first, rtol=1e-2, atol=1e-2)
    return {"case": case, "chip": gpu.chip, "times": times}


def name_of(choice: Choice) -> str:
    return str([*choice.tile.part, *choice.tile[1:], choice.shares_tiles])


class Table:
    def __init__(self, sweeps: Sequence[dict[str, Any]]) -> None:
        self._rows = []
        for each in sweeps:
            chip = Chip(*each["chip"])
            plan, options = options_of(Case(*each["case"]), chip)
            timed = tuple(it for it in options if name_of(it) in each["times"])
            times = numpy.array([each["times"][name_of(it)] for it in timed])
            self._rows.append((plan, tiles.counts_of(timed, plan.layer), chip, times))

    def losses(self, costs: Costs, doubt: float = 1e-6) -> numpy.ndarray:
        """Each pick's time over the best. Tiles that the model puts within `doubt` of each other share the pick."""
        losses = []
        for plan, counts, chip, times in self._rows:
            logarithms = numpy.log(modelled(plan, counts, chip, costs))
            losses.append(
                numpy.average(times, weights=numpy.exp((logarithms.min() - logarithms) / doubt)) / times.min()
            )
        return numpy.array(losses)

    def misfit(self, costs: Costs) -> float:
        """Of the times themselves, at 1.7 GHz."""
        errors = [numpy.log(modelled(*row[:3], costs) / 1700 / row[3]) for row in self._rows]
        return float((numpy.concatenate(errors) ** 2).mean())


def fit(table: Table) -> Costs:
    """The picks matter most. They are made soft, which gives the search a slope to follow."""
    start = numpy.log(tiles.COSTS)

    def objective(logarithms: numpy.ndarray) -> float:
        costs = Costs(*numpy.exp(logarithms))
        return (
            numpy.log(table.losses(costs, 0.02)).mean() + table.misfit(costs) + 2e-4 * ((logarithms - start) ** 2).sum()
        )

    found = minimize(objective, start, method="L-BFGS-B", options={"maxiter": 30})
    return Costs(*(float(f"{cost:.3g}") for cost in numpy.exp(found.x)))


def main(record: Path) -> None:
    if not record.exists():
        gpus = [gpu_of(torch.device("cuda:0"), each) for each in ARCHITECTURES]
        for gpu in gpus:
            get_ready(gpu)
        record.write_text(json.dumps([sweep(case, gpu) for gpu in gpus for case in cases()]))
    table = Table(json.loads(record.read_text()))
    fitted = fit(table)
    for name, costs in (("current", tiles.COSTS), ("fitted", fitted)):
        losses = table.losses(costs)
        print(f"With the {name} costs, a pick's time over the best: {losses.mean():.3f}, at worst {losses.max():.2f}")
    print(fitted)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
