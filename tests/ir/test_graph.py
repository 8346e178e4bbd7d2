"""The graph itself: that passes keep its meaning, that its text reads back, and that the verifier finds faults."""

import math
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from ir.graphs import graph_of, interpret
from runtime.networks import C, Layer, networks
from runtime.serving import Codec, codes
from torch import nn

from snakefuse.ir import text
from snakefuse.ir.graph import GraphBuilder, Node, Value
from snakefuse.ir.length import FRAMES, ONE
from snakefuse.ir.ops.channel_slice import ChannelSlice
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.ops.primitive import Primitive
from snakefuse.ir.ops.sources import Input, Scalar
from snakefuse.ir.text import from_text, to_text
from snakefuse.ir.types import Type
from snakefuse.ir.verify import InvalidGraphError, verify
from snakefuse.passes import pipeline
from snakefuse.passes.streaming import Rings, step_graph
from snakefuse.passes.timing import reaches_of, timing_of


def read_back(graph):
    written = to_text(graph)
    again = from_text(written, graph.weights)
    assert to_text(again) == written
    assert [node.types for node in again.nodes] == [node.types for node in graph.nodes]
    return again


@settings(max_examples=12)
@given(networks())
def test_a_graph_means_the_same_after_its_passes_and_its_text(model):
    x, other = torch.randn(1, C, 150), torch.randn(2, C, 97)
    graph = graph_of(model, x)
    fused = pipeline.optimise(graph, torch.float32)
    with torch.no_grad():
        expected = model(other)
    assume(expected.abs().max() < 1e3)
    for each in (graph, fused):
        torch.testing.assert_close(interpret(read_back(each), 97, other)[0], expected, rtol=1e-4, atol=1e-4)

    ((port, output),) = fused.outputs.items()
    timing = timing_of(fused, output, reaches_of(fused))
    read_back(step_graph(fused, port, timing, None).graph)


def test_a_step_with_every_kind_of_state_reads_back():
    graph = pipeline.optimise(graph_of(Codec(), codes(1, 20)), torch.float32)
    ((port, output),) = graph.outputs.items()
    step = step_graph(graph, port, timing_of(graph, output, reaches_of(graph)), Rings(2, 4, torch.device("cpu")))
    assert {"History", "Ring", "Carried", "Window"} <= {type(each.op).__name__ for each in read_back(step.graph).nodes}


def test_norms_styles_and_gates_mean_the_same_too():
    def forward(x, style, conv, scale, shift):
        y = F.glu(F.instance_norm(conv(x)), 1)
        return y * scale(style)[..., None] + shift(style)[..., None] + y.mean(-1, keepdim=True)

    parts = nn.Conv1d(C, 12, 3), nn.Linear(5, 6), nn.Linear(5, 6, bias=False)
    args = torch.randn(2, C, 30), torch.randn(2, 5)
    graph = graph_of(lambda x, style: forward(x, style, *parts), *args, time_dim=(-1, None))
    for each, tolerance in [(graph, 1e-5), (pipeline.optimise(graph, torch.float16), 1e-2)]:
        (got,) = interpret(read_back(each), 30, *args)
        torch.testing.assert_close(got, forward(*args, *parts).detach(), rtol=0, atol=tolerance)


def test_the_documented_text_reads_and_runs():
    written = "\n".join(line[4:] for line in text.__doc__.splitlines() if line.startswith("    ")) + "\n"
    weight, x = torch.randn(512, 80, 7), torch.randn(1, 80, 9)
    graph = from_text(written, {"pre.weight": weight})
    assert to_text(graph) == written
    torch.testing.assert_close(interpret(graph, 9, x)[0], F.conv1d(x, weight, padding=3))
    for saved in ("\ufeff" + written, written.replace("\n", "\r\n"), written.replace("\n", "  \n\n"), written.rstrip()):
        assert to_text(from_text(saved, graph.weights)) == written


def small_graph():
    """Integer codes, scaled, and then a convolution."""
    build = GraphBuilder()
    codes = build.add(Input(0, Type(torch.int32, 4, FRAMES)))
    build.label = 'a "label", with\nanything in it: é {%0}'
    x = build.add(Primitive("mul"), codes, build.add(Scalar(-0.0)))
    x = build.add(Primitive("min"), x, build.add(Scalar(math.inf)))
    return build.finish({1: build.add(Conv("conv1d"), x, build.weight("w", torch.ones(2, 4, 3)))})


