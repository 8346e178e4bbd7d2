"""When each row of each value is determined, as frames arrive. It follows from the operators' reach alone."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from snakefuse.geometry import ceil_div
from snakefuse.ir.graph import Graph, Node, Value
from snakefuse.ir.length import ONE, Condition, Length
from snakefuse.ir.operator import Assembly, Reach, Source, UnstreamableError


class Timing(NamedTuple):
    ready: dict[Value, Length]  # of each timed value, the rows that neither a later frame nor the signal's end changes
    quantum: int  # the fewest frames that add whole rows to every value
    start: int  # a frame, at most 0, with no row ready. Quanta counted from it end just as output rows become ready.
    conditions: list[Condition]  # that the frames so far must meet for the padding at the start to be known

    def rate(self, length: Length) -> int:
        """Rows to a quantum."""
        return length.slope * self.quantum // length.divisor


def timing_of(graph: Graph, output: Value, reaches: dict[Node, Sequence[Reach]]) -> Timing:
    ready: dict[Value, Length] = {}
    conditions = []
    for node in (each for each in graph.nodes if each.length != ONE):
        rows = node.length
        for value, reach in zip(node.inputs, reaches.get(node, ()), strict=True):
            if value in ready:
                rows = rows.minimum((ready[value] * reach.up - (reach.future + 1)) // reach.down + 1)
        for reach in (each for each in reaches.get(node, ()) if each.start_rows):
            conditions.append(Condition(rows + (reach.future - reach.start_rows), operator.ge))
        # The parts of an assembly are written side by side, so they wait for the slowest.
        for value in (*node.outputs, *(node.inputs if isinstance(node.op, Assembly) else ())):
            ready[value] = rows

    quantum = math.lcm(*(len(each.offsets) for value, rows in ready.items() for each in (value.length, rows)))
    offsets = ready[output].offsets
    start = -(-offsets.index(max(offsets)) % quantum)
    early = (ceil_div(rows.at(start) * rows.divisor, rows.slope * quantum) for rows in ready.values() if rows.slope)
    return Timing(ready, quantum, start - quantum * max(0, *early), conditions)


def reaches_of(graph: Graph) -> dict[Node, Sequence[Reach]]:
    """Raises UnstreamableError, naming the node, if one has no bounded reach."""
    reaches: dict[Node, Sequence[Reach]] = {}
    for node in (each for each in graph.nodes if not isinstance(each.op, Source)):
        try:
            if node.length != ONE:
                reaches[node] = node.op.reach(node.input_types)
                if not node.length.slope:
                    raise UnstreamableError("its length does not grow with the input's")
                has_one_rate = all(each.up == each.down for each in reaches[node])
                if not (has_one_rate or node.op.unpadded(node.input_types, 0)):
                    raise UnstreamableError("it changes the rate, and has no form without padding")
            for source in (each.op for each in node.inputs if isinstance(each.op, Source)):
                source.reach(())
        except UnstreamableError as error:
            refuse(node.label.partition(" + ")[0], str(error))
    return reaches


def refuse(culprit: str, reason: str) -> NoReturn:
    raise UnstreamableError(f"this model cannot stream exactly, because of `{culprit}`: {reason}") from None
