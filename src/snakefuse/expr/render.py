"""Prints a program's nodes as assignments. A back end brings a table of spellings and nothing else."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from snakefuse.expr.program import ARITY, Node, Program


@dataclass(frozen=True)
class Language:
    """`assignment` has the fields {name} and {value}; a primitive's spelling has {0}, {1}, ... for its arguments."""

    assignment: str
    primitives: Mapping[str, str]

    def __post_init__(self) -> None:
        if self.primitives.keys() != ARITY.keys():
            raise ValueError(
                f"the table differs from the primitives in {sorted(self.primitives.keys() ^ ARITY.keys())}"
            )

    def assign(self, node: int, value: str) -> str:
        return self.assignment.format(name=name_of(node), value=value)

    def render(self, program: Program, leaf: Callable[[Node], str], only: Iterable[int] | None = None) -> list[str]:
        """One line for each node, or for those in `only`. `leaf` spells `input`, `load` and `const`."""
        lines = []
        for index in range(len(program.nodes)) if only is None else sorted(only):
            node = program.nodes[index]
            value = self.primitives[node.op].format(*map(name_of, node.args)) if node.args else leaf(node)
            lines.append(self.assign(index, value))
        return lines


def name_of(node: int) -> str:
    return f"v{node}"
