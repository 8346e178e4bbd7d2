"""A model's stages at one precision. It holds the weights that it needs, and nothing else of the capture."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec

from snakefuse.forks import cached_property
from snakefuse.frontends.torch import ir
from snakefuse.frontends.torch.analyse import Analysis
from snakefuse.frontends.torch.arguments import Arguments
from snakefuse.frontends.torch.capture import Capture
from snakefuse.frontends.torch.fuse import fuse
from snakefuse.frontends.torch.ir import UnknownError
from snakefuse.frontends.torch.length import Condition, Length
from snakefuse.frontends.torch.rounding import Rounding
from snakefuse.frontends.torch.steps import Step, Window
from snakefuse.frontends.torch.trace import Call, Effect, Ref, with_last_uses
from snakefuse.frontends.torch.views import View, axes_of
from snakefuse.runtime.overflow import showing_overflow

PRECISIONS = {"fp16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32, "fp32": torch.float32}


@dataclass(frozen=True, eq=False)
class Port:
    """Where a tensor passes between torch and the kernels."""

    index: int  # in the trace
    window: Window
    axes: str  # see graph.views.View
    dtype: torch.dtype
    order: tuple[int, ...]  # of its axes in memory

    @cached_property
    def arranged(self) -> Callable[[tuple[int, ...]], tuple[int, ...]]:
        """Takes a value for each of b, c, t and 1, and puts them in the tensor's order."""
        places = ["bct1".index(axis) for axis in self.axes]
        return itemgetter(*places) if len(places) > 1 else lambda values: tuple(values[each] for each in places)


class Stage(NamedTuple):
    """Its parts, in the order that they run."""

    calls: Sequence[tuple[int, Call, Sequence[int]]]  # each with its index, and the values that it is the last to need
    imports: list[Port]
    steps: list[Step]
    exports: list[Port]

    @property
    def windows(self) -> list[Window]:
        imported, exported = ([port.window for port in ports] for ports in (self.imports, self.exports))
        return [*imported, *(window for step in self.steps for window in step.windows), *exported]


class Plan(NamedTuple):
    precision: str
    arguments: Arguments
    stages: list[Stage]
    sizes: dict[int, Any]  # see graph.partition.Partition
    guesses: dict[int, Any]
    conditions: dict[Condition, str]
    roundings: list[Rounding]
    margins: dict[Length, int]  # every length that the kernels know, and how many zeros are read past it
    results: list[Any]
    structure: TreeSpec
    effects: list[Effect]
    result_axes: list[str | None]
    in_torch: list[str]


def make_plan(analysis: Analysis, precision: str) -> Plan:
    capture, lowered, parts = analysis
    fused = fuse(parts.signals, [view.signal for view in parts.exports.values()], PRECISIONS[precision])
    imports = {each.index: lowered.views[each.index] for each in parts.signals if isinstance(each, ir.Imported)}

    imported = {fused.windows[view.signal].buffer for view in imports.values()}

    def ports(views: dict[int, View], stage: int) -> list[Port]:
        return [
            Port(index, fused.windows[view.signal], view.axes, view.dtype, view.seen.order)
            for index, view in views.items()
            if parts.signals[view.signal] == stage
        ]

    trace = capture.trace
    in_order = dict(sorted(parts.calls.items(), key=lambda item: parts.stages[item[0]]))
    calls = list(with_last_uses(in_order, [*imports, *trace.outputs]))
    stages = [
        Stage(
            [each for each in calls if parts.stages[each[0]] == stage],
            ports(imports, stage),
            [showing_overflow(step, imported) if precision == "fp16" else step for step in fused.steps.get(stage, [])],
            ports(parts.exports, stage),
        )
        for stage in range(max(parts.stages.values(), default=0) + 1)
    ]
    result_axes = [_axes_of(capture, each) for each in trace.results]
    return Plan(
        *(precision, capture.arguments, stages, parts.sizes, parts.guesses, lowered.conditions, lowered.roundings),
        *(margins_of(stages), trace.results, trace.structure, trace.effects, result_axes, parts.in_torch),
    )


def margins_of(stages: Sequence[Stage]) -> dict[Length, int]:
    steps = [step for stage in stages for step in stage.steps]
    windows = [window for step in steps for window in step.windows]
    margins = {length: 0 for window in windows for length in (window.length, window.buffer.length)}
    margins |= {each: 0 for step in steps for each in step.operands if isinstance(each, Length)}
    margins |= {port.window.length: 0 for stage in stages for port in stage.imports}
    for step in steps:
        margins[step.x.length] = max(margins[step.x.length], step.reach)
    return margins


def _axes_of(capture: Capture, result: Ref | Tensor | object) -> str | None:
    if not isinstance(result, Ref) or result.index not in capture.seen:
        return None
    seen = capture.seen[result.index]
    try:
        count = 3 if len(seen.shapes[2]) == len(seen.shapes[0]) else 2  # a model may squeeze a batch of one away
        return axes_of(seen._replace(shapes=seen.shapes[:count]), capture.sizes[:count])
    except UnknownError:
        return None
