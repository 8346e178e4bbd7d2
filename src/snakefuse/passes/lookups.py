"""Merges a sum of code lookups, each perhaps with a projection after it, into one lookup and one projection."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import Graph, GraphBuilder, Node, Value, rewrite
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.ops.lookup import MAX_TABLE_BYTES, Book, Lookup, as_tensor, books_in
from snakefuse.ir.ops.primitive import Primitive
from snakefuse.ir.ops.sources import Scalar


class _Term(NamedTuple):
    lookup: Value
    projection: Value | None


def merge_lookups(graph: Graph) -> Graph:
    uses = Counter(each for node in graph.nodes for each in node.inputs) + Counter(graph.outputs.values())
    sums: dict[Value, list[_Term]] = {}  # each value that is nothing but a sum of such terms
    for node in graph.nodes:
        value, op = Value(node), node.op
        if isinstance(op, Lookup):
            sums[value] = [_Term(value, None)]
        elif isinstance(op, Conv) and isinstance(node.inputs[0].op, Lookup) and _is_projection(op, node):
            sums[value] = [_Term(node.inputs[0], value)]
        elif op == Primitive("add"):
            parts = [each for each in node.inputs if each.op != Scalar(0.0)]
            terms = [term for each in parts for term in sums.get(each, ())]
            kinds = {(term.lookup.inputs[0], term.projection is None) for term in terms}
            if len(kinds) == 1 and all(each in sums and uses[each] == 1 and each.type == value.type for each in parts):
                sums[value] = terms
                sums |= {each: [] for each in parts}  # only the whole sum is merged

    def rule(build: GraphBuilder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        return _merged(build, terms) if len(terms := sums.get(Value(node), [])) > 1 else None

    return rewrite(graph, rule)


def _is_projection(conv: Conv, node: Node) -> bool:
    return conv.spec == ConvSpec() and node.input_types[1].shape[2] == 1 and node.length == node.inputs[0].length


def _merged(build: GraphBuilder, terms: list[_Term]) -> list[Value] | None:
    """Projected lookups each fill columns of their own, so that one product projects them all."""
    projections = [term.projection for term in terms if term.projection]
    width = sum(term.lookup.channels for term in terms) if projections else terms[0].lookup.channels
    tables: dict[object, tuple[int, Tensor]] = {}  # with their first rows
    books = list(_placed(build, terms, tables, width))
    if sum(table.nbytes for _, table in tables.values()) > MAX_TABLE_BYTES:
        return None
    table = torch.cat([table for _, table in tables.values()])
    build.label = terms[0].lookup.node.label
    codes = build.moved[terms[0].lookup.inputs[0]]
    result = build.add(
        Lookup(), codes, build.weight("table", table.T), build.weight("books", as_tensor(books, table.device))
    )
    if not projections:
        return [result]
    weight = torch.cat([build.tensor_of(each.inputs[1]) for each in projections], 1)
    biases = [build.tensor_of(bias) for each in projections for bias in each.inputs[2:]]
    bias = [build.column("bias", torch.stack(biases).sum(0))] if biases else []
    build.label = projections[0].node.label
    return [build.add(Conv("conv1d", has_bias=bool(bias)), result, build.weight("weight", weight), *bias)]


def _placed(
    build: GraphBuilder, terms: list[_Term], tables: dict[object, tuple[int, Tensor]], width: int
) -> Iterator[Book]:
    """Each term's books, once its table is among `tables`. Books that shared a table still do."""
    column = 0
    for lookup, projection in terms:
        _, table, books = lookup.inputs
        if (table, column) not in tables:
            rows = F.pad(build.tensor_of(table).T, (column, width - column - lookup.channels))
            tables[table, column] = sum(len(each) for _, each in tables.values()), rows
        first = tables[table, column][0]
        yield from (book._replace(offset=book.offset + first) for book in books_in(build.tensor_of(books)))
        column += lookup.channels if projection else 0
