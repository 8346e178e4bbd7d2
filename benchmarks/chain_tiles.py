"""Times every tile of the chains in four models, shows what the heuristic loses, and fits its costs again.

    python benchmarks/chain_tiles.py times.json    # measures, unless that file exists

It needs scipy. Run it after a change to the kernel, and put the costs that it prints into hopper/chain/tiles.py.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy
import torch
from model_jobs import ZOO, Subject
from tile_fitting import Timer, Timings, print_fit

import snakefuse as sf
from snakefuse.backends import BACKENDS
from snakefuse.backends.hopper.chain import tiles
from snakefuse.backends.hopper.chain.operator import Chain
from snakefuse.backends.hopper.chain.source import layers_of, variant_of
from snakefuse.ir.length import Size

GPU = torch.device("cuda", 0)
MODELS = ("hifigan", "dac", "snac", "kokoro")
SIZES = ((1, 1), (1, 10), (4, 10))  # batch, seconds


def sweep(name: str) -> Iterator[dict[str, Any]]:
    subject, processors = Subject(name, GPU, full=True), torch.cuda.get_device_properties(GPU).multi_processor_count
    fast = sf.accelerate(subject.build(), tuple(subject.inputs(1, 1)), time_dim=ZOO[name].time_dim)
    for batch, seconds in SIZES:
        (nodes,) = fast._captured.runner.workspace.binding(Size(batch, subject.frames(seconds))).stages
        for problem in dict.fromkeys(each.bound.problem for each in nodes if isinstance(each.node.op, Chain)):
            layers = layers_of(problem.operation, problem, variant_of(problem.operation, problem))
            timer, times = Timer(problem), []
            for tile in tiles.candidates(layers):
                with mock.patch.object(tiles, "pick", return_value=tile):
                    times.append(timer.microseconds(BACKENDS["hopper"].bind(problem)))
            yield {"layers": layers, "size": (batch, problem.shape[2], processors), "times": times}


def timings(record: dict[str, Any]) -> Timings:
    layers = tiles.Layers._make(tuple(each) if isinstance(each, list) else each for each in record["layers"])

    def cycles(costs: tiles.Costs) -> numpy.ndarray:
        return numpy.array([tiles.cycles(tile, layers, *record["size"], costs) for tile in tiles.candidates(layers)])

    return Timings(cycles, numpy.array(record["times"]))


def main(record: Path) -> None:
    if not record.exists():
        record.write_text(json.dumps([each for name in MODELS for each in sweep(name)]))
    print_fit([*map(timings, json.loads(record.read_text()))], tiles.COSTS)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
