"""The sum of a signal over time. Fusion makes it the last step of a pointwise program."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snakefuse.ir.length import Length
from snakefuse.ir.operator import Operator, Reach, UnstreamableError
from snakefuse.ir.types import Type

NEEDS_WHOLE_SIGNAL = "it needs statistics of the whole signal, as instance norm does"


@dataclass(frozen=True)
class Sum(Operator):
    name = "sum"

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (x,) = inputs
        return [Type(torch.float32, x.channels)]

    def length(self, inputs: Sequence[Type]) -> Length:
        return inputs[0].length

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        return [x.sum(-1, keepdim=True, dtype=torch.float32)]

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        raise UnstreamableError(NEEDS_WHOLE_SIGNAL)
