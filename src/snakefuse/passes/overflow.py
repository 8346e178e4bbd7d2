"""Makes sure that an overflow in fp16 reaches the output, where one sum finds it.

A convolution hands an infinity on, or makes NaN of it. But tanh or a clamp would turn it into a plausible sample. A
program that can do so gets `+ 0 * x`, which is NaN if x is not finite, and otherwise changes nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import torch

from snakefuse.expr.evaluate import evaluate
from snakefuse.expr.program import Node, Program
from snakefuse.ir import graph as ir
from snakefuse.ir.operator import Programmed, Source


def show_overflow(graph: ir.Graph) -> ir.Graph:
    """What comes from outside the graph has not overflowed here, and may well be infinite."""

    def rule(build: ir.GraphBuilder, node: ir.Node, inputs: list[ir.Value]) -> Sequence[ir.Value] | None:
        if not isinstance(op := node.op, Programmed):
            return None
        suspects = tuple(not isinstance(each.base.op, Source) for each in (inputs[0], *inputs[op.operand_inputs]))
        return build.add_node(op.with_program(_showing(op.program, suspects)), inputs)

    return ir.rewrite(graph, rule)


@lru_cache(1024)
def _showing(program: Program, suspects: tuple[bool, ...]) -> Program:
    """`suspects` says of the input, and then of each operand, whether it may have overflowed."""
    nodes, outputs = list(program.nodes), list(program.outputs)
    leaves = {index: 1 + node.slot for index, node in enumerate(nodes) if node.op == "load"} | {0: 0}
    for index, place in leaves.items():
        hidden = _hides(program, place) if suspects[place] else []
        for number in (number for number, does in enumerate(hidden) if does):
            if program.outputs[number].node in program.dependents([index]):
                zero = len(nodes)
                nodes += [Node("const", slot=len(program.constants)), Node("mul", (index, zero))]
                nodes += [Node("add", (outputs[number].node, zero + 1))]
                outputs[number] = outputs[number]._replace(node=zero + 2)
    if len(nodes) == len(program.nodes):
        return program
    return replace(program, nodes=tuple(nodes), outputs=tuple(outputs), constants=(*program.constants, 0.0))


def _hides(program: Program, place: int) -> list[bool]:
    """For each output. One sign may vanish, as in ReLU: an overflow before a convolution comes out of it with both."""
    values = [torch.full((3, 1, 1), 0.5, dtype=torch.float32, device="cpu")] * (1 + program.operand_count)
    values[place] = values[place].new_tensor([math.nan, math.inf, -math.inf]).view(3, 1, 1)
    results = (each.isfinite().flatten().tolist() for each in evaluate(program, values[0], values[1:], torch.float32))
    return [of_nan or (of_plus and of_minus) for of_nan, of_plus, of_minus in results]
