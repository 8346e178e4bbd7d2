"""Graphs of real models, and an interpreter that runs one by its operators' compositions alone."""

import torch

from snakefuse.frontends.torch.analyse import analyse
from snakefuse.frontends.torch.capture import Example
from snakefuse.frontends.torch.trace import NO_AUTOCAST
from snakefuse.ir.ops.sources import Input, RowCount, Scalar, Weight
from snakefuse.ir.problem import Problem, TensorInfo


@torch.no_grad()
def graph_of(model, *args, time_dim=-1):
    """As the torch front end makes it. Nothing may stay in torch, so the input ports are the arguments' numbers."""
    partition = analyse(Example(model, list(args), time_dim, NO_AUTOCAST)).partition
    assert not partition.in_torch
    return partition.graph


@torch.no_grad()
def interpret(graph, frames, *inputs):
    """The outputs. Every value is checked against its type."""
    values, batch = {}, len(inputs[0])
    for node in graph.nodes:
        match op := node.op:
            case Input():
                results = [inputs[op.port].reshape(batch, op.type.channels, -1)]
            case Weight():
                results = [graph.weights[op.key]]
            case Scalar():
                results = [torch.full((1, 1, 1), op.value)]
            case RowCount():
                results = [torch.full((batch, 1, 1), op.of.at(frames), dtype=torch.int32)]
            case _:
                results = _composed(node, frames, *(values[each] for each in node.inputs))
        for value, result in zip(node.outputs, results, strict=True):
            assert value.type.shape or (result.dtype, *result.shape[1:]) == (
                value.type.dtype,
                value.channels,
                value.length.at(frames),
            )
            values[value] = result
    return [values[each] for each in graph.outputs.values()]


def _composed(node, frames, x, *operands):
    infos, count = [TensorInfo.of(each) for each in operands], node.op.weight_count
    shape = len(x), node.types[0].channels, node.length.at(frames)
    outputs = [
        TensorInfo((len(x), each.channels, each.length.at(frames)), (0, 0, 0), each.dtype) for each in node.types
    ]
    problem = node.op.fit(Problem(node.op, x.device, TensorInfo.of(x), infos[count:], outputs, shape, infos[:count]))
    results = problem.operation.compose(x.expand(problem.x.shape), operands)
    return [each if each.dim() == 3 else each[..., None] for each in results]
