"""Finds layer norm and RMS norm by their arithmetic, and makes one kernel of each, where they would take up to five."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from snakefuse.ir.graph import Graph, GraphBuilder, Node, Value, rewrite
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.ops.normalise import MAX_CHANNELS, Normalise
from snakefuse.ir.ops.primitive import Primitive
from snakefuse.ir.ops.sources import Scalar, Weight


class _Norm(NamedTuple):
    op: Normalise
    x: Value
    gain: Tensor
    bias: Tensor


def find_norms(graph: Graph) -> Graph:
    uses = Counter(each for node in graph.nodes for each in node.inputs) + Counter(graph.outputs.values())
    norms: dict[Value, _Norm] = {}
    for value in (Value(node) for node in graph.nodes if isinstance(node.op, Primitive)):
        if norm := _plain_norm(graph, value):
            norms[value] = norm
        for inner, other in _either_way(value, "mul") + _either_way(value, "add"):
            if inner in norms and uses[inner] == 1 and isinstance(other.op, (Scalar, Weight)):
                by = other.op.value if isinstance(other.op, Scalar) else graph.weights[other.op.key].flatten()
                op, x, gain, bias = norms.pop(inner)
                norms[value] = _Norm(op, x, *((gain * by, bias * by) if value.op.name == "mul" else (gain, bias + by)))

    def rule(build: GraphBuilder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if not (norm := norms.get(Value(node))):
            return None
        return [
            build.add(norm.op, build.moved[norm.x], build.column("gain", norm.gain), build.column("bias", norm.bias))
        ]

    return rewrite(graph, rule)


def _plain_norm(graph: Graph, value: Value) -> _Norm | None:
    """If it is y / sqrt(mean(y * y) + eps)."""
    divisions = [_arguments(value, "div")]
    for y, scale in _either_way(value, "mul"):
        one, divisor = _arguments(scale, "div") or (y, y)
        divisions += [(y, divisor)] * (one.op == Scalar(1.0))
    for y, root in filter(None, divisions):
        for variance, eps in (each for total in _arguments(root, "sqrt") for each in _either_way(total, "add")):
            squares, weight = _averaged(graph, variance) or (y, None)
            fits = y.type.is_timed and 1 < y.channels <= MAX_CHANNELS
            if weight is not None and fits and _arguments(squares, "mul") == (y, y) and isinstance(eps.op, Scalar):
                x, mean = _arguments(y, "sub") or (y, y)
                is_centred = (_averaged(graph, mean) or [None])[0] == x
                ones = weight.flatten().float()
                return _Norm(Normalise(eps.op.value, is_centred), x if is_centred else y, ones, torch.zeros_like(ones))
    return None


def _averaged(graph: Graph, value: Value) -> tuple[Value, Tensor] | None:
    """If it is a mean over channels: of what, and the weight of ones that sums it."""
    total, count = _arguments(value, "div") or (value, value)
    if total.op == Conv("conv1d", is_exact=True) and count.op == Scalar(total.inputs[0].channels):
        x, weight = total.inputs
        if isinstance(weight.op, Weight) and weight.type.shape == (1, x.channels, 1):
            return (x, ones) if bool(((ones := graph.weights[weight.op.key]) == 1).all()) else None
    return None


def _arguments(value: Value, primitive: str) -> tuple[Value, ...]:
    return value.inputs if value.op == Primitive(primitive) else ()


def _either_way(value: Value, primitive: str) -> list[tuple[Value, ...]]:
    return [pair, pair[::-1]] if (pair := _arguments(value, primitive)) else []
