"""Gathers a stretch of primitives into one pointwise program."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from snakefuse.expr.program import Node, Output, Program, parse, spell
from snakefuse.ir.graph import Value, ancestry
from snakefuse.ir.ops.primitive import Primitive
from snakefuse.ir.ops.sources import Constant, Scalar

# Well inside a program's limits, since a kernel that holds more than this spills.
_MAX_PRIMITIVES, _MAX_LEAVES = 96, 10


class Stretch(NamedTuple):
    """Pointwise work that one kernel can hold."""

    primitives: list[Value]  # in order
    leaves: list[Value]  # what they read, but for scalars
    is_whole: bool  # if not, some leaves are primitives that had no room


def stretch_of(roots: Sequence[Value], is_inlined: Callable[[Value], bool]) -> Stretch:
    """Goes back from the roots, latest first, for as long as one kernel can hold it all."""
    primitives: list[Value] = []
    leaves: list[Value] = []
    pending, is_whole = set(roots), True
    while pending:
        value = max(pending, key=lambda each: (each.node.serial, each.number))
        pending.remove(value)
        if isinstance(value.op, Primitive) and is_inlined(value):
            read = sum(not isinstance(each.op, Scalar) for each in pending | set(value.inputs))
            if (len(primitives) < _MAX_PRIMITIVES and len(leaves) + read <= _MAX_LEAVES) or _is_fixed(value):
                primitives.append(value)
                pending.update(value.inputs)
                continue
            is_whole = False
        if not isinstance(value.op, Scalar):
            leaves.append(value)
    return Stretch(primitives[::-1], leaves[::-1], is_whole)


def _is_fixed(value: Value) -> bool:
    """No kernel could store it, as it reads no buffer."""
    return all(isinstance(node.op, (Primitive, Constant)) for node in ancestry([value], through=Primitive))


def program_of(
    stretch: Stretch, x: Value, outputs: Sequence[tuple[Value, torch.dtype | None]], sums: bool = False
) -> tuple[Program, list[Value]]:
    """The program whose input is the leaf `x`, and its operands."""
    operands = [leaf for leaf in stretch.leaves if leaf != x]
    nodes = [Node("input"), *(Node("load", slot=slot) for slot in range(len(operands)))]
    numbers = {value: index for index, value in enumerate([x, *operands])}
    constants: list[float] = []
    for value in stretch.primitives:
        for each in value.inputs:
            if isinstance(each.op, Scalar) and numbers.setdefault(each, len(nodes)) == len(nodes):
                nodes.append(Node("const", slot=len(constants)))
                constants.append(each.op.value)
        numbers[value] = len(nodes)
        nodes.append(Node(value.op.name, tuple(numbers[each] for each in value.inputs)))
    results = tuple(Output(numbers[value], dtype, sums) for value, dtype in outputs)
    # Parsing simplifies it.
    return parse(spell(Program(tuple(nodes), results, tuple(constants), len(operands)))), operands
