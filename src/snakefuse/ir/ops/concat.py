"""Signals of one length, joined along the channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from snakefuse.ir.operator import Assembly, Reach
from snakefuse.ir.types import Type, require


@dataclass(frozen=True)
class Concat(Assembly):
    name = "join"

    def corners(self, inputs: Sequence[Type]) -> Sequence[tuple[int, int]]:
        return [(start, 0) for start in accumulate((each.channels for each in inputs[:-1]), initial=0)]

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        require(len({each.length for each in inputs}) == 1, "its arguments are equally long only for some inputs")
        require(len({each.dtype for each in inputs}) == 1, "its arguments differ in dtype")
        return [inputs[0]._replace(channels=sum(each.channels for each in inputs))]

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        return [torch.cat([x, *operands], 1)]

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        return [Reach()] * len(inputs)
