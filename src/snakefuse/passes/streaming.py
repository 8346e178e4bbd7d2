"""Derives the graph of a stream's step: the same kernels with no padding, and a History wherever one reads the past.

The step's frames are quanta. Each adds the same number of rows to a value in every step, so each kernel reads and
writes at fixed rows, and one recording serves every step.

A value that waits for future rows lags behind the input. So a stream's first steps compute rows before the signal's
start, and its last step rows after its end. Those are made zero, and are then the next convolution's padding:

    row of the signal    -3 -2 -1  0  1  2  3  4  5  6  7  8        with a length of 7, a lag of 3 and a rate of 4
    first step           [0  0  0  x]
    second step                      [x  x  x  x]
    last step                                    [x  x  0  0]

A causal model has no lag, and its first step finds its padding in a history of zeros.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from snakefuse.expr.program import Node as Statement
from snakefuse.expr.program import Program
from snakefuse.ir.graph import Graph, GraphBuilder, Node, Value, ancestry
from snakefuse.ir.length import FRAMES, ONE, Length
from snakefuse.ir.operator import Assembly, Programmed, Reach, Resizing, View
from snakefuse.ir.ops.channel_slice import ChannelSlice
from snakefuse.ir.ops.history import History
from snakefuse.ir.ops.sources import Carried, Input, Ring
from snakefuse.ir.ops.time_slice import TimeSlice
from snakefuse.ir.ops.window import Window
from snakefuse.ir.types import Type
from snakefuse.passes.timing import Timing, refuse

# Ports of the step's own. Each has four channels for an entry. Below these are the ports of what is carried.
EDGES, CURSORS = -1, -2
Entry = TypeVar("Entry")


class Rows(NamedTuple):
    """A window of a signal, in a stream's first step. Later steps move it on by whole quanta."""

    first: int
    length: Length


class Edges(NamedTuple):
    """An entry of the port EDGES. Its channels are the two edges, and then the same moved so that the first is 0."""

    signal: Length  # in the model's frames
    window: Rows


class Cursor(NamedTuple):
    """An entry of the port CURSORS: see `StepBuilder.cursor`."""

    window: Rows
    kept: int  # rows from before a step
    size: int  # of the ring
    block: int


class Rings(NamedTuple):
    """How large to make the rings."""

    slots: int
    quanta: int  # the most that a step takes
    device: torch.device


class StepGraph(NamedTuple):
    graph: Graph  # it has one stage
    edges: list[Edges]
    cursors: list[Cursor]
    rings: dict[str, Cursor]  # by their keys among the weights


def step_graph(graph: Graph, port: int, timing: Timing, rings: Rings | None) -> StepGraph:
    """For the one output of this port. With no `rings`, keys and values are a History like any other."""
    builder = _Builder(graph, port, timing, rings)
    for node in builder.nodes:
        builder.add(node)
    return builder.finish()


