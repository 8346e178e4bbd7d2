"""A stream's state, as an operator: the last rows of a signal, kept from one step to the next."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from snakefuse.ir.operator import Assembly
from snakefuse.ir.types import Type


@dataclass(frozen=True)
class History(Assembly):
    """The last `rows` rows of its own output in the step before, and then x. In a stream's first step they are zero."""

    rows: int
    name = "history"

    @property
    def state_rows(self) -> int:
        return self.rows

    def corners(self, inputs: Sequence[Type]) -> Sequence[tuple[int, int]]:
        return [(0, self.rows)]

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (x,) = inputs
        return [x._replace(length=x.length + self.rows)]

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        return [F.pad(x, (self.rows, 0))]
