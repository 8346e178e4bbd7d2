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
    start: int  # a frame, at most 0. Quanta counted from there end just as rows of the output become ready.
    first_steady_row: int  # of the output: the first on which the padding at the signal's start has no bearing
    conditions: list[Condition]  # that the frames so far must meet for that padding to be known

    def rate(self, length: Length) -> int:
        """Rows to a quantum."""
        return length.slope * self.quantum // length.divisor


def timing_of(graph: Graph, output: Value, reaches: dict[Node, Sequence[Reach]]) -> Timing:
    ready: dict[Value, Length] = {}
    steady: dict[Value, int] = {}
    conditions = []
    for node in (each for each in graph.nodes if each.length != ONE):
        rows, first = node.length, 0
        for value, reach in zip(node.inputs, reaches.get(node, ()), strict=True):
            if value in ready:
                rows = rows.minimum((ready[value] * reach.up - (reach.future + 1)) // reach.down + 1)
                spoilt = (steady[value] + reach.end_rows - 1) * reach.up + 1 + reach.past
                first = max(first, ceil_div(spoilt, reach.down))
                conditions += [Condition(ready[value] - reach.start_rows, operator.ge)] * (reach.start_rows > 0)
        # The parts of an assembly are written side by side, so they wait for the slowest.
        for value in (*node.outputs, *(node.inputs if isinstance(node.op, Assembly) else ())):
            ready[value], steady[value] = rows, first

    quantum = math.lcm(*(len(each.offsets) for value, rows in ready.items() for each in (value.length, rows)))
    offsets = ready[output].offsets
    return Timing(ready, quantum, -(-offsets.index(max(offsets)) % quantum), steady[output], conditions)


def reaches_of(graph: Graph) -> dict[Node, Sequence[Reach]]:
    """Raises UnstreamableError, naming the node, if one has no bounded reach."""
    reaches: dict[Node, Sequence[Reach]] = {}
    for node in (each for each in graph.nodes if not isinstance(each.op, Source)):
        try:
            if node.length != ONE:
                reaches[node] = node.op.reach(node.input_types)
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
