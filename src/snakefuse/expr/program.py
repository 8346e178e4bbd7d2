"""A pointwise program: a straight-line DAG over a closed table of primitives.

Programs cross the torch.library boundary as text, which `torch.export` saves with a model, so text of a released
version must always parse. Statements are numbered from 0 and name their arguments by those numbers:

    v1;input;load 0;add 0 1;const 0.5;mul 2 3;store 4 same;sum 2

Nothing in the text reaches generated source except through the tables below, or as an integer.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import torch

VERSION = "v1"
IDENTITY = f"{VERSION};input;store 0 same"

MAX_NODES = 256
MAX_OPERANDS = 16
MAX_OUTPUTS = 8

# Every value is an fp32 number. Comparisons give 1 or 0, and `min` and `max` keep NaN.
ARITY = {
    **dict.fromkeys(["neg", "abs", "floor", "round", "sqrt", "exp", "expm1", "log", "log1p"], 1),
    **dict.fromkeys(["sin", "cos", "sin_squared", "atan", "tanh", "sigmoid", "erf"], 1),
    **dict.fromkeys(["to_float16", "to_bfloat16", "detach"], 1),
    **dict.fromkeys(["add", "sub", "mul", "div", "pow", "min", "max", "lt", "le", "eq"], 2),
    "where": 3,
}

# A GPU's instructions for one element, roughly; 1 for the primitives not listed.
_INSTRUCTIONS = {"div": 4, "exp": 8, "sin_squared": 8, "sigmoid": 12, "sin": 14, "cos": 14, "tanh": 18}
_INSTRUCTIONS |= {"expm1": 22, "log": 22, "erf": 26, "atan": 26, "log1p": 30, "pow": 70}

DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
    "bool": torch.bool,
    "uint8": torch.uint8,
    "int8": torch.int8,
    "int16": torch.int16,
    "int32": torch.int32,
    "int64": torch.int64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Node(NamedTuple):
    """A primitive applied to earlier nodes, or a leaf: `input`, or `load` or `const` with its `slot`."""

    op: str
    args: tuple[int, ...] = ()
    slot: int = 0


class Output(NamedTuple):
    """A node that is stored whole or summed over the last axis. `dtype` None stands for the input's."""

    node: int
    dtype: torch.dtype | None = None
    is_sum: bool = False


@dataclass(frozen=True)
class Program:
    """Constants are kept apart from the nodes: kernels take them as arguments, so a new value compiles nothing."""

    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    constants: tuple[float, ...]
    operand_count: int

    @property
    def is_identity(self) -> bool:
        return self.nodes == (Node("input"),) and self.outputs == (Output(0),)

    def after_bias(self) -> "Program":
        """The same program, applied to its input plus one more operand."""
        head = (Node("input"), Node("load", slot=self.operand_count), Node("add", (0, 1)))
        tail = tuple(node._replace(args=tuple(arg + 2 for arg in node.args)) for node in self.nodes[1:])
        outputs = tuple(output._replace(node=output.node + 2) for output in self.outputs)
        return replace(self, nodes=head + tail, outputs=outputs, operand_count=self.operand_count + 1)

    def part(self, outputs: Sequence[Output], start: int = 0) -> tuple["Program", list[int]]:
        """The program that goes from node `start` to these outputs, and the slots of the operands that it still reads.

        Raises ValueError if they depend on the input by another way too.
        """
        live = {each.node for each in outputs}
        for index in reversed(range(len(self.nodes))):
            live.update(self.nodes[index].args if index in live and index != start else ())
        if start and 0 in live:
            raise ValueError(f"the outputs do not follow from node {start} alone")
        numbers = {old: new for new, old in enumerate([start, *sorted(live - {start})])}
        kept = [self.nodes[old] for old in numbers if old != start]
        slots = {op: [*dict.fromkeys(each.slot for each in kept if each.op == op)] for op in ("load", "const")}
        nodes = (
            Node(op, tuple(numbers[each] for each in args), slots[op].index(slot) if op in slots else 0)
            for op, args, slot in kept
        )
        results = tuple(each._replace(node=numbers[each.node]) for each in outputs)
        constants = tuple(self.constants[each] for each in slots["const"])
        return Program((Node("input"), *nodes), results, constants, len(slots["load"])), slots["load"]

    def instructions(self, nodes: Iterable[int]) -> int:
        """What these nodes cost for one element."""
        return sum(_INSTRUCTIONS.get(self.nodes[index].op, 1) for index in nodes)

    def dependents(self, sources: Iterable[int]) -> set[int]:
        """The given nodes, and all that are computed from them."""
        found = set(sources)
        for index, node in enumerate(self.nodes):
            if found.intersection(node.args):
                found.add(index)
        return found


@lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    """Check program text against the closed tables, and simplify it."""
    version, *statements = text.split(";")
    if version != VERSION or statements[:1] != ["input"]:
        raise ValueError(f"not a program that this release can read: it starts with {text[:20]!r}, not 'v1;input'")
    nodes = [Node("input")]
    outputs: list[Output] = []
    constants: list[float] = []
    for statement in statements[1:]:
        try:
            match statement.split(" "):
                case ["load", slot]:
                    nodes.append(Node("load", slot=_below(MAX_OPERANDS, slot)))
                case ["const", value]:
                    nodes.append(Node("const", slot=len(constants)))
                    constants.append(float(value))
                case ["store", node, dtype] if dtype == "same" or dtype in DTYPES:
                    outputs.append(Output(_below(len(nodes), node), DTYPES.get(dtype)))
                case ["sum", node]:
                    outputs.append(Output(_below(len(nodes), node), is_sum=True))
                case [op, *args] if ARITY.get(op) == len(args):
                    nodes.append(Node(op, tuple(_below(len(nodes), arg) for arg in args)))
                case _:
                    raise ValueError("no such statement")
        except ValueError as error:
            raise ValueError(f"bad program statement {statement[:40]!r}: {error}") from None
    if len(nodes) > MAX_NODES or not 1 <= len(outputs) <= MAX_OUTPUTS:
        raise ValueError(
            f"a program has at most {MAX_NODES} nodes and 1 to {MAX_OUTPUTS} outputs, "
            f"got {len(nodes)} and {len(outputs)}"
        )
    operand_count = max((node.slot + 1 for node in nodes if node.op == "load"), default=0)
    program = Program(tuple(nodes), tuple(outputs), tuple(constants), operand_count)
    return _drop_unused(_fuse_sine_squares(program))


def spell(program: Program) -> str:
    """The text that parses to `program`."""
    statements = [VERSION]
    for node in program.nodes:
        leaves: dict[str, Iterable[float]] = {
            "load": [node.slot],
            "const": program.constants[node.slot : node.slot + 1],
        }
        statements.append(" ".join([node.op, *map(repr, leaves.get(node.op, node.args))]))
    for output in program.outputs:
        dtype = "same" if output.dtype is None else DTYPE_NAMES[output.dtype]
        statements.append(f"sum {output.node}" if output.is_sum else f"store {output.node} {dtype}")
    return ";".join(statements)


def _below(limit: int, word: str) -> int:
    if not 0 <= int(word) < limit:
        raise ValueError(f"{int(word)} is not below {limit}")
    return int(word)


def _fuse_sine_squares(program: Program) -> Program:
    """sin² has period π and no sign to restore, which makes it cheaper than the sine alone."""
    nodes = list(program.nodes)
    for index, node in enumerate(nodes):
        if node.op == "mul" and node.args[0] == node.args[1] and nodes[node.args[0]].op == "sin":
            nodes[index] = Node("sin_squared", nodes[node.args[0]].args)
    return replace(program, nodes=tuple(nodes))


def _drop_unused(program: Program) -> Program:
    live = {0, *(output.node for output in program.outputs)}
    for index in reversed(range(len(program.nodes))):
        if index in live:
            live.update(program.nodes[index].args)
    renumbered = {old: new for new, old in enumerate(sorted(live))}
    kept = (program.nodes[old] for old in renumbered)
    return replace(
        program,
        nodes=tuple(node._replace(args=tuple(renumbered[arg] for arg in node.args)) for node in kept),
        outputs=tuple(output._replace(node=renumbered[output.node]) for output in program.outputs),
    )