def test_a_new_weight_never_takes_an_old_one_s_name():
    build = GraphBuilder({"bias": torch.zeros(1), "bias.2": torch.ones(1)})  # as a pass finds them
    build.column("bias", torch.full((1,), 2.0))
    assert [each.item() for each in build.weights.values()] == [0, 1, 2]


def test_odd_labels_and_numbers_read_back():
    graph = small_graph()
    again = read_back(graph)
    assert [(repr(node.op), node.label) for node in again.nodes] == [(repr(n.op), n.label) for n in graph.nodes]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("graph v1", "graph v2", "starts with 'snakefuse graph v2'"),
        ("= conv(", "= __import__(", "line 8 .* '__import__' is not defined"),
        ("(%0, %1)", "(%0, %9)", "line 4 .* '%9' is not defined"),
        ("%2: float32", "%1: float32", "%1 is defined twice"),
        ("int32[4,n]", "int32[4,n*n]", "'n\\*n' is no length"),
        ("int32[4,n]", "int33[4,n]", "'int33' is not defined"),
        ('"port": 0', '"port": "0"', "must be of the type int, got '0'"),
        ('"port": 0', '"port": 0, "colour": 1', "'colour' is not defined"),
        ('"name": "mul"', '"name": "exec"', "no primitive 'exec'"),
        ("float32[2,n-2]", "float32[2,n]", "its types are not those that its inputs give"),
        ("output 1 =", "output 0 =", "port 0 is taken"),
        ("output 1 =", "result 1 =", "is no node"),
    ],
)
def test_bad_text_is_refused(old, new, cause):
    graph = small_graph()
    assert old in to_text(graph)
    with pytest.raises(InvalidGraphError, match=cause):
        from_text(to_text(graph).replace(old, new), graph.weights)


def with_node(graph, op, inputs, *types):
    return graph._replace(nodes=(*graph.nodes, Node(op, tuple(inputs), types)))


FAULTS = {
    "no earlier node makes": lambda graph, y: graph._replace(nodes=graph.nodes[::-1]),
    "no node of the graph makes it": lambda graph, y: graph._replace(nodes=graph.nodes[:-1]),
    "in the graph twice": lambda graph, y: graph._replace(nodes=(*graph.nodes, y.node)),
    "there is no weight named": lambda graph, y: graph._replace(weights={}),
    "(2, 4, 3)), got (torch.float32, (2, 4, 5))": lambda graph, y: graph._replace(
        weights=dict.fromkeys(graph.weights, torch.ones(2, 4, 5))
    ),
    "channels that x does not have": lambda graph, y: with_node(graph, ChannelSlice(1, 2), [y], y.type),
    "equally long only for some": lambda graph, y: with_node(graph, Primitive("add"), [y, y.inputs[0]], y.type),
    "its weight takes 4 channels, got 2": lambda graph, y: with_node(graph, y.op, [y, y.inputs[1]], y.type),
    "another number of operands": lambda graph, y: with_node(graph, replace(y.op, has_bias=True), y.inputs, y.type),
    "cannot take these 2 inputs": lambda graph, y: with_node(graph, ChannelSlice(0, 1), [y, y], y.type),
    "types are not those": lambda graph, y: with_node(graph, Primitive("sin"), [y], y.type._replace(length=ONE)),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_the_verifier_names_the_fault(cause):
    graph = small_graph()
    verify(graph)
    with pytest.raises(InvalidGraphError, match=re.escape(cause)):
        verify(FAULTS[cause](graph, Value(graph.nodes[-1])))


def test_a_pass_that_breaks_the_graph_is_named(monkeypatch):
    def schedule(graph):
        return graph._replace(nodes=graph.nodes[::-1])

    monkeypatch.setattr(pipeline, "schedule", schedule)
    with pytest.raises(InvalidGraphError, match="after schedule, node 0"):
        pipeline.optimise(
            graph_of(Layer(lambda x, conv: conv(x), nn.Conv1d(C, C, 3)), torch.randn(1, C, 9)), torch.float32
        )
