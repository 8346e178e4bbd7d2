"""Replaces each subgraph that a back end runs as one kernel with one node of that back end's own operator."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from snakefuse.ir.graph import Graph, GraphBuilder, Node, Value, rewrite
from snakefuse.ir.operator import Operator


class Claim(NamedTuple):
    """`op` on `inputs` gives the outputs of the last of `nodes`."""

    nodes: Sequence[Node]
    op: Operator
    inputs: Sequence[Value]
    fewest_rows: int = 0  # in a stream's step with fewer, over all its items, the separate kernels fill a GPU better


def apply_claims(graph: Graph, claim: Callable[[Node], Claim | None]) -> Graph:
    """`claim` is asked of each kernel, for a subgraph that ends with it.

    A claim is granted unless an earlier one has one of its nodes, or a result from inside it is needed outside it.
    """
    readers: dict[Node, set[Node | None]] = defaultdict(set)
    for node in graph.nodes:
        for each in node.inputs:
            readers[each.node].add(node)
    for each in graph.outputs.values():
        readers[each.node].add(None)
    taken: set[Node] = set()

    def rule(build: GraphBuilder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        found = claim(node) if node.is_kernel else None
        if not found or not taken.isdisjoint(found.nodes):
            return None
        inner = set(found.nodes[:-1])
        is_closed = all(readers[each] <= set(found.nodes) for each in inner)
        if not is_closed or any(each.node in inner for each in found.inputs):
            return None
        taken.update(found.nodes)
        build.label = "; then ".join(each.label for each in found.nodes)
        return build.add_node(found.op, [build.moved[each] for each in found.inputs])

    return rewrite(graph, rule)
