"""Times every Hopper tile on a spread of layers, shows what the heuristic loses, and fits its costs again.

    python benchmarks/tiles.py

It needs scipy. Run it after a change to the kernel, and put the costs that it prints into hopper/tiles.py.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy
import torch
from scipy.optimize import least_squares
from torch import Tensor

import snakefuse as sf
from snakefuse.backends.hopper import tiles
from snakefuse.backends.hopper.tiles import Costs, Layer, Tile
from snakefuse.bench import workloads
from snakefuse.bench.timing import microseconds
from snakefuse.bench.workloads import Inputs, Workload
from snakefuse.ops import dispatch

GPU = torch.device("cuda")
CYCLES_PER_MICROSECOND = 1700
Prepare = Callable[[Workload, Inputs], Callable[[], object]]


class Sweep(NamedTuple):
    layer: Layer
    rows: int
    processors: int
    times: dict[Tile, float]

    def loss(self, costs: Costs) -> float:
        """The time of the tile that these costs pick, over the best."""
        picked = min(self.times, key=lambda tile: self.modelled(tile, costs))
        return self.times[picked] / min(self.times.values())

    def modelled(self, tile: Tile, costs: Costs) -> float:
        return tiles.cycles(tile, self.layer, 1, self.rows, self.processors, costs) / CYCLES_PER_MICROSECOND


def conv(length: int, channels: int, taps: int = 7) -> Workload:
    return Workload("conv1d", length, channels, channels, taps)


def with_prologue(workload: Workload, inputs: Inputs) -> Callable[[], Tensor]:
    return partial(workload.fused(inputs), prologue=sf.FusedActivation.snake(inputs.alpha), epilogue=None)


def with_skip(workload: Workload, inputs: Inputs) -> Callable[[], Tensor]:
    skip = sf.channels_last(torch.randn_like(inputs.x))
    return partial(workload.fused(inputs), epilogue=lambda y: (y + skip, sf.snake(y + skip, inputs.alpha)))


PLAIN = [*workloads.HEADLINE[::3], *workloads.MATMULS, *workloads.UPSAMPLERS]
PLAIN += [conv(6000, 768), conv(30000, 384), conv(120000, 192), conv(240000, 96), Workload("matmul", 4096, 4096, 4096)]
PLAIN += [conv(100, 768), conv(400, 384), conv(2000, 192), conv(4000, 96), Workload("matmul", 940, 512, 1536)]
PLAIN += [conv(120000, 192, 1), conv(6000, 768, 1), conv(3000, 512, 3)]
PLAIN += [conv(220000, 32, 3), conv(110000, 64, 11), conv(55000, 128), conv(7000, 256, 11)]
CASES: list[tuple[Workload, Prepare]] = [(workload, Workload.fused) for workload in PLAIN]
CASES += [(workload, with_skip) for workload in (conv(120000, 192, 1), conv(6000, 768, 1), conv(24000, 192))]
CASES += [(workload, with_prologue) for workload in (conv(4800, 256), conv(48000, 128, 3), conv(48000, 128, 11))]


def sweep(workload: Workload, prepare: Prepare) -> Sweep:
    calls = [prepare(workload, workload.inputs(GPU, torch.float16)) for _ in range(8 if workload.flops < 2e10 else 3)]
    # With every candidate on the ladder, they are all compiled side by side.
    with mock.patch.object(tiles, "ladder", lambda candidates, *_: candidates):
        with mock.patch.object(tiles, "pick", wraps=tiles.pick) as pick:
            dispatch.bound_kernels.clear()
            calls[0]()
        candidates, layer, _, rows, processors = pick.call_args.args
        times = {}
        for tile in candidates:
            if tile.columns <= max(32, layer.columns):
                with mock.patch.object(tiles, "pick", return_value=tile):
                    dispatch.bound_kernels.clear()
                    times[tile] = microseconds(calls, GPU, repeats=5)
    return Sweep(layer, rows, processors, times)


def fit(sweeps: list[Sweep]) -> Costs:
    """Only the order of a layer's tiles matters, and only among the fast ones."""

    def errors(logarithms: numpy.ndarray) -> list[float]:
        costs, found = Costs(*numpy.exp(logarithms)), []
        for each in sweeps:
            times = numpy.array(list(each.times.values()))
            weights = (times.min() / times) ** 4
            error = numpy.log([each.modelled(tile, costs) for tile in each.times] / times)
            shared = numpy.average(error, weights=weights)
            found += [*(weights * (error - shared)), 0.2 * shared]
        return found

    solution = least_squares(errors, numpy.log(tiles.COSTS), loss="soft_l1", f_scale=0.02)
    return Costs(*(float(f"{cost:.3g}") for cost in numpy.exp(solution.x)))


def main() -> None:
    sweeps = []
    for workload, prepare in CASES:
        sweeps.append(result := sweep(workload, prepare))
        best = min(result.times, key=result.times.__getitem__)
        name = f"{workload.op} {workload.name} k{workload.taps} {prepare.__name__}"
        print(f"{name:50} best {tuple(best)!s:15} {result.times[best]:6.1f} µs, picked {result.loss(tiles.COSTS):.2f}×")
    for label, costs in (("current", tiles.COSTS), ("fitted", fit(sweeps))):
        losses = [each.loss(costs) for each in sweeps]
        print(f"{label}: mean {numpy.mean(losses):.3f}×, worst {max(losses):.2f}× with {costs}")


if __name__ == "__main__":
    main()
