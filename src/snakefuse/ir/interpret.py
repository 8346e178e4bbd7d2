"""Runs a graph by its operators' compositions alone, which is what the graph means."""

from collections.abc import Mapping

import torch
from torch import Tensor

from snakefuse.ir.graph import Graph, Node, Value
from snakefuse.ir.ops.sources import Input, RowCount, Scalar, Weight
from snakefuse.ir.problem import Problem, TensorInfo
from snakefuse.ir.verify import InvalidGraphError


def interpret(graph: Graph, inputs: Mapping[int, Tensor], frames: int) -> dict[int, Tensor]:
    """From and to (batch, channels, rows), by port. Every value is checked against its type."""
    first, values = next(iter(inputs.values())), dict[Value, Tensor]()
    last_uses = {each: node for node in graph.nodes for each in node.inputs if each not in graph.outputs.values()}
    for node in graph.nodes:
        match op := node.op:
            case Input():
                results = [inputs[op.port].to(op.type.dtype)]
            case Weight():
                results = [graph.weights[op.key]]
            case Scalar():
                results = [torch.full((1, 1, 1), op.value, dtype=torch.float32, device=first.device)]
            case RowCount():
                results = [torch.full((len(first), 1, 1), op.of.at(frames), dtype=torch.int32, device=first.device)]
            case _:
                results = _composed(node, frames, *(values[each] for each in node.inputs))
        for value, result in zip(node.outputs, results, strict=True):
            expected = value.type.dtype, value.channels, value.length.at(frames)
            if not value.type.shape and (result.dtype, *result.shape[1:]) != expected:
                raise InvalidGraphError(f"{op.keyword} in {node.label!r} does not give the type that it states")
            values[value] = result
        for each in (each for each in set(node.inputs) if last_uses.get(each) is node):
            del values[each]
    return {port: values[each] for port, each in graph.outputs.items()}


def _composed(node: Node, frames: int, x: Tensor, *operands: Tensor) -> list[Tensor]:
    def info(shape: tuple[int, ...], dtype: torch.dtype) -> TensorInfo:
        return TensorInfo(shape, (0,) * len(shape), dtype)

    (given, *others), count = (info(tuple(each.shape), each.dtype) for each in (x, *operands)), node.op.weight_count
    outputs = tuple(info((len(x), each.channels, each.length.at(frames)), each.dtype) for each in node.types)
    shape = len(x), node.types[0].channels, node.length.at(frames)
    problem = Problem(node.op, x.device, given, tuple(others[count:]), outputs, shape, tuple(others[:count]))
    return [it if it.dim() == 3 else it[..., None] for it in node.op.fit(problem).operation.compose(x, operands)]
