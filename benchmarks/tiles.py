"""Times every Hopper tile on a spread of layers, shows what the heuristic loses, and fits its costs again.

    python benchmarks/tiles.py times.json    # measures, unless that file exists

The layers are single operators, and those of the decoders in tests/zoo.py. It needs scipy. Run it after a change to
the kernel, and put the costs that it prints into hopper/tiles.py.
"""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy
import torch
import turns
from jobs import Bench
from model_jobs import ZOO, Subject
from model_tables import MODELS
from scipy.optimize import minimize
from torch import Tensor

import snakefuse as sf
from snakefuse.backends.contraction import lower
from snakefuse.backends.cuda_graphs import GraphMaker
from snakefuse.backends.device import KernelCall
from snakefuse.backends.hopper import plan, tiles
from snakefuse.backends.hopper.kernel import HopperKernel
from snakefuse.backends.hopper.tiles import Costs, Layer, Tile
from snakefuse.cli.bench import workloads
from snakefuse.cli.bench.timing import Call
from snakefuse.cli.bench.workloads import Inputs, Workload
from snakefuse.ir.problem import Problem
from snakefuse.ops import dispatch

GPU = torch.device("cuda", 0)
Prepare = Callable[[Workload, Inputs], Call]


class Sweep(NamedTuple):
    source: str  # a model at one length, or the operators
    layer: Layer
    rows: int
    processors: int
    times: list[tuple[Tile, float]]


def conv(length: int, channels: int, taps: int = 7) -> Workload:
    return Workload("conv1d", length, channels, channels, taps)


def with_prologue(workload: Workload, inputs: Inputs) -> Callable[[], Tensor]:
    return partial(workload.fused(inputs), prologue=sf.FusedActivation.snake(inputs.alpha), epilogue=None)


PLAIN = [*workloads.HEADLINE[::3], *workloads.MATMULS, *workloads.UPSAMPLERS, Workload("matmul", 4096, 4096, 4096)]
PLAIN += [conv(100, 768), conv(400, 384), conv(2000, 192), conv(4000, 96), Workload("matmul", 940, 512, 1536)]
PLAIN += [conv(3000, 512, 3), conv(7000, 256, 11), conv(55000, 128), conv(110000, 64, 11), conv(220000, 32, 3)]
CASES: list[tuple[Workload, Prepare]] = [(workload, Workload.fused) for workload in PLAIN]
CASES += [(workload, with_prologue) for workload in (conv(4800, 256), conv(48000, 128, 3), conv(48000, 128, 11))]


def _plausible(candidates: Sequence[Tile], layer: Layer, *_: object) -> tuple[Tile, ...]:
    """As a ladder, it has them all compiled side by side."""
    return tuple(tile for tile in candidates if tile.columns < layer.columns + 32)


