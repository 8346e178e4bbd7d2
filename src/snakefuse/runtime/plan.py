"""A torch model at one precision: its fused graph, and the calls around that. It holds nothing else of the capture."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec

from snakefuse.frontends.torch.arguments import Arguments
from snakefuse.frontends.torch.capture import Capture
from snakefuse.frontends.torch.paths import Analysis
from snakefuse.frontends.torch.trace import Call, Effect, Ref, with_last_uses
from snakefuse.frontends.torch.views import View, axes_of
from snakefuse.ir.graph import Graph
from snakefuse.ir.length import Condition, Rounding
from snakefuse.ir.types import UnsupportedError
from snakefuse.passes.pipeline import optimise
from snakefuse.runtime.ports import Port

ROUNDING_TRIALS = range(1, 200)  # frames; floats that round the wrong way do so often
PRECISIONS = {"fp16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32, "fp32": torch.float32}


def precision_on(device: torch.device, given: str | None) -> str:
    return given or ("fp16" if device.type == "cuda" else "fp32")


def check_precision(precision: str | None) -> None:
    if precision is not None and precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)} or None, got {precision!r}")


class TorchStage(NamedTuple):
    """What torch does around one stage of the graph, in order. If it has no imports, the graph has no such stage."""

    calls: Sequence[tuple[int, Call, Sequence[int]]]  # each with its index, and the values that it is the last to need
    imports: list[Port]
    exports: list[Port]


class ModelPlan(NamedTuple):
    precision: str
    arguments: Arguments
    graph: Graph
    stages: list[TorchStage]
    sizes: dict[int, Any]  # see frontends.torch.partition.Partition
    guesses: dict[int, Any]
    conditions: dict[Condition, str]
    roundings: list[Rounding]
    code_limits: list[tuple[int, int, int, int]]  # see passes.fold.Builder
    results: list[Any]
    structure: TreeSpec
    effects: list[Effect]
    result_axes: list[str | None]
    in_torch: list[str]


def make_plan(analysis: Analysis, precision: str) -> ModelPlan:
    (capture, lowered, parts), trace = analysis, analysis.capture.trace

    def ports(views: dict[int, View], stage: int) -> list[Port]:
        return [
            Port(index, signal.channels, signal.length, view.axes, view.dtype, view.seen.order, signal != view.value)
            for index, view in views.items()
            if parts.stages[index] == stage and (signal := view.exported)
        ]

    in_order = dict(sorted(parts.calls.items(), key=lambda item: parts.stages[item[0]]))
    calls = list(with_last_uses(in_order, [*parts.imports, *trace.outputs]))
    stages = [
        TorchStage(
            [each for each in calls if parts.stages[each[0]] == stage],
            ports(parts.imports, stage),
            ports(parts.exports, stage + 1),  # which torch has from the next stage on
        )
        for stage in range(max(parts.stages.values(), default=0) + 1)
    ]
    graph = optimise(parts.graph, PRECISIONS[precision])
    result_axes = [_axes_of(capture, each) for each in trace.results]
    return ModelPlan(
        *(precision, capture.arguments, graph, stages, parts.sizes, parts.guesses, lowered.build.conditions),
        *(lowered.build.roundings, lowered.build.code_limits, trace.results, trace.structure, trace.effects),
        *(result_axes, parts.in_torch),
    )


def _axes_of(capture: Capture, result: Ref | Tensor | object) -> str | None:
    if not isinstance(result, Ref) or result.index not in capture.seen:
        return None
    seen = capture.seen[result.index]
    try:
        count = 3 if len(seen.shapes[2]) == len(seen.shapes[0]) else 2  # a model may squeeze a batch of one away
        return axes_of(seen._replace(shapes=seen.shapes[:count]), capture.sizes[:count])
    except UnsupportedError:
        return None
