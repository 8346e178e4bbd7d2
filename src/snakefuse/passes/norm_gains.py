"""Folds the gains and biases that follow a norm over time into one of each. AdaIN has three gains and two biases."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from snakefuse.ir.graph import Graph, GraphBuilder, Node, Value, ancestry, rewrite
from snakefuse.ir.ops.moments import Moments
from snakefuse.ir.ops.primitive import Primitive

_MUL, _ADD = Primitive("mul"), Primitive("add")


class _Affine(NamedTuple):
    signal: Value
    gain: Value
    bias: Value | None = None


def fold_norm_gains(graph: Graph) -> Graph:
    """The mean is still subtracted first, or a large one would cost digits."""
    uses = Counter(each for node in graph.nodes for each in node.inputs) + Counter(graph.outputs.values())
    affine: dict[Value, _Affine] = {}

    def rule(build: GraphBuilder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node.op not in (_MUL, _ADD) or sum(each.type.is_timed for each in inputs) != 1:
            return None
        column, timed = sorted(node.inputs, key=lambda each: each.type.is_timed)
        by = build.moved[column]
        if timed not in affine or uses[timed] > 1:
            if node.op == _MUL and any(isinstance(each.op, Moments) for each in ancestry([column], through=Primitive)):
                affine[Value(node)] = _Affine(build.moved[timed], by)
            return None
        signal, gain, bias = affine[timed]
        if node.op == _MUL:
            gain, bias = build.add(_MUL, gain, by), bias and build.add(_MUL, bias, by)
        else:
            bias = build.add(_ADD, bias, by) if bias else by
        affine[Value(node)], scaled = _Affine(signal, gain, bias), build.add(_MUL, signal, gain)
        return [build.add(_ADD, scaled, bias) if bias else scaled]

    return rewrite(graph, rule)
