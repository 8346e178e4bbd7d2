"""Replaces each subgraph that a back end runs as one kernel with one node of that back end's own operator."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from snakefuse.ir.graph import Graph, GraphBuilder, Node, Value, rewrite
from snakefuse.ir.operator import Operator, Programmed


class Claim(NamedTuple):
    """`op` on `inputs` takes the place of `nodes`."""

    nodes: Sequence[Node]
    op: Operator
    inputs: Sequence[Value]
    fewest_rows: int = 0  # in a stream's step with fewer, over all its items, the separate kernels fill a GPU better
    inner_results: Sequence[Value] = ()  # that it gives too, before the last node's outputs

    @property
    def results(self) -> list[Value]:
        return [*self.inner_results, *self.nodes[-1].outputs]


Claimer = Callable[[Node], Claim | None]  # is asked of each kernel, for a subgraph that ends with it


def apply_claims(graph: Graph, claim: Claimer) -> Graph:
    """A claim is granted unless an earlier one has one of its nodes, or a value from inside it is needed outside it
    that it does not give, or not in time."""
    readers, places = _readers(graph), {node: place for place, node in enumerate([*graph.nodes, None])}
    taken: set[Node] = set()

    def rule(build: GraphBuilder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        found = claim(node) if node.is_kernel else None
        if not found or not taken.isdisjoint(found.nodes):
            return None
        inner = [value for each in found.nodes[:-1] for value in each.outputs]
        is_closed = all(
            reader in found.nodes or (value in found.inner_results and places[reader] > places[node])
            for value in inner
            for reader in readers[value]
        )
        if not is_closed or any(each in inner for each in found.inputs):
            return None
        taken.update(found.nodes)
        build.label = "; then ".join(each.label for each in found.nodes)
        results = build.add_node(found.op, [build.moved[each] for each in found.inputs])
        build.moved.update(zip(found.inner_results, results, strict=False))
        return results[len(found.inner_results) :]

    claimed = rewrite(graph, rule)
    return _without_unread_outputs(claimed) if taken else graph


def _readers(graph: Graph) -> dict[Value, set[Node | None]]:
    """None is the front end."""
    readers: dict[Value, set[Node | None]] = defaultdict(set)
    for node in graph.nodes:
        for each in node.inputs:
            readers[each].add(node)
    for each in graph.outputs.values():
        readers[each].add(None)
    return readers


def _without_unread_outputs(graph: Graph) -> Graph:
    """A claim may compute for itself what an earlier kernel's program had stored for it."""
    readers = _readers(graph)

    def rule(build: GraphBuilder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        op, read = node.op, [each.number for each in node.outputs if readers[each]]
        if not (isinstance(op, Programmed) and len(read) < len(node.types) == len(op.program.outputs)):
            return None
        program, slots = op.program.part([op.program.outputs[each] for each in read])
        inputs[op.operand_inputs] = [inputs[op.first_operand + each] for each in slots]
        kept = dict(zip(read, build.add_node(op.with_program(program), inputs), strict=True))
        return [kept.get(each.number, each) for each in node.outputs]

    return rewrite(graph, rule)
