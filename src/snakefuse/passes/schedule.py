"""Orders a fused graph's kernels so that fewer buffers are alive at once."""

from collections.abc import Iterable, Sequence

from snakefuse.ir.graph import Graph, Node, Value
from snakefuse.ir.ops.pointwise import Pointwise
from snakefuse.passes.storage import Storage


def schedule(graph: Graph) -> Graph:
    """A pointwise kernel waits until its result is read, if what it reads stays alive that long anyway.

    So of several branches that start from one signal, only the one that runs holds its activated copy.
    """
    storage, nodes = Storage(graph), dict[Node, None]()

    def place(values: Iterable[Value]) -> None:
        """Their nodes, if they are not placed yet. So a view or a weight comes just before its first reader."""
        for node in (each.node for each in values if each.node not in nodes):
            place(node.inputs)
            nodes[node] = None

    for stage in storage.stages:
        place(Value(node) for node in _ordered(stage.kernels, storage))
        place(stage.outputs.values())
    return graph._replace(nodes=tuple(nodes))


def _ordered(kernels: Sequence[Node], storage: Storage) -> list[Node]:
    order: list[Node] = []  # last to first
    reads = {node: storage.read_by(node) for node in kernels}
    for node in reversed(kernels):
        place = len(order)
        if isinstance(node.op, Pointwise) and node.types[0].is_timed:
            written = storage.written_by(node)[0]
            reader = next((at for at in reversed(range(place)) if written in reads[order[at]]), place)
            if reader < place - 1:
                kept = {buffer for later in order[: reader + 1] for buffer in reads[later]}
                place = reader + 1 if all(each in kept or not each.type.is_timed for each in reads[node]) else place
        order.insert(place, node)
    return order[::-1]
