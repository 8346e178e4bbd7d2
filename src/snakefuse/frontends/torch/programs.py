"""Prints a stretch of pointwise signals as one program."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from snakefuse.expr.program import Node, Output, Program, parse, spell
from snakefuse.frontends.torch.ir import Constant, Count, Map, Scalar, Signal, ancestry

# Well inside a program's limits, since a kernel that holds more than this spills.
_MAX_MAPS, _MAX_LEAVES = 96, 10


class Stretch(NamedTuple):
    maps: list[Map]  # in order
    leaves: list[Signal]  # what they read, but for scalars
    is_whole: bool  # if not, some leaves are maps that had no room


def stretch_of(roots: Sequence[Signal], is_inlined: Callable[[Map], bool]) -> Stretch:
    """Goes back from the roots, latest first, for as long as one kernel can hold it all."""
    maps: list[Map] = []
    leaves: list[Signal] = []
    pending, is_whole = set(roots), True
    while pending:
        signal = max(pending, key=lambda each: each.serial)
        pending.remove(signal)
        if isinstance(signal, Map) and is_inlined(signal):
            read = sum(not isinstance(each, Scalar) for each in pending | set(signal.inputs))
            if (len(maps) < _MAX_MAPS and len(leaves) + read <= _MAX_LEAVES) or _is_fixed(signal):
                maps.append(signal)
                pending.update(signal.inputs)
                continue
            is_whole = False
        if not isinstance(signal, Scalar):
            leaves.append(signal)
    return Stretch(maps[::-1], leaves[::-1], is_whole)


def _is_fixed(signal: Map) -> bool:
    """No kernel could store it, as it reads no buffer."""
    return all(isinstance(each, (Map, Scalar, Constant, Count)) for each in ancestry([signal], through=Map))


def program_of(
    stretch: Stretch, x: Signal, outputs: Sequence[tuple[Signal, torch.dtype | None]], sums: bool = False
) -> tuple[Program, list[Signal]]:
    """The program whose input is the leaf `x`, and its operands."""
    operands = [leaf for leaf in stretch.leaves if leaf is not x]
    nodes = [Node("input"), *(Node("load", slot=slot) for slot in range(len(operands)))]
    numbers = {signal: index for index, signal in enumerate([x, *operands])}
    constants: list[float] = []
    for signal in stretch.maps:
        for scalar in signal.inputs:
            if isinstance(scalar, Scalar) and numbers.setdefault(scalar, len(nodes)) == len(nodes):
                nodes.append(Node("const", slot=len(constants)))
                constants.append(scalar.value)
        numbers[signal] = len(nodes)
        nodes.append(Node(signal.op, tuple(numbers[each] for each in signal.inputs)))
    results = tuple(Output(numbers[signal], dtype, sums) for signal, dtype in outputs)
    # Parsing simplifies it.
    return parse(spell(Program(tuple(nodes), results, tuple(constants), len(operands)))), operands
