"""What a graph from a file must keep to, beyond the verifier's rules. The kernels trust a front end in these things."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch

from snakefuse.expr.program import Program
from snakefuse.ir.graph import Graph, Node
from snakefuse.ir.length import Length, Size
from snakefuse.ir.ops.antialias import Antialias
from snakefuse.ir.ops.attention import UNBOUNDED, Attention
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.ops.lookup import Lookup, books_in
from snakefuse.ir.ops.phase import Phase
from snakefuse.ir.ops.recurrence import Recurrence
from snakefuse.ir.ops.sources import Input, Weight

# What front ends make. The rest come from passes, with state and layouts that only those can vouch for.
_KEYWORDS = "input weight scalar row_count primitive glu sum moments channel_slice concat pad conv antialias lookup"
_KEYWORDS += " argmax attention phase angle recurrence"
_LARGEST_SETTING, _MOST_NODES, _MOST_VALUE_ELEMENTS, _MOST_ELEMENTS = 2**20, 50_000, 2**26, 2**31
_MOST_OPERATIONS = 2**39  # some seconds of a CPU's


def vet(graph: Graph) -> None:
    if len(graph.nodes) > _MOST_NODES:
        raise ValueError("its graph is too large")
    for number, node in enumerate(graph.nodes):
        for fault in _faults(graph, node):
            raise ValueError(f"node {number} ({node.op.keyword}) of its graph {fault}")


def vet_cost(graph: Graph, trial: Size, example: Size) -> None:
    """Of the check at the trial's size, and of the memory that is set aside for the example's."""

    def elements(size: Size) -> list[int]:
        signals = (each for node in graph.nodes for each in node.types if not each.shape)
        return [size.batch * each.channels * each.length.at(size.frames) for each in signals]

    def operations(node: Node) -> int:
        rows = trial.batch * max(each.length.at(trial.frames) for each in (*node.input_types[:1], *node.types))
        weights = sum(math.prod(each.shape) for each in node.input_types if each.shape)
        if isinstance(op := node.op, Attention):
            return rows * node.types[0].channels * min(rows, op.before + op.after + 1)
        is_wide = isinstance(op, (Conv, Antialias, Recurrence))
        stride = op.spec.stride if isinstance(op, Conv) else 1
        return rows * weights * (node.types[0].channels if isinstance(op, Antialias) else 1) // stride * is_wide

    small = elements(trial)
    if max(small) > _MOST_VALUE_ELEMENTS or sum(small) > _MOST_ELEMENTS or max(elements(example)) > _MOST_ELEMENTS:
        raise ValueError("its graph needs too much memory for a few frames")
    if sum(map(operations, graph.nodes)) > _MOST_OPERATIONS:
        raise ValueError("its graph needs too much time for a few frames")


def _faults(graph: Graph, node: Node) -> Iterator[str]:
    op = node.op
    if op.keyword not in _KEYWORDS.split():
        yield "is no operator of a saved model's"
    if not all(map(_is_in_bounds, [op, *node.types])):
        yield "has a setting or a size that is out of bounds"
    if isinstance(op, Input) and (op.stage or op.type.dtype != torch.float32 or op.type.shape):
        yield "is no plain input"
    if isinstance(op, Weight) and not op.type.dtype.is_floating_point:
        yield "holds no floats"
    if isinstance(op, Conv):
        is_plain = op.prologue.is_identity and op.epilogue.is_identity
        if op.name != ("conv_transpose1d" if op.spec.transposed else "conv1d") or not is_plain or op.extra_rows.slope:
            yield "is no plain convolution"
        if min(op.spec.stride, op.spec.dilation, op.spec.groups) < 1 or node.input_types[1].shape[0] % op.spec.groups:
            yield "has a stride, a dilation or groups that cannot be"
    if isinstance(op, Antialias) and not (2 <= op.resampling.ratio <= 64 and len(op.program.outputs) == 1):
        yield "has a ratio or a program that cannot be"
    if isinstance(op, Attention) and min(op.heads, op.key_heads, op.width) < 1:
        yield "has no heads"
    if isinstance(op, (Phase, Recurrence)) and op.has_state:
        yield "has a stream's state"
    if isinstance(op, (Conv, Lookup, Recurrence)) and not isinstance(node.inputs[1].op, Weight):
        yield "has no weight"
    if any(each.shape for each in node.input_types[:1]):
        yield "takes a weight for its signal"
    if isinstance(op, Lookup):
        codes, table, books = node.inputs
        numbers = graph.weights[books.op.key] if isinstance(books.op, Weight) else torch.tensor(math.nan)
        if numbers.dtype != torch.float32 or not (numbers == numbers.clamp(-(2**24), 2**24).round()).all():
            yield "has books that are no whole numbers"
        for channel, low, high, offset in books_in(numbers):
            if not (0 <= channel < codes.channels and low + offset >= 0 and high + offset <= table.type.shape[1]):
                yield "would read past its codes or its table"


def _is_in_bounds(value: Any) -> bool:
    if isinstance(value, Length):
        largest = max(map(abs, (value.slope, *value.offsets)))
        return value.edges is None and value.slope >= 0 and max(largest, value.divisor**2) <= _LARGEST_SETTING**2
    if isinstance(value, Program):  # which `parse` has checked
        return True
    if dataclasses.is_dataclass(value):
        fields = vars(value).items()
        return all(_is_in_bounds(it) or (name in ("past", "future") and it == UNBOUNDED) for name, it in fields)
    if isinstance(value, tuple):
        return (
            all(map(_is_in_bounds, value)) and min(getattr(value, "shape", ()) or [getattr(value, "channels", 1)]) > 0
        )
    return type(value) is not int or abs(value) <= _LARGEST_SETTING
