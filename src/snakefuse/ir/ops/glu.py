"""The gated linear unit: the first half of the channels, times the sigmoid of the second half."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch.nn.functional as F
from torch import Tensor

from snakefuse.ir.operator import Operator, Reach
from snakefuse.ir.ops.channel_slice import ChannelSlice
from snakefuse.ir.ops.primitive import Primitive
from snakefuse.ir.types import Type, require

if TYPE_CHECKING:
    from snakefuse.ir.graph import GraphBuilder, Value


@dataclass(frozen=True)
class Glu(Operator):
    name = "glu"

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (x,) = inputs
        require(x.channels % 2 == 0, f"it halves the channels, and there are {x.channels}")
        return [x._replace(channels=x.channels // 2)]

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        return [F.glu(x.float(), 1).to(x.dtype)]

    def decompose(self, build: GraphBuilder, inputs: Sequence[Value]) -> Sequence[Value]:
        """As primitives it runs on every back end, and shares a kernel with the pointwise work around it."""
        (x,) = inputs
        half = x.channels // 2
        value, gate = (build.add(ChannelSlice(start, half), x) for start in (0, half))
        return [build.add(Primitive("mul"), value, build.add(Primitive("sigmoid"), gate))]

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        return [Reach()]
