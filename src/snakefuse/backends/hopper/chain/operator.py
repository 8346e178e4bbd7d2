"""One or two convolutions that keep the width, with the layers around them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snakefuse.expr.program import Program
from snakefuse.geometry import ConvSpec
from snakefuse.ir.composition import zero_tails
from snakefuse.ir.ops.conv import UNCHANGED, Conv
from snakefuse.ir.ops.moments import Moments
from snakefuse.ir.ops.pointwise import Pointwise
from snakefuse.ir.types import Type


@dataclass(frozen=True)
class Chain(Conv):
    """`prologue` and a convolution; in a pair, `between` and a second; then the bias and `epilogue`.

    Its inputs are x, the weights, the three programs' operands in that order, and any bias. What a convolution reads
    is rounded to its weight's dtype.
    """

    between: Program = UNCHANGED
    second: ConvSpec | None = None  # it keeps the length
    measured: int | None = None  # the output whose moments follow the epilogue's outputs

    @property
    def weight_count(self) -> int:  # type: ignore[override]
        return 2 if self.second else 1

    @property
    def first_operand(self) -> int:
        return super().first_operand + self.between.operand_count

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        outputs = super().types([inputs[0]._replace(dtype=inputs[1].dtype), *inputs[1:]])
        return [*outputs, *[Type(torch.float32, inputs[0].channels)] * (2 * (self.measured is not None))]

    def zeros_read(self, inputs: Sequence[Type]) -> int:
        return 0

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        rows = x.shape[2], self.spec.output_length(x.shape[2], operands[0].shape[2])
        return self.compose_ragged(x, operands, *(torch.full((len(x),), each, device=x.device) for each in rows))

    def compose_ragged(self, x: Tensor, operands: Sequence[Tensor], ends: Tensor, output_ends: Tensor) -> list[Tensor]:
        weights, rest = operands[: self.weight_count], operands[self.weight_count :]
        split, last = self.prologue.operand_count, self.prologue.operand_count + self.between.operand_count
        x = Pointwise(self.prologue).compose_ragged(x, rest[:split], ends, ends)[0].to(weights[0].dtype)
        if self.second:
            first = Conv(self.name, self.spec, epilogue=self.between)
            x = zero_tails(first.compose(x, [weights[0], *rest[split:last]])[0], output_ends)
        closing = Conv(self.name, self.second or self.spec, epilogue=self.epilogue, has_bias=self.has_bias)
        outputs = [zero_tails(each, output_ends) for each in closing.compose(x, [weights[-1], *rest[last:]])]
        if self.measured is not None:
            counts = output_ends.view(-1, 1, 1)
            outputs += Moments().compose_ragged(outputs[self.measured], [counts], output_ends, output_ends)
        return outputs
