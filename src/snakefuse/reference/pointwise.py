"""A program by itself: `snake`, `clamp`, a `FusedActivation` called on a tensor, and the derivative of each."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from snakefuse.expr.evaluate import evaluate
from snakefuse.expr.program import Program


@dataclass(frozen=True)
class Pointwise:
    program: Program
    name: str  # what `record` and errors call it

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        return evaluate(self.program, x, operands, x.dtype)
