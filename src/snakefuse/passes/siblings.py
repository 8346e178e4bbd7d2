"""Merges the linear layers that read one vector, such as a style, into one. Alone, each is too small for a launch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import Graph, GraphBuilder, Node, Value, rewrite
from snakefuse.ir.ops.channel_slice import ChannelSlice
from snakefuse.ir.ops.conv import Conv


def merge_siblings(graph: Graph) -> Graph:
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in filter(_is_linear, graph.nodes):
        readers[node.inputs[0]].append(node)
    slices: dict[Node, Value] = {}

    def rule(build: GraphBuilder, node: Node, inputs: list[Value]) -> Sequence[Value]:
        outputs = [slices[node]] if node in slices else node.on(inputs)
        for old, new in zip(node.outputs, outputs, strict=True):
            if len(layers := readers.get(old, [])) > 1:  # they run as soon as the vector is there
                slices.update(zip(layers, _merged(build, layers, new), strict=True))
        return outputs

    return rewrite(graph, rule)


def _is_linear(node: Node) -> bool:
    if not isinstance(node.op, Conv):
        return False
    x, weight, *_ = node.input_types
    return node.op.spec == ConvSpec() and not x.is_timed and weight.shape[2] == 1


def _merged(build: GraphBuilder, layers: list[Node], x: Value) -> Iterator[Value]:
    """What stands for each layer."""
    weights, biases = [], []
    for layer in layers:
        weight, *bias = map(build.tensor_of, layer.inputs[1:])
        weights.append(weight)
        biases.append(bias[0].flatten() if bias else weight.new_zeros(len(weight), dtype=torch.float32))
    build.label = f"{layers[0].label} and {len(layers) - 1} more"
    weight_and_bias = build.weight("weight", torch.cat(weights)), build.column("bias", torch.cat(biases))
    merged, start = build.add(Conv("conv1d", has_bias=True, is_exact=True), x, *weight_and_bias), 0
    for layer, weight in zip(layers, weights, strict=True):
        build.label = layer.label
        yield build.add(ChannelSlice(start, len(weight)), merged)
        start += len(weight)
