"""From a model to its partition."""

from collections.abc import Hashable
from functools import partial

from snakefuse.frontends.torch.capture import Capture, Example, capture, capture_path, has_convolutions
from snakefuse.frontends.torch.lower import lower
from snakefuse.frontends.torch.partition import partition
from snakefuse.frontends.torch.paths import Analysis, joined
from snakefuse.frontends.torch.recorder import kind_of
from snakefuse.frontends.torch.trace import Answers
from snakefuse.ir.ops.conv import Conv


def analyse(example: Example, takes_spectra: bool = False) -> Analysis:
    """Short inputs are quick to capture, but may all take a path that longer ones do not. Then both are tried."""
    short = _analyse(example, takes_spectra, tries_short=True)
    if all(condition.is_met_when_long for condition in short.lowered.build.conditions):
        return short
    try:
        return max(_analyse(example, takes_spectra, tries_short=False), short, key=_merit)
    except RuntimeError:
        return short


def _merit(analysis: Analysis) -> tuple[bool, int, bool]:
    conditions, frames = analysis.lowered.build.conditions, analysis.capture.arguments.size.frames
    convolutions = sum(isinstance(node.op, Conv) for node in analysis.partition.graph.nodes)
    is_general = all(each.is_met_when_long for each in conditions)
    return is_general or all(each.is_met(frames) for each in conditions), convolutions, is_general


def _analyse(example: Example, takes_spectra: bool, tries_short: bool) -> Analysis:
    """An input that takes another path than the trace needs the whole original model. So where an `if` may well go
    either way, unless all ways are alike, and its module has no convolutions to lose, that module runs whole."""
    opaque: dict[Hashable, str] = {}
    while True:
        captured = capture(example, opaque, tries_short)
        lowered = lower(captured, takes_spectra)
        analysis = Analysis(captured, lowered, partition(captured, lowered))
        if lowered.branches and (everywhere := joined(analysis, partial(_path, example, takes_spectra, captured))):
            return everywhere
        for index, branch in lowered.branches.items():
            lowered.build.conditions.setdefault(branch.condition, f"the code at {branch.where} goes another way")
            if branch.is_on_batch or not (
                branch.condition.is_met_when_long and all(map(branch.is_taken, captured.sizes))
            ):
                lowered.forks[index] = branch.where
        modules = ((captured.modules[index], where) for index, where in lowered.forks.items())
        more = {
            kind_of(module): f"the code at {where} depends on the input"
            for module, where in modules
            if module is not None and not has_convolutions(module)
        }
        if more.keys() <= captured.opaque.keys():
            return analysis
        opaque = captured.opaque | more


def _path(example: Example, takes_spectra: bool, first: Capture, answers: Answers) -> Analysis | None:
    try:
        captured = capture_path(example, first, answers)
    except RuntimeError:
        return None
    lowered = lower(captured, takes_spectra)
    return Analysis(captured, lowered, partition(captured, lowered))
