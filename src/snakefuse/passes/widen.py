"""A fused graph in fp32, node for node. So a stream that fp16 cannot hold takes its state along as it is."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from snakefuse.ir.graph import Graph, GraphBuilder, Node, Value, rewrite
from snakefuse.ir.operator import Programmed
from snakefuse.ir.ops.sources import Weight


def widen(graph: Graph) -> Graph:
    def rule(build: GraphBuilder, node: Node, inputs: list[Value]) -> Sequence[Value]:
        op = node.op
        if isinstance(op, Weight):
            build.weights[op.key] = graph.weights[op.key].float()
            op = replace(op, type=op.type._replace(dtype=torch.float32))
        elif isinstance(op, Programmed):
            outputs = tuple(each._replace(dtype=torch.float32) for each in op.program.outputs)
            op = op.with_program(replace(op.program, outputs=outputs))
        return build.add_node(op.storing(torch.float32)[0], inputs)

    return rewrite(graph, rule)
