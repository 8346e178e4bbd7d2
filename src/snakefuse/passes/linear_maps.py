"""Folds a linear layer into the convolution before or after it, where nothing lies between and that saves work."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import Graph, GraphBuilder, Node, Value, rewrite
from snakefuse.ir.length import ZERO
from snakefuse.ir.ops.conv import Conv


def fold_linear_maps(graph: Graph) -> Graph:
    uses = Counter(each for node in graph.nodes for each in node.inputs) + Counter(graph.outputs.values())

    def rule(build: GraphBuilder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if not (isinstance(second := node.op, Conv) and isinstance(first := inputs[0].op, Conv)):
            return None
        x, *of_first = inputs[0].inputs
        if (
            uses[node.inputs[0]] > 1
            or max(first.spec.groups, second.spec.groups) > 1
            or second.is_exact > first.is_exact
        ):
            return None
        (inner, inner_bias), (outer, outer_bias) = (
            _matrices(build, first, of_first),
            _matrices(build, second, inputs[1:]),
        )
        # The second one's padding would have to be the first one's bias.
        pads = second.spec.transposed or second.spec.left or second.zeros_read(node.input_types)
        if _is_linear(second, outer):
            kept, taps = first, inner.shape[2]
        elif _is_linear(first, inner) and not (pads and first.has_bias):
            kept, taps = second, outer.shape[2]
        else:
            return None
        # Multiplications to a frame. A transposed convolution's count by its input's rows.
        rows = [
            (each.inputs[0].length if op.spec.transposed else each.length)
            for op, each in ((first, inputs[0].node), (second, node))
        ]
        rates = [each.slope / each.divisor or 1 for each in rows]
        if len(outer) * x.channels * taps * rates[kept is second] > inner.numel() * rates[0] + outer.numel() * rates[1]:
            return None

        weight = torch.einsum("oma,mib->oiab", outer.double(), inner.double()).flatten(2).float()
        folded = [build.weight("weight", weight.transpose(0, 1) if kept.spec.transposed else weight)]
        if has_bias := first.has_bias or second.has_bias:
            folded.append(build.column("bias", (outer.double().sum(2) @ inner_bias + outer_bias).float()))
        is_exact = first.is_exact and second.is_exact
        build.label = " and ".join(filter(None, dict.fromkeys([inputs[0].node.label, node.label])))
        return [build.add(replace(kept, has_bias=has_bias, is_exact=is_exact, is_inverse_dft=False), x, *folded)]

    return rewrite(graph, rule)


def _matrices(build: GraphBuilder, op: Conv, inputs: Sequence[Value]) -> tuple[Tensor, Tensor]:
    """The weight, as (outputs, inputs, taps), and the bias in float64."""
    weight, *bias = map(build.tensor_of, inputs)
    weight = weight.transpose(0, 1) if op.spec.transposed else weight
    return weight, bias[0].flatten().double() if bias else weight.new_zeros(len(weight), dtype=torch.float64)


def _is_linear(op: Conv, weight: Tensor) -> bool:
    return op.spec == ConvSpec() and op.extra_rows == ZERO and weight.shape[2] == 1
