"""Which of a fused graph's values have buffers of their own, and where the others lie in those."""

from typing import NamedTuple

from snakefuse.ir.graph import Graph, Node, Value
from snakefuse.ir.length import FRAMES, Length
from snakefuse.ir.operator import Assembly, View
from snakefuse.ir.ops.sources import Carried, Constant, Input, RowCount


class Home(NamedTuple):
    """Where a value starts in a buffer. A buffer goes by the value that fills it."""

    buffer: Value
    channel: int = 0
    row: int = 0

    def moved(self, corner: tuple[int, int]) -> "Home":
        return Home(self.buffer, self.channel + corner[0], self.row + corner[1])


class Stage(NamedTuple):
    """The kernels that run between two turns of the front end."""

    inputs: dict[int, Value]  # by port
    kernels: list[Node]
    outputs: dict[int, Value]  # by port


class Storage:
    def __init__(self, graph: Graph) -> None:
        self.homes = _homes(graph)
        self.buffers = [value for value, home in self.homes.items() if home.buffer == value]
        numbers = graph.stages
        self.stages = [Stage({}, [], {}) for _ in range(1 + max(numbers.values(), default=-1))]
        for node in graph.nodes:
            if isinstance(node.op, Input):
                self.stages[numbers[node]].inputs[node.op.port] = Value(node)
            elif node.is_kernel:
                self.stages[numbers[node]].kernels.append(node)
        for port, value in graph.outputs.items():
            self.stages[numbers[value.node]].outputs[port] = value

        # A stream's state: each buffer whose first rows it fills, with the one whose last rows it is taken from.
        self.states = {
            each: graph.outputs[each.op.port] if isinstance(each.op, Carried) else each
            for each in self.buffers
            if each.op.state_rows
        }

        # Every length that a kernel or a buffer has, and how many zeros are read past it.
        counted = [node.op.of for node in graph.nodes if isinstance(node.op, RowCount)]
        self.margins: dict[Length, int] = dict.fromkeys([FRAMES, *counted, *(each.length for each in self.homes)], 0)
        for node in (node for stage in self.stages for node in stage.kernels):
            length = node.inputs[0].length
            self.margins[length] = max(self.margins[length], node.op.zeros_read(node.input_types))

    def read_by(self, node: Node) -> list[Value]:
        """The buffers."""
        return [self.homes[each].buffer for each in node.inputs if each in self.homes]

    def written_by(self, node: Node) -> list[Value]:
        """The buffers."""
        return [self.homes[each].buffer for each in node.outputs]


def _homes(graph: Graph) -> dict[Value, Home]:
    inside: dict[Value, Home] = {}  # what is written straight into an assembly
    for node in reversed(graph.nodes):
        if isinstance(node.op, Assembly):
            whole = inside.get(Value(node), Home(Value(node)))
            for part, corner in zip(node.inputs, node.op.corners(node.input_types), strict=True):
                assert part not in inside, "a value is written to one place"
                assert part.base == part, "a view is not written"
                inside[part] = whole.moved(corner)

    homes: dict[Value, Home] = {}
    for node in graph.nodes:
        if isinstance(node.op, View):
            homes[Value(node)] = homes[node.inputs[0]].moved(node.op.corner)
        elif not isinstance(node.op, Constant):
            homes |= {each: inside.get(each, Home(each)) for each in node.outputs}
    return homes
