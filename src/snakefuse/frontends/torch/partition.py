"""Decides which calls run in torch, and splits the work into stages: torch's calls, then kernels, then torch's again.

A call runs in torch if it is needed and has no signal. So does one whose result goes back to torch before any
convolution: that costs little, and leaves the input of a delicate call, such as an STFT's, bit for bit as it was.
Each call runs as early as it can, so noise is drawn before the first kernel. Draws keep their order.
"""

from typing import Any, NamedTuple

from snakefuse.frontends.torch import ir
from snakefuse.frontends.torch.capture import Capture
from snakefuse.frontends.torch.lower import Lowered
from snakefuse.frontends.torch.trace import READ_NO_VALUES, Call, Trace, expect, pick
from snakefuse.frontends.torch.views import View


class Partition(NamedTuple):
    """Each by the trace's index."""

    calls: dict[int, Call]  # that run in torch, in order
    exports: dict[int, View]  # what torch takes from the kernels
    sizes: dict[int, Any]  # those of signals that torch asks for: an int, a Length or the batch
    guesses: dict[int, Any]  # sizes of torch's tensors that the signals count on, to be checked
    stages: dict[int, int]  # of each value that torch has
    signals: dict[ir.Signal, int]  # that the exports need, in order, with their stages
    in_torch: list[str]  # for the report


def partition(capture: Capture, lowered: Lowered) -> Partition:
    trace = capture.trace
    views = {index: view for index, view in lowered.views.items() if isinstance(view.value, ir.Signal)}
    after_conv, after_any = _descendants(views)
    results = trace.outputs

    def is_ours(index: int) -> bool:
        return index in views and views[index].value in (after_any if index in results else after_conv)

    needed: set[int] = set()
    exports: dict[int, View] = {}
    sizes: dict[int, Any] = {}

    def need(*pending: int) -> None:
        for index in (queue := [*pending]):
            if index in needed:
                continue
            needed.add(index)
            if is_ours(index):
                exports[index] = views[index]
                queue += _imports(views[index])
            elif call := trace.calls.get(index):
                if call.function in READ_NO_VALUES and index in lowered.numbers and is_ours(call.refs[0]):
                    sizes[index] = lowered.numbers[index]
                else:
                    queue += call.refs

    need(*results, *(index for index, call in trace.calls.items() if call.is_random))
    need(*(index for index, call in trace.calls.items() if call.function is expect and index not in lowered.settled))
    imported = {index for view in exports.values() for index in _imports(view)}  # whose shapes are checked anyway

    def is_guessed(tensor: int) -> bool:
        if tensor not in views:
            return tensor in lowered.reasons
        sources = _imports(views[tensor])
        return any(each in lowered.reasons and each not in imported for each in sources)

    relied_on = _relied_on(trace, lowered)
    guesses = {i: each for i, each in lowered.numbers.items() if i in relied_on and is_guessed(trace.calls[i].refs[0])}
    need(*guesses)

    calls = {index: call for index, call in trace.calls.items() if index in needed - exports.keys() - sizes.keys()}
    stages, signals = _stages(sorted(needed), calls, exports)
    with_tensors = capture.seen.keys() | {call.refs[0] for call in calls.values() if call.function is pick}
    in_torch = [
        f"{call.scope + ': ' if call.scope else ''}{call.name.strip('_')}: "
        + lowered.reasons.get(index, "its result goes to torch, and no convolution comes before it")
        for index, call in calls.items()
        if call.function is not pick and index in with_tensors
    ]
    return Partition(calls, exports, sizes, guesses, stages, signals, in_torch)


def _imports(view: View) -> list[int]:
    return [each.index for each in ir.ancestry([view.signal]) if isinstance(each, ir.Imported)]


def _relied_on(trace: Trace, lowered: Lowered) -> set[int]:
    """The calls that have signals or were settled, and the arithmetic that went into them."""
    found = (lowered.views.keys() - lowered.reasons.keys()) | lowered.settled
    for index, call in reversed(trace.calls.items()):
        if index in found:
            found.update(ref for ref in call.refs if ref not in lowered.reasons)
    return found


def _descendants(views: dict[int, View]) -> tuple[set[ir.Signal], set[ir.Signal]]:
    """The signals that follow a convolution, and those that follow any work at all."""
    after_conv: set[ir.Signal] = set()
    signals = ir.ancestry(view.signal for view in views.values())
    for signal in signals:
        filters = isinstance(signal, ir.Conv) and signal.weight.shape[2] > 1 and not signal.is_exact
        if filters or isinstance(signal, ir.Antialias) or after_conv.intersection(signal.inputs):
            after_conv.add(signal)
    return after_conv, {signal for signal in signals if signal.inputs}


def _stages(
    needed: list[int], calls: dict[int, Call], exports: dict[int, View]
) -> tuple[dict[int, int], dict[ir.Signal, int]]:
    stages: dict[int, int] = {}
    signals: dict[ir.Signal, int] = {}
    last_draw = 0
    for index in needed:
        if index in exports:
            for signal in ir.ancestry([exports[index].signal]):
                earlier = (signals[each] for each in signal.inputs)
                signals[signal] = stages[signal.index] if isinstance(signal, ir.Imported) else max(earlier, default=0)
            stages[index] = signals[exports[index].signal] + 1
        elif index in calls:
            stages[index] = max((stages[ref] for ref in calls[index].refs), default=0)
            if calls[index].is_random:
                last_draw = stages[index] = max(stages[index], last_draw)
        else:
            stages[index] = 0
    return stages, dict(sorted(signals.items(), key=lambda item: item[0].serial))