class _Builder:
    """An `ir.step.StepBuilder` for one node after another."""

    def __init__(self, graph: Graph, port: int, timing: Timing, rings: Rings | None) -> None:
        self._port, self._output, self._timing, self._rings = port, graph.outputs[port], timing, rings
        self.build, self.has_rings = GraphBuilder(graph.weights), rings is not None
        needed = set(ancestry([self._output]))
        self.nodes = [node for node in graph.nodes if node in needed and not isinstance(node.op, View)]
        self._held: dict[Value, tuple[Value, int]] = {}  # what the step has of each value, and the first row of that
        self._made = StepGraph(graph, [], [], {})
        self._outputs: dict[int, Value] = {}
        self._masks: dict[Length, tuple[Value, Rows]] = {}  # by the signals' length
        # Their number is not known yet, so `finish` narrows these.
        self._tables = {each: self.build.add(Input(each, Type(torch.float32, 2**30))) for each in (EDGES, CURSORS)}

        self._past: dict[Value, int] = defaultdict(int)  # the rows before the new ones that are read
        self._masked: set[Value] = set()  # which must be zero past the signal's ends
        for node in (each for each in reversed(self.nodes) if each.length != ONE):
            for value, reach in zip(node.inputs, node.op.reach_in_step(node.input_types, self.has_rings), strict=True):
                if value.type.is_timed:
                    first = self._new_rows(value).first
                    past = first - _rows_read(reach, self._new_rows(Value(node))).first
                    self._past[value.base] = max(self._past[value.base], past)
                    # A history is checked for overflow, so none may keep what was made of nothing.
                    self._masked.update([value.base] * (first < 0 and max(past, reach.past) > 0))
            if node.inputs and node.op.zeros_read(node.input_types):
                self._masked.add(node.inputs[0].base)
            if isinstance(node.op, Assembly) and Value(node) in self._masked:
                self._masked.remove(Value(node))
                self._masked.update(node.inputs)

    def add(self, node: Node) -> None:
        build, self._node = self.build, node
        if node.length == ONE:
            outputs = node.on([self._read(each) for each in node.inputs])
            self._held |= {old: (new, 0) for old, new in zip(node.outputs, outputs, strict=True)}
            return
        self._written, reaches = self._new_rows(Value(node)), node.op.reach_in_step(node.input_types, self.has_rings)
        self._reads = [_rows_read(each, self._written) for each in reaches]
        self.rows, inputs = self._written.length, list(map(self._read, node.inputs, self._reads))
        build.label = node.label
        outputs = list(node.op.add_to_step(self, inputs) or self._add_plainly(node, inputs))
        for old, new in zip(node.outputs, outputs, strict=True):
            if old in self._masked and not isinstance(new.op, (Window, Programmed)):
                new = build.add(Window(self.rows), new, self.output_edges(), self.output_edges())
            past = self._past[old]
            self._held[old] = build.add(History(past), new) if past else new, self._written.first - past

    def finish(self) -> StepGraph:
        made, moved = self._made, dict[Value, Value]()
        outputs = {self._port: self._read(self._output, self._new_rows(self._output)), **self._outputs}
        widths = {EDGES: 4 * len(made.edges), CURSORS: 4 * len(made.cursors)}
        for node in ancestry(outputs.values()):
            if isinstance(node.op, Input) and node.op.port in widths:
                moved[Value(node)] = self.build.add(Input(node.op.port, Type(torch.float32, widths[node.op.port])))
            else:
                moved.update(zip(node.outputs, node.on([moved[each] for each in node.inputs]), strict=True))
        return made._replace(graph=self.build.finish({port: moved[each] for port, each in outputs.items()}))

    # What operators ask for

    def edges(self, before: int = 0) -> Value:
        first, length = self._reads[0]
        return self._edges_of(Edges(self._node.inputs[0].length, Rows(first - before, length + before)))

    def output_edges(self) -> Value:
        return self._edges_of(Edges(self._node.length, self._written))

    def starting_with(self, x: Value, value: float) -> Value:
        if self._reads[0].first == 0:
            return x
        whole = self._edges_of(Edges(self._node.length - self._written.first, Rows(0, self.rows)))  # to the same end
        return self.build.add(Window(self.rows, value=value), x, self.edges(), whole)

    def cursor(self, ring_rows: int, block: int) -> Value:
        size = ring_rows + self.rows.at(self._rings.quanta if self._rings else 1)
        self._cursor = Cursor(self._written, ring_rows, size, block)
        return self.build.add(ChannelSlice(4 * _number(self._made.cursors, self._cursor), 4), self._tables[CURSORS])

    def ring(self, channels: int, dtype: torch.dtype) -> Value:
        assert self._rings
        key, shape = f"ring.{len(self._made.rings)}", (self._rings.slots, self._cursor.size, channels)
        ring = self.build.weights[key] = torch.empty(shape, dtype=dtype, device=self._rings.device).mT
        self._made.rings[key] = self._cursor
        return self.build.add(Ring(key, Type(dtype, len(ring), shape=tuple(ring.shape))))

    def carried(self, channels: int) -> Value:
        return self.build.add(Carried(CURSORS - 1 - len(self._outputs), Type(torch.float32, channels)))

    def carry(self, carried: Value, value: Value) -> None:
        assert isinstance(carried.op, Carried)
        self._outputs[carried.op.port] = value

    # Operators that say only how far they reach

    def _add_plainly(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        if isinstance(node.op, Input):
            return [self.build.add(Input(node.op.port, node.op.type._replace(length=self.rows)))]
        of_x = node.op.reach(node.input_types)[0]
        op = node.op.unpadded(node.input_types, (self._written.first * of_x.down - of_x.past) % of_x.up)
        if op is None:
            return self._add_padding_itself(node, inputs)
        if isinstance(op, Resizing):
            op = op.ending_at([each.type for each in inputs], self.rows)
        if isinstance(op, Programmed) and not self._masked.isdisjoint(node.outputs):
            inputs.insert(op.operand_inputs.stop, self._mask())
            op = op.with_program(_with_mask(op.program, [each in self._masked for each in node.outputs]))
        return self.build.add_node(op, inputs)

    def _add_padding_itself(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        """It takes the ends of its rows for the signal's. So its rows are cut to the signal, and of its results those
        are dropped that a window's end has spoilt."""
        (x, *operands), window = inputs, self._reads[0]
        if node.length != node.inputs[0].length or any(each.type.is_timed for each in operands):
            refuse(node.label, "it pads by itself, and changes the length or reads two signals")
        entry = Edges(node.length, window)
        cut = replace(x.length, edges=_number(self._made.edges, entry))
        lag = -window.first
        x = self.build.add(Window(cut, shift=1, farthest=lag), x, self.edges(), self._edges_of(entry, are_moved=True))
        back = Window(self.rows, self._written.first + lag, shift=-1, farthest=lag)
        results = self.build.add_node(node.op, [x, *operands])
        return [self.build.add(back, each, self.edges(), self.output_edges()) for each in results]

    def _mask(self) -> Value:
        """One channel, which is zero where the new rows lie outside the signal. All signals of one length share it."""
        signal = self._node.length
        if signal not in self._masks:
            firsts = [self._new_rows(each).first for each in self._masked if each.length == signal]
            window = Rows(min(firsts), self.rows + (max(firsts) - min(firsts)))
            edges, moved = (self._edges_of(Edges(signal, window), each) for each in (False, True))
            count = self.build.add(ChannelSlice(1, 1), moved)  # of the rows inside, so it is not zero in any of them
            self._masks[signal] = self.build.add(Window(window.length), count, edges, edges), window
        mask, window = self._masks[signal]
        return self._cut(mask, window.first, self._written)

    # Rows

    def _new_rows(self, value: Value) -> Rows:
        timing = self._timing
        return Rows(timing.ready[value].at(timing.start), FRAMES * timing.rate(value.length))

    def _read(self, value: Value, rows: Rows | None = None) -> Value:
        if isinstance(value.op, View):
            return self.build.add(value.op, self._read(value.inputs[0], rows))
        whole, first = self._held[value]
        return self._cut(whole, first, rows) if rows and value.type.is_timed else whole

    def _cut(self, whole: Value, first: int, rows: Rows) -> Value:
        if (first, whole.length) == rows:
            return whole
        start = rows.first - first
        return self.build.add(TimeSlice(start, (whole.length - rows.length).at(0) - start), whole)

    def _edges_of(self, entry: Edges, are_moved: bool = False) -> Value:
        start = 4 * _number(self._made.edges, entry) + 2 * are_moved
        return self.build.add(ChannelSlice(start, 2), self._tables[EDGES])


def _rows_read(reach: Reach, written: Rows) -> Rows:
    first = (written.first * reach.down - reach.past) // reach.up
    last = ((written.length + (written.first - 1)) * reach.down + reach.future) // reach.up
    return Rows(first, last + (1 - first))


def _number(entries: list[Entry], entry: Entry) -> int:
    """Its place, where it is added if it is new."""
    if entry not in entries:
        entries.append(entry)
    return entries.index(entry)


def _with_mask(program: Program, are_masked: Sequence[bool]) -> Program:
    """These outputs are zero wherever one more operand is."""
    mask = len(program.nodes)
    nodes = [*program.nodes, Statement("load", slot=program.operand_count)]
    nodes.append(Statement("const", slot=len(program.constants)))
    outputs = list(program.outputs)
    for number in (number for number, is_masked in enumerate(are_masked) if is_masked):
        nodes.append(Statement("where", (mask, outputs[number].node, mask + 1)))
        outputs[number] = outputs[number]._replace(node=len(nodes) - 1)
    return Program(tuple(nodes), tuple(outputs), (*program.constants, 0.0), program.operand_count + 1)
