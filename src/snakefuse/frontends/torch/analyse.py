"""From a model to its partition."""

from collections.abc import Hashable
from typing import NamedTuple

from snakefuse.frontends.torch.capture import Capture, Example, capture, has_convolutions
from snakefuse.frontends.torch.lower import Lowered, lower
from snakefuse.frontends.torch.partition import Partition, partition
from snakefuse.frontends.torch.recorder import kind_of
from snakefuse.ir.ops.conv import Conv


class Analysis(NamedTuple):
    capture: Capture
    lowered: Lowered
    partition: Partition


def analyse(example: Example) -> Analysis:
    """Short inputs are quick to capture, but may all take a path that longer ones do not. Then both are tried."""
    short = _analyse(example, tries_short=True)
    if all(condition.is_met_when_long for condition in short.lowered.build.conditions):
        return short
    try:
        return max(_analyse(example, tries_short=False), short, key=_merit)
    except RuntimeError:
        return short


def _merit(analysis: Analysis) -> tuple[bool, int, bool]:
    conditions, frames = analysis.lowered.build.conditions, analysis.capture.arguments.size.frames
    convolutions = sum(isinstance(node.op, Conv) for node in analysis.partition.graph.nodes)
    is_general = all(each.is_met_when_long for each in conditions)
    return is_general or all(each.is_met(frames) for each in conditions), convolutions, is_general


def _analyse(example: Example, tries_short: bool) -> Analysis:
    """An input that takes another path than the trace needs the whole original model. So where an `if` may well go
    either way, as in attention past its window, and its module has no convolutions to lose, that module runs whole."""
    opaque: dict[Hashable, str] = {}
    while True:
        captured = capture(example, opaque, tries_short)
        lowered = lower(captured)
        modules = ((captured.modules[index], where) for index, where in lowered.forks.items())
        more = {
            kind_of(module): f"the code at {where} depends on the input"
            for module, where in modules
            if module is not None and not has_convolutions(module)
        }
        if more.keys() <= captured.opaque.keys():
            return Analysis(captured, lowered, partition(captured, lowered))
        opaque = captured.opaque | more
