"""A graph in static single assignment: each node applies an operator to earlier nodes' values. None ever changes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from snakefuse.forks import cached_property
from snakefuse.ir.length import Length
from snakefuse.ir.operator import Assembly, Operator, Source, View
from snakefuse.ir.ops.sources import Input, Weight
from snakefuse.ir.types import Type

_serials = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: Operator
    inputs: tuple[Value, ...]
    types: tuple[Type, ...]  # of its outputs
    label: str = ""  # the module that it came from; once fused, its line in `report()`
    serial: int = field(default_factory=_serials.__next__, init=False)  # greater than those of its inputs' nodes

    @property
    def outputs(self) -> list[Value]:
        return [Value(self, number) for number in range(len(self.types))]

    @property
    def input_types(self) -> list[Type]:
        return [each.type for each in self.inputs]

    @cached_property
    def length(self) -> Length:
        """The rows that it computes, before any sum over them."""
        return self.op.length(self.input_types)

    def on(self, inputs: Sequence[Value]) -> list[Value]:
        """The outputs of the same node on other inputs of the same types."""
        return Node(self.op, tuple(inputs), self.types, self.label).outputs

    @property
    def is_kernel(self) -> bool:
        return not isinstance(self.op, (Source, View, Assembly))


class Value(NamedTuple):
    """One output of a node."""

    node: Node
    number: int = 0

    @property
    def type(self) -> Type:
        return self.node.types[self.number]

    @property
    def channels(self) -> int:
        return self.type.channels

    @property
    def length(self) -> Length:
        return self.type.length

    @property
    def op(self) -> Operator:
        return self.node.op

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.node.inputs

    @property
    def base(self) -> Value:
        """The value that it is a view of, or else itself."""
        return self.inputs[0].base if isinstance(self.op, View) else self


class Graph(NamedTuple):
    """Its inputs and outputs are numbered ports, which the front end knows the meaning of."""

    nodes: tuple[Node, ...]  # in the order that they run
    outputs: Mapping[int, Value]  # by port
    weights: Mapping[str, Tensor]  # by name

    @property
    def stages(self) -> dict[Node, int]:
        """The front end works between two stages. A node runs in the stage in which its last input arrives."""
        stages: dict[Node, int] = {}
        for node in self.nodes:
            earlier = (stages[each.node] for each in node.inputs)
            stages[node] = node.op.stage if isinstance(node.op, Input) else max(earlier, default=0)
        return stages


def ancestry(roots: Iterable[Value], through: type[Operator] | None = None) -> list[Node]:
    """The roots' nodes and all that they are made from, in order. With `through`, it goes past only that operator."""
    found, pending = set(), [each.node for each in roots]
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            if through is None or isinstance(node.op, through):
                pending += (each.node for each in node.inputs)
    return sorted(found, key=lambda node: node.serial)


class GraphBuilder:
    def __init__(self, weights: Mapping[str, Tensor] | None = None) -> None:
        self.label = ""  # of the nodes that are added from now on
        self.weights = dict(weights or {})
        self.moved: dict[Value, Value] = {}  # in a rewrite, what stands for each of the old graph's values so far

    def add(self, op: Operator, *inputs: Value) -> Value:
        """A node with one output."""
        (output,) = self.add_node(op, inputs)
        return output

    def add_node(self, op: Operator, inputs: Sequence[Value]) -> list[Value]:
        return Node(op, tuple(inputs), tuple(op.types([each.type for each in inputs])), self.label).outputs

    def weight(self, name: str, tensor: Tensor) -> Value:
        """A tensor that is no signal."""
        return self._named(name, tensor, Type(tensor.dtype, len(tensor), shape=tuple(tensor.shape)))

    def column(self, name: str, values: Tensor) -> Value:
        """A signal with one fixed fp32 value for each channel."""
        return self._named(name, values.reshape(1, -1, 1), Type(torch.float32, values.numel()))

    def tensor_of(self, weight: Value) -> Tensor:
        assert isinstance(weight.op, Weight)
        return self.weights[weight.op.key]

    def finish(self, outputs: Mapping[int, Value]) -> Graph:
        """With only the nodes and the weights that these need."""
        nodes = tuple(ancestry(outputs.values()))
        keys = [node.op.key for node in nodes if isinstance(node.op, Weight)]
        return Graph(nodes, dict(outputs), {key: self.weights[key] for key in keys})

    def _named(self, name: str, tensor: Tensor, type: Type) -> Value:
        """The name follows the label, and gets a number if that is taken."""
        plain = f"{self.label}.{name}" if self.label else name
        numbered = (f"{plain}.{number}" for number in itertools.count(len(self.weights)))
        key = next(each for each in itertools.chain([plain], numbered) if each not in self.weights)
        self.weights[key] = tensor
        return self.add(Weight(key, type))


def rewrite(graph: Graph, rule: Callable[[GraphBuilder, Node, list[Value]], Sequence[Value] | None]) -> Graph:
    """`rule` gets each node and its new inputs. It returns what stands for the node's outputs, or None to keep it."""
    build = GraphBuilder(graph.weights)
    for node in graph.nodes:
        build.label, inputs = node.label, [build.moved[each] for each in node.inputs]
        build.moved.update(zip(node.outputs, rule(build, node, inputs) or node.on(inputs), strict=True))
    return build.finish({port: build.moved[value] for port, value in graph.outputs.items()})
