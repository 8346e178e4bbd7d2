"""Graphs of real models, and what they give."""

import torch

from snakefuse.frontends.torch.analyse import analyse
from snakefuse.frontends.torch.capture import Example
from snakefuse.frontends.torch.trace import NO_AUTOCAST
from snakefuse.ir import interpret as interpreter
from snakefuse.ir.ops.sources import Input


@torch.no_grad()
def graph_of(model, *args, time_dim=-1):
    """As the torch front end makes it. Nothing may stay in torch, so the input ports are the arguments' numbers."""
    partition = analyse(Example(model, list(args), time_dim, NO_AUTOCAST)).partition
    assert not partition.in_torch
    return partition.graph


@torch.no_grad()
def interpret(graph, frames, *inputs):
    """The outputs, in order."""
    signals = {
        node.op.port: inputs[node.op.port].reshape(len(inputs[0]), node.op.type.channels, -1)
        for node in graph.nodes
        if isinstance(node.op, Input)
    }
    return list(interpreter.interpret(graph, signals, frames).values())
