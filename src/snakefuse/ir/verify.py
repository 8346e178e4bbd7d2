"""Checks a graph, so that a pass which breaks one is caught at once, and not by a kernel that reads out of bounds."""

from collections.abc import Iterator

from snakefuse.ir.graph import Graph, Node
from snakefuse.ir.ops.sources import Input, Weight
from snakefuse.ir.types import UnsupportedError


class InvalidGraphError(ValueError):
    pass


def verify(graph: Graph) -> None:
    defined: set[Node] = set()
    ports = set(graph.outputs)
    for number, node in enumerate(graph.nodes):
        for fault in _faults(graph, node, defined, ports):
            raise InvalidGraphError(f"node {number} ({node.op.keyword}, {node.label!r}) is wrong: {fault}")
        defined.add(node)
    for port, value in graph.outputs.items():
        if value.node not in defined:
            raise InvalidGraphError(f"output {port} is wrong: no node of the graph makes it")


def _faults(graph: Graph, node: Node, defined: set[Node], ports: set[int]) -> Iterator[str]:
    op = node.op
    if node in defined:
        yield "it is in the graph twice"
    if not defined.issuperset(each.node for each in node.inputs):
        yield "it reads a value that no earlier node makes"
    try:
        if tuple(op.types(node.input_types)) != node.types:
            yield "its types are not those that its inputs give"
    except UnsupportedError as error:
        yield str(error)
    except (ValueError, IndexError, ArithmeticError) as error:
        yield f"it cannot take these {len(node.inputs)} inputs ({error})"
    if isinstance(op, Input):
        if op.port in ports:
            yield f"port {op.port} is taken"
        ports.add(op.port)
    if isinstance(op, Weight):
        tensor, expected = graph.weights.get(op.key), (op.type.dtype, op.type.shape or (1, op.type.channels, 1))
        if tensor is None:
            yield f"there is no weight named {op.key!r}"
        elif (found := (tensor.dtype, tuple(tensor.shape))) != expected:
            yield f"the weight {op.key!r} must be {expected}, got {found}"
