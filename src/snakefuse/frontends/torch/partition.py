"""Decides which calls run in torch, and splits the work into stages: torch's calls, then kernels, then torch's again.

A call runs in torch if it is needed and has no signal. So does one whose result goes back to torch before any
convolution: that costs little, and leaves the input of a delicate call, such as an STFT's, bit for bit as it was.
Each call runs as early as it can, so noise is drawn before the first kernel. Draws keep their order.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from snakefuse.frontends.torch.capture import Capture
from snakefuse.frontends.torch.lower import Lowered
from snakefuse.frontends.torch.rules.codes import CODE_DTYPES
from snakefuse.frontends.torch.trace import READ_NO_VALUES, Call, Trace, expect, pick
from snakefuse.frontends.torch.views import View
from snakefuse.ir.graph import Graph, GraphBuilder, Node, Value, ancestry, rewrite
from snakefuse.ir.ops.sources import Input

DRAWS = ("randn", "rand", "randn_like", "rand_like")


class Partition(NamedTuple):
    """Each by the trace's index."""

    calls: dict[int, Call]  # that run in torch, in order
    imports: dict[int, View]  # what torch hands to the graph
    exports: dict[int, View]  # what torch takes from it
    sizes: dict[int, Any]  # those of signals that torch asks for: an int, a Length or the batch
    guesses: dict[int, Any]  # sizes of torch's tensors that the signals count on, to be checked
    stages: dict[int, int]  # of each value that torch has
    graph: Graph  # whose ports are those indices
    in_torch: list[str]  # for the report
    misses: list[str]  # those of them that are no plain random draws, which stay torch's so that a seed means the same


def partition(capture: Capture, lowered: Lowered) -> Partition:
    trace = capture.trace
    views = {index: view for index, view in lowered.views.items() if isinstance(view.value, Value)}
    after_heavy = _after_heavy_work(views)
    results = trace.outputs

    def is_ours(index: int) -> bool:
        if index not in views or views[index].dtype in CODE_DTYPES:  # fp32 holds only the codes that are in range
            return False
        return bool(views[index].signal.inputs) if index in results else views[index].signal.node in after_heavy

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

    relied_on = _relied_on(trace, lowered) - lowered.checked_sizes
    guesses = {i: each for i, each in lowered.numbers.items() if i in relied_on and is_guessed(trace.calls[i].refs[0])}
    need(*guesses)

    calls = {index: call for index, call in trace.calls.items() if index in needed - exports.keys() - sizes.keys()}
    stages = _stages(sorted(needed), calls, exports)

    def staged(build: GraphBuilder, node: Node, inputs: list[Value]) -> list[Value] | None:
        return [build.add(replace(node.op, stage=stages[node.op.port]))] if isinstance(node.op, Input) else None

    graph = rewrite(lowered.build.finish({port: each.signal for port, each in exports.items()}), staged)
    imports = {index: views[index] for index in sorted(imported)}
    with_tensors = capture.seen.keys() | {call.refs[0] for call in calls.values() if call.function is pick}
    lines = {
        index: f"{call.scope + ': ' if call.scope else ''}{call.name.strip('_')}: "
        + lowered.reasons.get(index, "its result goes to torch, and no convolution comes before it")
        for index, call in calls.items()
        if call.function is not pick and index in with_tensors
    }
    misses = [line for index, line in lines.items() if calls[index].name not in DRAWS]
    return Partition(calls, imports, exports, sizes, guesses, stages, graph, [*lines.values()], misses)


def _imports(view: View) -> list[int]:
    return [node.op.port for node in ancestry([view.signal]) if isinstance(node.op, Input)]


def _relied_on(trace: Trace, lowered: Lowered) -> set[int]:
    """The calls that have signals or were settled, and the arithmetic that went into them."""
    found = (lowered.views.keys() - lowered.reasons.keys()) | lowered.settled
    for index, call in reversed(trace.calls.items()):
        if index in found:
            found.update(ref for ref in call.refs if ref not in lowered.reasons)
    return found


def _after_heavy_work(views: dict[int, View]) -> set[Node]:
    """The nodes that are a convolution or its like, or follow one."""
    found: set[Node] = set()
    for node in ancestry(view.signal for view in views.values()):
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
