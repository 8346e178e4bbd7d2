"""A run of a signal's channels."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from snakefuse.ir.operator import Reach, View
from snakefuse.ir.types import Type, require


@dataclass(frozen=True)
class ChannelSlice(View):
    start: int
    channels: int
    name = "channel slice"

    @property
    def corner(self) -> tuple[int, int]:
        return self.start, 0

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (x,) = inputs
        require(0 <= self.start < self.start + self.channels <= x.channels, "it takes channels that x does not have")
        return [x._replace(channels=self.channels)]

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        return [x.narrow(1, self.start, self.channels)]

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        return [Reach()]
