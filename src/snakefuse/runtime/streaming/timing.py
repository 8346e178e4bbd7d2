"""Whether a plan can stream, and when each row of each buffer is determined."""

import math
import operator
from typing import NamedTuple, NoReturn

from snakefuse.frontends.torch.length import FRAMES, ONE, Condition, Length
from snakefuse.frontends.torch.steps import Buffer, Step, Window
from snakefuse.frontends.torch.trace import Call, expect, pick, refs_in
from snakefuse.geometry import ceil_div
from snakefuse.reference.antialias import Antialias
from snakefuse.reference.contraction import Operation
from snakefuse.reference.padding import Pad
from snakefuse.runtime.plan import Plan, Port

NOISES = ("randn", "rand", "randn_like", "rand_like")
_ENDINGS = ("squeeze", "unsqueeze", "cpu", "to", "contiguous", "double")  # which may as well be done piece by piece
_ROUNDING_TRIALS = range(1, 200)  # floats that round the wrong way do so often


class UnstreamableError(RuntimeError):
    pass


class Timing(NamedTuple):
    output: Port
    ending: list[Call]  # torch's calls from that to the model's result
    noises: dict[int, str]  # the imports that are drawn, and by which function
    ready: dict[Buffer, Length]  # the rows that no later frame can change, nor the signal's end
    quantum: int  # the fewest frames that add whole rows to every buffer
    start: int  # a frame, at most 0. Quanta counted from there end just as rows of the output become ready.
    settled: int  # the first row of the output on which the start of the signal has no bearing
    opening: int  # the frames from which on the ordinary plan takes every length, and its left padding is known

    def rate(self, length: Length) -> int:
        """Rows to a quantum."""
        return length.slope * self.quantum // length.divisor


def timing_of(plan: Plan) -> Timing:
    calls = {index: call for stage in plan.stages for index, call, _ in stage.calls}
    imports = [port for stage in plan.stages for port in stage.imports]
    steps = [step for stage in plan.stages for step in stage.steps]
    _check(plan, steps)
    output, ending = _output(plan, calls)
    noises = {port.index: calls[port.index].name for port in imports if port.index in calls}
    for index, call in calls.items():
        if (index in noises and call.name not in NOISES) or call.function is expect:
            _refuse_call(call, calls)

    ready = {port.window.buffer: port.window.length for port in imports if port.window.length != ONE}
    settled = dict.fromkeys(ready, 0)
    conditions = [*plan.conditions]
    for step in (each for each in steps if each.length != ONE):
        windows = [each for each in step.operands if isinstance(each, Window) and each.length != ONE]
        pairs = [(ready[each.buffer], settled[each.buffer]) for each in windows]
        if step.x.length != ONE:
            pairs.append(_through(step, ready[step.x.buffer], settled[step.x.buffer]))
        for buffer in (each.buffer for each in step.outputs):
            for rows, first in pairs:
                ready[buffer] = ready.get(buffer, buffer.length).minimum(rows)
                settled[buffer] = max(settled.get(buffer, 0), first)
        if isinstance(pad := step.operation, Pad) and pad.left > 0 and pad.mode != "zeros":
            conditions.append(Condition(ready[step.x.buffer] - (pad.left if pad.mode == "reflect" else 0), operator.gt))

    quantum = math.lcm(*(len(each.offsets) for buffer, rows in ready.items() for each in (buffer.length, rows)))
    offsets = ready[output.window.buffer].offsets
    start = -(-offsets.index(max(offsets)) % quantum)
    opening = max(map(_met_from, conditions), default=1)
    return Timing(output, ending, noises, ready, quantum, start, settled[output.window.buffer], opening)


def antialias_reach(step: Step) -> tuple[int, int]:
    """How many rows it reads before and after the one that it writes."""
    assert isinstance(step.operation, Antialias)
    resampling = step.operation.resampling
    (up, down), ratio = resampling.taps(step.operands), resampling.ratio
    shift = (up - ratio) // 2
    return (up - 1 - shift + (down - 1) // 2) // ratio, (down // 2 + shift) // ratio


def _through(step: Step, ready: Length, settled: int) -> tuple[Length, int]:
    """From x's to the outputs'."""
    operation = step.operation
    if isinstance(operation, Operation):
        assert step.weight is not None
        (stride, left, *_), span = operation.spec, operation.spec.span(step.weight.shape[2])
        if operation.spec.transposed:
            return ready * stride - left, (settled - 1) * stride + span - left
        return (ready + left - span) // stride + 1, ceil_div(settled + left, stride)
    if isinstance(operation, Pad):
        # At the signal's end, the padding copies rows from before the last that was ready.
        right = int((step.length - step.x.length - operation.left).bounds[1])
        copied = right + 1 if right > 0 and operation.mode != "zeros" else 0
        return ready + operation.left, settled + operation.left + copied
    before, after = antialias_reach(step) if isinstance(operation, Antialias) else (0, 0)
    return ready - after, settled + before


def _check(plan: Plan, steps: list[Step]) -> None:
    for step in steps:
        node = step.description.partition(" + ")[0]
        if step.length != ONE and step.outputs[0].length == ONE:
            _refuse(node, "it needs statistics of the whole signal, as instance norm does")
        if any(isinstance(each, Length) for each in step.operands):
            _refuse(node, "it computes with the length of the whole signal")
        if isinstance(step.operation, Pad) and step.operation.mode == "circular":
            _refuse(node, "it pads the signal's start with its end")
    for condition, reason in plan.conditions.items():
        if not condition.is_met_when_long:
            _refuse("forward", f"for some long inputs {reason}")
    for agrees, reason in plan.roundings:  # a stream cannot know where it will end
        if wrong := next((frames for frames in _ROUNDING_TRIALS if not agrees(frames)), None):
            _refuse("forward", f"at {wrong} frames {reason}")
    for index, argument in enumerate(plan.arguments.each):
        if argument.length and argument.length != FRAMES * argument.length.slope:
            _refuse(f"argument {index}", "its length is no whole multiple of the first argument's")


def _output(plan: Plan, calls: dict[int, Call]) -> tuple[Port, list[Call]]:
    exports = {port.index: port for stage in plan.stages for port in stage.exports}
    results = refs_in(plan.results)
    ending: list[Call] = []
    if len(results) != 1:
        _refuse("forward", f"it returns {len(results)} tensors, and a stream has one")
    index = results[0]
    while index in calls:
        if calls[index].name not in _ENDINGS or len(calls[index].refs) != 1:
            _refuse_call(calls[index], calls)
        ending.insert(0, calls[index])
        index = calls[index].refs[0]
    if index not in exports or exports[index].window.length == ONE:
        _refuse("forward", "its result is no signal that the kernels make")
    return exports[index], ending


def _met_from(condition: Condition) -> int:
    amount = condition.amount
    last_in_doubt = max(map(abs, amount.offsets)) // abs(amount.slope) + 1 if amount.slope else 0
    return next((frames + 1 for frames in range(last_in_doubt, 0, -1) if not condition.is_met(frames)), 1)


def _refuse_call(call: Call, calls: dict[int, Call]) -> NoReturn:
    call = calls[call.refs[0]] if call.function is pick else call
    name = "an `if`" if call.function is expect else call.name.strip("_")
    _refuse(f"{call.scope or 'forward'}: {name}", "it runs in torch, so what it needs of past and future is not known")


def _refuse(node: str, reason: str) -> NoReturn:
    raise UnstreamableError(f"this model cannot stream exactly, because of `{node}`: {reason}")
