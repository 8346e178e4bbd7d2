"""Decides which calls run in torch, and splits the work into stages: torch's calls, then kernels, then torch's again.

A call runs in torch if it is needed and has no signal. So does one whose result goes back to torch before any
convolution: that costs little, and leaves the input of a delicate call, such as an STFT's, bit for bit as it was.
Each call runs as early as it can, so noise is drawn before the first kernel. Draws keep their order.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse.frontends.torch.capture import Capture, Seen
from snakefuse.frontends.torch.lower import Lowered
from snakefuse.frontends.torch.rules.codes import CODE_DTYPES
from snakefuse.frontends.torch.sizes import BATCH, size_at
from snakefuse.frontends.torch.trace import DRAWS, READ_NO_VALUES, Call, Ref, Trace, expect, pick
from snakefuse.frontends.torch.views import View, first_signal
from snakefuse.ir.graph import Graph, GraphBuilder, Node, Value, ancestry, rewrite
from snakefuse.ir.length import Size
from snakefuse.ir.ops.argmax import Argmax
from snakefuse.ir.ops.channel_slice import ChannelSlice
from snakefuse.ir.ops.concat import Concat
from snakefuse.ir.ops.primitive import Primitive
from snakefuse.ir.ops.sources import Constant, Input


@dataclass(frozen=True)
class Hollow:
    """A tensor of which only the shape and the layout are read, as by `randn_like`."""

    shape: tuple[Any, ...]  # as in `Partition.sizes`
    seen: Seen

    def at(self, size: Size) -> Tensor:
        shape = [size_at(each, size) for each in self.shape]
        return torch.empty_permuted(shape, self.seen.order, dtype=self.seen.dtype, device=self.seen.device)


class Partition(NamedTuple):
    """Each by the trace's index."""

    calls: dict[int, Call]  # that run in torch, in order
    imports: dict[int, View]  # what torch hands to the graph
    exports: dict[int, View]  # what torch takes from it
    sizes: dict[int, Any]  # those of signals that torch asks for: an int, a Length, Items or a Hollow
    guesses: dict[int, Any]  # sizes of torch's tensors that the signals count on, to be checked
    stages: dict[int, int]  # of each value that torch has
    graph: Graph  # whose ports are those indices
    in_torch: list[str]  # for the report
    misses: list[str]  # those of them that are no plain random draws, which stay torch's so that a seed means the same
    share_in_torch: float  # of the work
    complaint: str  # if most of the work stays in torch, what to tell the user


def partition(capture: Capture, lowered: Lowered) -> Partition:
    signals = {index: signal for index, view in lowered.views.items() if (signal := view.exported)}
    views, results = lowered.views, capture.trace.outputs
    after_heavy = _after_heavy_work(signals.values())
    needed: set[int] = set()
    exports: dict[int, View] = {}
    sizes: dict[int, Any] = {}

    def is_ours(index: int) -> bool:
        if index not in signals or (views[index].dtype in CODE_DTYPES and not _are_found_codes(signals[index])):
            return False
        return bool(signals[index].inputs) if index in results else signals[index].node in after_heavy

    @cache
    def guessed_sources(tensor: int) -> list[int]:
        sources = _imports(views[tensor]) if tensor in views else [tensor]
        return [each for each in sources if each in lowered.reasons and each not in lowered.certain]

    def hollowed(index: int, call: Call) -> Call:
        """Noise need not wait for the signal whose shape it has."""
        like = call.args[0].index if call.name in DRAWS and call.args and type(call.args[0]) is Ref else -1
        if not call.name.endswith("_like") or like not in signals or not signals[like].inputs or guessed_sources(like):
            return call
        extents = {"b": BATCH, "c": signals[like].channels, "t": signals[like].length, "1": 1}
        sizes[-index] = Hollow(tuple(map(extents.__getitem__, views[like].axes)), views[like].seen)
        return call._replace(args=(Ref(-index), *call.args[1:]))

    trace = capture.trace._replace(calls={index: hollowed(index, call) for index, call in capture.trace.calls.items()})

    def need(*pending: int) -> None:
        for index in (queue := [*pending]):
            if index in needed:
                continue
            needed.add(index)
            if is_ours(index):
                exports[index] = views[index]
                queue += _imports(views[index])
            elif call := trace.calls.get(index):
                is_size = call.function in READ_NO_VALUES and index in lowered.numbers
                if is_size and (is_ours(call.refs[0]) or (call.refs[0] in views and not guessed_sources(call.refs[0]))):
                    sizes[index] = lowered.numbers[index]
                else:
                    queue += call.refs

    need(*results, *(index for index, call in trace.calls.items() if call.is_random))
    need(*(index for index, call in trace.calls.items() if call.function is expect and index not in lowered.settled))
    imported = {index for view in exports.values() for index in _imports(view)}  # whose shapes are checked anyway

    relied_on = _relied_on(capture.trace, lowered) - lowered.checked_sizes
    guesses = {
        index: number
        for index, number in lowered.numbers.items()
        if index in relied_on and not imported.issuperset(guessed_sources(trace.calls[index].refs[0]))
    }
    need(*guesses)

    calls = {index: call for index, call in trace.calls.items() if index in needed - exports.keys() - sizes.keys()}
    stages = _stages(sorted(needed), calls, exports)

    def staged(build: GraphBuilder, node: Node, inputs: list[Value]) -> list[Value] | None:
        return [build.add(replace(node.op, stage=stages[node.op.port]))] if isinstance(node.op, Input) else None

    graph = rewrite(lowered.build.finish({port: signals[port] for port in exports}), staged)
    imports = {index: views[index] for index in sorted(imported)}
    with_tensors = capture.seen.keys() | {call.refs[0] for call in calls.values() if call.function is pick}
    lines = {
        index: f"{call.scope + ': ' if call.scope else ''}{call.name.strip('_')}: "
        + lowered.reasons.get(index, "its result goes to torch, and no convolution comes before it")
        for index, call in calls.items()
        if call.function is not pick and index in with_tensors
    }
    drawn = _drawn(calls, capture.seen, lowered.build.device)
    misses = [line for index, line in lines.items() if index not in drawn]
    complaint = "the whole model stays in torch; report() says why"
    share = sum(call.work for call in calls.values()) / max(1, sum(call.work for call in trace.calls.values()))
    share, complaint = (share, _complaint(share, calls, lowered.reasons)) if exports else (1.0, complaint)
    return Partition(
        calls, imports, exports, sizes, guesses, stages, graph, [*lines.values()], misses, share, complaint
    )


