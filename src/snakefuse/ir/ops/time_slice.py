"""A run of a signal's rows. In a stream's step, it gives each kernel just the rows that it reads."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from snakefuse.ir.operator import View
from snakefuse.ir.types import Type, require


@dataclass(frozen=True)
class TimeSlice(View):
    """All but the first `start` rows and the last `dropped`. Unlike a Pad that crops, it has no zeros after its end."""

    start: int
    dropped: int
    name = "time slice"

    @property
    def corner(self) -> tuple[int, int]:
        return 0, self.start

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (x,) = inputs
        require(min(self.start, self.dropped) >= 0, "it takes rows that x does not have")
        return [x._replace(length=x.length - (self.start + self.dropped))]

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        return [x[..., self.start : x.shape[-1] - self.dropped]]
