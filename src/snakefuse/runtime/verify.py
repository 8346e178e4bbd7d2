"""Builds a model's runner at the first precision that agrees with the original."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from snakefuse.frontends.torch.arguments import Arguments
from snakefuse.frontends.torch.capture import Example
from snakefuse.frontends.torch.paths import Analysis
from snakefuse.frontends.torch.results import flatten
from snakefuse.frontends.torch.sandbox import Sandbox
from snakefuse.frontends.torch.trace import OtherPathError, tensors_in
from snakefuse.ir.length import Size
from snakefuse.ops.context import Context, switched_to
from snakefuse.runtime.agreement import LEAST_SNR, Agreement, agreement_of, judged_by, worst_of
from snakefuse.runtime.jumps import WithoutJumps, has_jumps, without_jumps
from snakefuse.runtime.plan import ModelPlan, make_plan
from snakefuse.runtime.quiet import Floors, floors_of
from snakefuse.runtime.runner import Runner

_SAFER = {"fp16": "tf32", "bf16": "tf32", "tf32": "fp32"}


class Verified(NamedTuple):
    runner: Runner
    snr: float
    floors: Floors


class _Case(NamedTuple):
    size: Size
    args: Sequence[Any]
    expected: list[Any]  # the leaves of the original's result

    @property
    def is_finite(self) -> bool:
        return all(each.isfinite().all() for each in self.expected if isinstance(each, Tensor))


_Check: TypeAlias = tuple[_Case, Agreement]


class Candidate(NamedTuple):
    """What is to be checked, and how."""

    plan: Callable[[str], ModelPlan]  # at a precision
    sizes: Sequence[Size]  # of which the first two that the plan takes are tried
    judge: float = math.inf  # the best SNR that the original can vouch for
    smooth_plan: Callable[[str], ModelPlan] | None = None  # of its twin, if it has jumps: see jumps.py

    @staticmethod
    def of(analysis: Analysis) -> "Candidate":
        """The example's size and one that the capture has not seen, or where those go another way, some it has."""
        capture = analysis.capture
        unseen = Size(capture.sizes[0].batch, capture.sizes[0].frames + capture.sizes[1].frames)
        judge = judged_by(seen.dtype for seen in capture.seen.values())
        sizes, parts = [capture.arguments.size, unseen, *capture.sizes], analysis.partition
        twin = has_jumps(parts.graph) and analysis._replace(partition=parts._replace(graph=without_jumps(parts.graph)))
        return Candidate(partial(make_plan, analysis), sizes, judge, partial(make_plan, twin) if twin else None)


def verified_runner(example: Example, candidate: Candidate, precision: str, backend: str | None) -> Verified:
    if not candidate.smooth_plan:
        return _first_that_agrees(example, candidate, precision, backend)
    with WithoutJumps():
        twin = _first_that_agrees(example, candidate._replace(plan=candidate.smooth_plan), precision, backend)
    runner = _compiling(candidate.plan(twin.runner.plan.precision), backend)
    size = next(each for each in candidate.sizes if not runner.obstacle(each.frames))
    found = _agreement(runner, _case(example, size, inputs_at(runner.plan.arguments, size)))
    return Verified(runner, found.snr, twin.floors)


def _first_that_agrees(example: Example, candidate: Candidate, precision: str, backend: str | None) -> Verified:
    runner = _compiling(candidate.plan(precision), backend)  # while the original runs
    arguments = runner.plan.arguments
    usable = [size for size in dict.fromkeys(candidate.sizes) if not runner.obstacle(size.frames)]

    @cache
    def case_at(size: Size) -> _Case:
        case = _case(example, size, inputs_at(arguments, size))
        if not case.is_finite:
            raise ValueError(f"the model itself gives NaN or infinity for the example at {size.frames} frames")
        return case

    def checks(runner: Runner) -> Iterator[_Check]:
        for case in map(case_at, usable):
            with suppress(OtherPathError):
                yield case, _agreement(runner, case)

    for size in usable[:2]:
        case_at(size)
    is_delicate = any(node.op.needs_exact_input for node in runner.plan.graph.nodes)
    while True:
        least = min(LEAST_SNR[precision], candidate.judge)
        checked = _two_of(checks(runner), least, may_pass_over=is_delicate)
        if not checked:
            raise RuntimeError("the model cannot be captured: at each length that was tried it goes another way")
        found = worst_of([agreement for _, agreement in checked])
        if found.reaches(least):
            case = next((case for case, _ in checked if not _has_silence(case.args)), checked[0][0])
            agrees = partial(_agrees, example, runner, case.size, least)
            return Verified(runner, found.snr, floors_of(case.args, agrees) if runner.may_leave_range else {})

        if precision not in _SAFER:
            raise RuntimeError(
                f"the accelerated model does not agree with the original: even in fp32 it {found}. A model that keeps "
                "state between calls, or draws random numbers outside torch, cannot be accelerated"
            )
        safer = _SAFER[precision] if arguments.device.type == "cuda" else "fp32"
        warnings.warn(f"snakefuse: in {precision} the model {found}; moving to {safer}", stacklevel=11)
        precision, runner = safer, _compiling(candidate.plan(safer), backend)


def _two_of(checks: Iterator[_Check], snr: float, may_pass_over: bool) -> list[_Check]:
    """The first two. But a search may settle a tie otherwise than the original, and over a long input the original's
    own running sum loses its precision. With either in the graph, any two that agree will do."""
    first = list(islice(checks, 2))
    good = list(islice((each for each in chain(first, checks) if each[1].reaches(snr)), 2)) if may_pass_over else []
    return good if len(good) == 2 else first


def _compiling(plan: ModelPlan, backend: str | None) -> Runner:
    runner = Runner(plan, backend)
    runner.workspace.binding(runner.plan.arguments.size).compile_ahead()
    return runner


def _case(example: Example, size: Size, args: Sequence[Any]) -> _Case:
    copies = [each.clone() if isinstance(each, Tensor) else each for each in args]
    # Operators of ours in the original would follow torch's TF32 switches. As compositions they follow the sandbox.
    judge = Context("reference" if tensors_in(copies)[0].is_cuda else None, ())
    with example.autocast.entered(), Sandbox(), switched_to(judge):
        return _Case(size, args, flatten(example.model(*copies))[0])


def _agrees(example: Example, runner: Runner, size: Size, snr: float, args: Sequence[Any]) -> bool:
    """True too where a call would find out by itself that it needs the original."""
    with suppress(OtherPathError):
        with Sandbox():
            results = runner.run_batch(args, size)
        case = _case(example, size, args)
        return not case.is_finite or agreement_of(results, case.expected).reaches(snr)
    return True


def _agreement(runner: Runner, case: _Case) -> Agreement:
    with Sandbox():
        results = runner.run_batch(case.args, case.size)
    return agreement_of(results, case.expected)


def inputs_at(arguments: Arguments, size: Size) -> list[Any]:
    """An example of zeros would prove little, so at another size it is noise."""
    args = arguments.resized(size)
    with Sandbox():
        for each in args if size != arguments.size else ():
            if _has_silence([each]):
                each.normal_()
    return args


def _has_silence(args: Sequence[Any]) -> bool:
    return any(isinstance(each, Tensor) and each.is_floating_point() and not each.any() for each in args)
