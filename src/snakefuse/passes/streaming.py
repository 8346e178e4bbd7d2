"""Derives the graph of a stream's step: the same kernels with no padding, and a History wherever one reads the past.

The step's frames are quanta. Each adds the same number of rows to a value in every step, so each kernel reads and
writes at fixed rows, and one recording serves every step.
"""

from collections import defaultdict
from typing import NamedTuple

from snakefuse.ir.graph import Graph, GraphBuilder, Node, Value, ancestry
from snakefuse.ir.length import FRAMES, ONE, Length
from snakefuse.ir.operator import Operator, Reach, Resizing, View
from snakefuse.ir.ops.history import History
from snakefuse.ir.ops.sources import Input
from snakefuse.ir.ops.time_slice import TimeSlice
from snakefuse.passes.timing import Timing


class _Rows(NamedTuple):
    """Rows of a whole signal, in a stream's first step. Later steps move on by whole quanta."""

    first: int
    length: Length


class _Step(NamedTuple):
    """What a node does in a step."""

    op: Operator
    read: list[_Rows]  # of each input
    written: _Rows


def step_graph(graph: Graph, port: int, timing: Timing) -> Graph:
    """It has one stage, and the one output of this port."""
    needed = set(ancestry([graph.outputs[port]]))
    nodes = [node for node in graph.nodes if node in needed and not isinstance(node.op, View)]

    def new_rows(value: Value) -> _Rows:
        return _Rows(timing.ready[value].at(timing.start), FRAMES * timing.rate(value.length))

    # Last to first, so that all that is read of a value's past is known by its turn.
    past: dict[Value, int] = defaultdict(int)
    steps: dict[Node, _Step] = {}
    for node in (each for each in reversed(nodes) if each.length != ONE):
        step = steps[node] = _step(node, new_rows(Value(node)), max(past[each] for each in node.outputs))
        for value, rows in zip(node.inputs, step.read, strict=True):
            if value.type.is_timed:
                past[value.base] = max(past[value.base], new_rows(value.base).first - rows.first)

    build = GraphBuilder(graph.weights)
    held: dict[Value, tuple[Value, int]] = {}  # what the step has of each value, and the first row of that

    def read(value: Value, rows: _Rows) -> Value:
        if isinstance(value.op, View):
            return build.add(value.op, read(value.inputs[0], rows))
        whole, first = held[value]
        if not value.type.is_timed or (first, whole.length) == rows:
            return whole
        start = rows.first - first
        return build.add(TimeSlice(start, (whole.length - rows.length).at(0) - start), whole)

    for node in nodes:
        op, reads, written = steps.get(node) or _Step(node.op, [_Rows(0, ONE)] * len(node.inputs), _Rows(0, ONE))
        inputs = list(map(read, node.inputs, reads))
        if isinstance(op, Input):
            op = Input(op.port, op.type._replace(length=written.length))
        elif isinstance(op, Resizing):
            op = op.ending_at([each.type for each in inputs], written.length)
        build.label = node.label
        outputs = build.add_node(op, inputs)
        build.label = ""
        for old, new in zip(node.outputs, outputs, strict=True):
            missing = written.first - new_rows(old).first + past[old] if node in steps else 0
            held[old] = (
                (build.add(History(missing), new), written.first - missing) if missing > 0 else (new, written.first)
            )
    return build.finish({port: read(graph.outputs[port], new_rows(graph.outputs[port]))})


def _step(node: Node, new: _Rows, past: int) -> _Step:
    """`new` are the rows that a step adds to its outputs, and `past` how many before those are read."""
    reaches = node.op.reach(node.input_types)
    of_x = reaches[0] if reaches else Reach()
    if op := node.op.unpadded(node.input_types, (new.first * of_x.down - of_x.past) % of_x.up):
        return _Step(op, [_rows_read(reach, new) for reach in reaches], new)
    # It takes the ends of its rows for the signal's, which would spoil a history. So it computes the past rows anew.
    before, after = past + max(0, *(each.past for each in reaches)), max(0, *(each.future for each in reaches))
    rows = _Rows(new.first - before, new.length + before + after)
    return _Step(node.op, [rows] * len(reaches), rows)


def _rows_read(reach: Reach, written: _Rows) -> _Rows:
    first = (written.first * reach.down - reach.past) // reach.up
    last = ((written.length + (written.first - 1)) * reach.down + reach.future) // reach.up
    return _Rows(first, last + (1 - first))
