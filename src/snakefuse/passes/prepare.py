"""Small rewrites that leave fusion only the cases that it knows."""

from collections.abc import Sequence

import torch

from snakefuse.ir.graph import Graph, GraphBuilder, Node, Value, rewrite
from snakefuse.ir.ops.moments import Moments
from snakefuse.ir.ops.primitive import Primitive
from snakefuse.ir.ops.sources import Input, RowCount
from snakefuse.ir.ops.sum import Sum


def decompose(graph: Graph) -> Graph:
    """Replaces each operator that is defined by others with those."""
    return rewrite(graph, lambda build, node, inputs: node.op.decompose(build, inputs))


def copy_inputs(graph: Graph) -> Graph:
    """An input is fp32 and has no zeros after its end, so it goes through a pointwise kernel before a layer."""
    copies: dict[Value, Value] = {}

    def rule(build: GraphBuilder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        is_layer = node.is_kernel and not isinstance(node.op, (Primitive, Sum, Moments))
        if not (is_layer and node.op.storing(torch.half)[1] == torch.half and isinstance(inputs[0].base.op, Input)):
            return None
        if inputs[0] not in copies:
            copies[inputs[0]] = build.add(Primitive("detach"), inputs[0])
        return node.on([copies[inputs[0]], *inputs[1:]])

    return rewrite(graph, rule)


def share_sums(graph: Graph) -> Graph:
    """A norm takes a signal's sum and its moments, which have the sum too. One kernel then gives both."""
    measured = {node.inputs[0] for node in graph.nodes if isinstance(node.op, Moments)}
    moments: dict[Value, list[Value]] = {}

    def rule(build: GraphBuilder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if not (isinstance(node.op, (Sum, Moments)) and node.inputs[0] in measured):
            return None
        if (x := inputs[0]) not in moments:
            moments[x] = build.add_node(Moments(), [x, build.add(RowCount(x.length))])
        return moments[x][: len(node.types)]

    return rewrite(graph, rule)
