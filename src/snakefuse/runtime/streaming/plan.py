"""Whether a torch model can stream, and what a stream of it needs beside the step's graph."""

from typing import NamedTuple, NoReturn

from snakefuse.frontends.torch.trace import DRAWS, Call, expect, pick, refs_in
from snakefuse.geometry import ceil_div
from snakefuse.ir.length import FRAMES, ONE, Condition
from snakefuse.passes.timing import Timing, reaches_of, refuse, timing_of
from snakefuse.runtime.plan import ROUNDING_TRIALS, ModelPlan
from snakefuse.runtime.ports import Port
from snakefuse.runtime.streaming.timeline import Timeline

_ENDINGS = ("squeeze", "unsqueeze", "cpu", "to", "contiguous", "double")  # which may as well be done piece by piece


class StreamPlan(NamedTuple):
    model: ModelPlan
    timing: Timing
    timeline: Timeline
    inputs: list[Port]  # the arguments that the kernels read
    noises: dict[Port, str]  # the imports that are drawn, and by which function
    output: Port
    ending: list[Call]  # torch's calls from the output to the model's result
    lookahead: int  # in frames
    unplanned: list[int]  # the few short lengths at which the model's code goes another way


def plan_stream(plan: ModelPlan) -> StreamPlan:
    """Raises UnstreamableError, with the cause."""
    calls = {index: call for stage in plan.stages for index, call, _ in stage.calls}
    reaches = reaches_of(plan.graph)
    _check_lengths(plan)
    output, ending = _output(plan, calls)
    imports = {port.index: port for stage in plan.stages for port in stage.imports}
    for index, call in calls.items():
        if (index in imports and call.name not in DRAWS) or call.function is expect:
            _refuse_call(call, calls)

    result = plan.graph.outputs[output.index]
    timing = timing_of(plan.graph, result, reaches)
    least_frames = max(map(_met_from, [*plan.conditions, *timing.conditions]), default=1)
    least_quanta, ready = ceil_div(least_frames - timing.start, timing.quantum), timing.ready[result]
    return StreamPlan(
        plan,
        timing,
        Timeline(timing.start, timing.quantum, least_quanta, ready.at(timing.start), timing.rate(ready), result.length),
        inputs=[port for index, port in imports.items() if index not in calls],
        noises={port: calls[index].name.removesuffix("_like") for index, port in imports.items() if index in calls},
        output=output,
        ending=ending,
        lookahead=max(0, ceil_div(-max(ready.offsets), ready.slope)),
        unplanned=[each for each in range(1, least_frames) if not all(it.is_met(each) for it in plan.conditions)],
    )


def _check_lengths(plan: ModelPlan) -> None:
    for condition, reason in plan.conditions.items():
        if not condition.is_met_when_long:
            refuse("forward", f"for some long inputs {reason}")
    for agrees, reason in plan.roundings:  # a stream cannot know where it will end
        if wrong := next((frames for frames in ROUNDING_TRIALS if not agrees(frames)), None):
            refuse("forward", f"at {wrong} frames {reason}")
    for index, argument in enumerate(plan.arguments.each):
        if argument.length and argument.length != FRAMES * argument.length.slope:
            refuse(f"argument {index}", "its length is no whole multiple of the first argument's")


def _output(plan: ModelPlan, calls: dict[int, Call]) -> tuple[Port, list[Call]]:
    exports = {port.index: port for stage in plan.stages for port in stage.exports}
    results = refs_in(plan.results)
    ending: list[Call] = []
    if len(results) != 1:
        refuse("forward", f"it returns {len(results)} tensors, and a stream has one")
    index = results[0]
    while index in calls:
        if calls[index].name not in _ENDINGS or len(calls[index].refs) != 1:
            _refuse_call(calls[index], calls)
        ending.insert(0, calls[index])
        index = calls[index].refs[0]
    if index not in exports or exports[index].length == ONE:
        refuse("forward", "its result is no signal that the kernels make")
    return exports[index], ending


def _met_from(condition: Condition) -> int:
    amount = condition.amount
    last_in_doubt = max(map(abs, amount.offsets)) // abs(amount.slope) + 1 if amount.slope else 0
    return next((frames + 1 for frames in range(last_in_doubt, 0, -1) if not condition.is_met(frames)), 1)


def _refuse_call(call: Call, calls: dict[int, Call]) -> NoReturn:
    call = calls[call.refs[0]] if call.function is pick else call
    name = "an `if`" if call.function is expect else call.name.strip("_")
    refuse(f"{call.scope or 'forward'}: {name}", "it runs in torch, so what it needs of past and future is not known")
