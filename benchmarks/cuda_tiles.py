"""Times the `cuda` back end's tiles on a spread of layers, shows what the heuristic loses, and fits its costs again.

    python benchmarks/cuda_tiles.py times.json    # measures, unless that file exists

It needs scipy. Run it after a change to the kernel, and put the costs that it prints into cuda/tiles.py.
"""

import json
import sys
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
import torch.nn.functional as F
from tile_fitting import Timer, Timings, print_fit

import snakefuse as sf
from snakefuse.backends.contraction import lower
from snakefuse.backends.cuda import conv, tiles
from snakefuse.backends.cuda.gpu import Chip, Gpu, gpu_of
from snakefuse.backends.cuda.tiles import Choice, Costs
from snakefuse.backends.cuda.variant import conv_source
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


def timings(record: dict[str, Any]) -> Timings:
    chip = Chip(*record["chip"])
    plan, options = options_of(Case(*record["case"]), chip)
    timed = tuple(it for it in options if name_of(it) in record["times"])
    times = numpy.array([record["times"][name_of(it)] for it in timed])
    return Timings(partial(modelled, plan, tiles.counts_of(timed, plan.layer), chip), times)


def main(record: Path) -> None:
    if not record.exists():
        gpus = [gpu_of(torch.device("cuda:0"), each) for each in ARCHITECTURES]
        for gpu in gpus:
            get_ready(gpu)
        record.write_text(json.dumps([sweep(case, gpu) for gpu in gpus for case in cases()]))
    print_fit([*map(timings, json.loads(record.read_text()))], tiles.COSTS)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