def _sweep(source: str, problem: Problem, rows: int, bind: Callable[[], list[Call]], graphs: GraphMaker) -> Sweep:
    """`bind` gives calls of a kernel that it binds anew."""
    with mock.patch.object(tiles, "pick", wraps=tiles.pick) as pick:
        bind()
    candidates, layer, _, _, processors = pick.call_args.args
    times = []
    for tile in candidates:
        with mock.patch.object(tiles, "pick", return_value=tile):
            times.append((tile, _microseconds(bind(), graphs)))
    return Sweep(source, layer, -(-rows // lower(problem).phases), processors, times)


def _microseconds(calls: Sequence[Call], graphs: GraphMaker) -> float:
    """Brief, as there are thousands."""
    graph = graphs.capture(lambda: [call() for call in calls])
    events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return 1e3 * numpy.median([*map(torch.cuda.Event.elapsed_time, events, events[1:])]) / len(calls)


@mock.patch.object(tiles, "ladder", _plausible)
def sweep_operators(host: turns.Host) -> None:
    def bind(calls: list[Call]) -> list[Call]:
        dispatch.bound_calls.clear()
        for call in calls:
            call()
        return 2 * calls

    cases = []
    for workload, prepare in CASES:
        calls = [prepare(workload, workload.inputs(GPU, torch.half)) for _ in range(8 if workload.flops < 2e10 else 3)]
        with mock.patch("snakefuse.backends.choose", wraps=sf.backends.choose) as choose:
            bind(calls)
        cases.append((choose.call_args.args[0], partial(bind, calls)))
    with Bench(host, GPU).turn():
        graphs = GraphMaker(GPU)
        for problem, each in cases:
            host.send(_sweep("operators", problem, lower(problem).output_rows, each, graphs))


@mock.patch.object(tiles, "ladder", _plausible)
def sweep_model(host: turns.Host, name: str) -> None:
    subject = Subject(name, GPU, full=True)
    fast = sf.accelerate(subject.build(), tuple(subject.inputs(1, 1)), time_dim=ZOO[name].time_dim)
    workspace = fast._captured.runner.workspace

    def bind(replay: Any, call: KernelCall) -> list[Call]:
        return 4 * [replay.recording.launcher(call._replace(bound=sf.backends.bind(call.bound.problem, "hopper")))]

    with Bench(host, GPU).turn():
        graphs = GraphMaker(GPU)
        for seconds in (1, 3, 10):
            fast(*subject.inputs(seconds, 1))
            replay = workspace._replays[next(reversed(workspace._bindings))]
            for call in _distinct_layers(replay):
                rows = int(replay.recording._lengths[call.length][0])
                host.send(_sweep(f"{name}, {seconds} s", call.bound.problem, rows, partial(bind, replay, call), graphs))


def _distinct_layers(replay: Any) -> Iterator[KernelCall]:
    """Dilation makes next to no difference."""
    seen = set()
    for call in (each for stage in replay.commands for each in stage.steps):
        kernel, problem, _ = call.bound
        if isinstance(kernel, HopperKernel):
            key = plan.layer_of(lower(problem), kernel.plan.variant)._replace(row_step=1), problem.shape
            if key not in seen:
                seen.add(key)
                yield call


class Table:
    """Every sweep's tiles in one row each, so that the model runs on arrays."""

    def __init__(self, sweeps: Sequence[Sweep]) -> None:
        rows = [(index, sweep, *timed) for index, sweep in enumerate(sweeps) for timed in sweep.times]
        indices, owners, chosen, times = zip(*rows, strict=True)
        self._sweep, self._times = numpy.array(indices), numpy.array(times)
        self._starts = numpy.searchsorted(self._sweep, range(len(sweeps)))
        self.best = numpy.minimum.reduceat(self._times, self._starts)
        layers, lengths, processors = (numpy.array([each[field] for each in owners], float) for field in (1, 2, 3))
        self._arguments = Tile(*numpy.array(chosen, float).T), Layer(*layers.T), 1, lengths, processors

    def losses(self, costs: Costs, doubt: float = 1e-6) -> numpy.ndarray:
        """Each pick's time over the best. Tiles that the model puts within `doubt` of each other share the pick."""
        modelled = numpy.log(tiles.cycles(*self._arguments, costs))
        shares = numpy.exp((numpy.minimum.reduceat(modelled, self._starts)[self._sweep] - modelled) / doubt)
        return numpy.bincount(self._sweep, shares * self._times) / numpy.bincount(self._sweep, shares) / self.best


def fit(sweeps: Sequence[Sweep]) -> Costs:
    """Only the picks matter. They are made soft at first, which gives the search a slope to follow."""
    table, start = Table(sweeps), numpy.log(tiles.COSTS)
    # The operators count as much as all the models together.
    is_operator = numpy.array([each.source == "operators" for each in sweeps])
    weights = numpy.where(is_operator, 1 / is_operator.sum(), 1 / (~is_operator).sum()) * table.best**0.25

    def objective(logarithms: numpy.ndarray, doubt: float) -> float:
        losses = numpy.log(table.losses(Costs(*numpy.exp(logarithms)), doubt))
        return 100 * numpy.average(losses, weights=weights) + 0.02 * ((logarithms - start) ** 2).sum()

    logarithms = start
    for doubt in (0.05, 0.02, 0.01):
        logarithms = minimize(objective, logarithms, (doubt,), method="L-BFGS-B").x
    return Costs(*(float(f"{cost:.3g}") for cost in numpy.exp(logarithms)))


def main(record: Path) -> None:
    if not record.exists():
        jobs = [turns.Job(name, partial(sweep_model, name=name)) for name in MODELS]
        results = list(turns.run([turns.Job("operators", sweep_operators), *jobs], seconds=600))
        print(*(each for each in results if isinstance(each, turns.Unfinished)), sep="\n")
        record.write_text(json.dumps([each for each in results if isinstance(each, tuple)]))
    sweeps = [Sweep(*each) for each in json.loads(record.read_text())]
    table, sources, fitted = Table(sweeps), numpy.array([each.source for each in sweeps]), fit(sweeps)
    print("The picks' time over the best tiles', with the current costs and the fitted ones")
    for source in sorted(set(sources)):
        weights = table.best * (sources == source)
        losses = (numpy.average(table.losses(costs), weights=weights) for costs in (tiles.COSTS, fitted))
        print(f"{source:24}", *(f"{loss:.3f}" for loss in losses))
    print(fitted)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