def _drawn(calls: dict[int, Call], seen: dict[int, Seen], device: torch.device) -> set[int]:
    """The plain draws. Of one that a model makes on the CPU, also what it does to that before it reaches the GPU."""
    found: set[int] = set()
    for index, call in calls.items():
        tensors = [each for each in call.refs if each in seen]
        if call.name in DRAWS or (tensors and all(each in found and seen[each].device != device for each in tensors)):
            found.add(index)
    return found


def _complaint(share: float, in_torch: dict[int, Call], reasons: dict[int, str]) -> str:
    if share <= 0.5:
        return ""
    index = max(in_torch, key=lambda each: in_torch[each].work)
    module, cause = in_torch[index].scope or "forward", reasons.get(index, "no convolution comes before it")
    return f"{share:.0%} of the work stays in torch, the most of it in `{module}`: {cause}. report() has the rest"


def _imports(view: View) -> list[int]:
    return [node.op.port for node in ancestry([first_signal(view.value)]) if isinstance(node.op, Input)]


def _are_found_codes(value: Value) -> bool:
    """By a search. Of an argument's codes, fp32 holds only those that are in range."""
    is_passed_on = isinstance(value.op, (Primitive, ChannelSlice, Concat))
    return all(map(_are_found_codes, value.inputs)) if is_passed_on else isinstance(value.op, (Argmax, Constant))


def _relied_on(trace: Trace, lowered: Lowered) -> set[int]:
    """The calls that have signals or were settled, and the arithmetic that went into them."""
    found = (lowered.views.keys() - lowered.reasons.keys()) | lowered.settled
    for index, call in reversed(trace.calls.items()):
        if index in found:
            found.update(ref for ref in call.refs if ref not in lowered.reasons)
    return found


def _after_heavy_work(signals: Iterable[Value]) -> set[Node]:
    """The nodes that are a convolution or its like, or follow one."""
    found: set[Node] = set()
    for node in ancestry(signals):
        if node.op.is_heavy(node.input_types) or any(each.node in found for each in node.inputs):
            found.add(node)
    return found


def _stages(needed: list[int], calls: dict[int, Call], exports: dict[int, View]) -> dict[int, int]:
    stages: dict[int, int] = {}
    last_draw = 0
    for index in needed:
        if index in exports:
            stages[index] = 1 + max((stages[each] for each in _imports(exports[index])), default=0)
        elif index in calls:
            stages[index] = max((stages[ref] for ref in calls[index].refs), default=0)
            if calls[index].is_random:
                last_draw = stages[index] = max(stages[index], last_draw)
        else:
            stages[index] = 0
    return stages
