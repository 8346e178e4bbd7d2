"""What a norm over time needs of its input. Only an accelerated model runs it, so its kernels are always ragged."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snakefuse.expr.program import VERSION, parse
from snakefuse.ir.length import Length
from snakefuse.ir.operator import Operator, Reach, UnstreamableError
from snakefuse.ir.ops.pointwise import Pointwise
from snakefuse.ir.ops.sum import NEEDS_WHOLE_SIGNAL
from snakefuse.ir.types import Type

# As two passes. The second one's operands are the first one's sum and the length.
TOTAL = parse(f"{VERSION};input;sum 0")
SQUARED_DEVIATIONS = parse(f"{VERSION};input;load 0;load 1;div 1 2;sub 0 3;mul 4 4;sum 5")


@dataclass(frozen=True)
class Moments(Operator):
    """x's sum over time, and that of its squared deviations from its mean. Both are (B, C, 1), dense and fp32.

    Its second input is the RowCount of x.
    """

    name = "moments"

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, _ = inputs
        return [Type(torch.float32, x.channels)] * 2

    def length(self, inputs: Sequence[Type]) -> Length:
        return inputs[0].length

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        ends = operands[0].flatten()
        return self.compose_ragged(x, operands, ends, ends)

    def compose_ragged(self, x: Tensor, operands: Sequence[Tensor], ends: Tensor, output_ends: Tensor) -> list[Tensor]:
        total = Pointwise(TOTAL).compose_ragged(x, (), ends, ends)[0][..., None]
        return [total, Pointwise(SQUARED_DEVIATIONS).compose_ragged(x, (total, *operands), ends, ends)[0][..., None]]

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        raise UnstreamableError(NEEDS_WHOLE_SIGNAL)
