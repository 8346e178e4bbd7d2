"""An oscillator's phase in turns: the running sum of its frequency over time, less the whole turns.

In floats such a sum loses a bit each time that it doubles, and after minutes its sine is noise. So it is taken in fixed
point, where whole turns simply overflow. That is exact, in any order and at any length.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snakefuse.ir.composition import zero_tails
from snakefuse.ir.graph import Value
from snakefuse.ir.operator import Operator, Reach
from snakefuse.ir.step import StepBuilder
from snakefuse.ir.types import Type, require

SUM_BITS, RESULT_BITS = 48, 24  # after the point. Frequencies down to 2^-25 turns to a row are held exactly.


@dataclass(frozen=True)
class Phase(Operator):
    """In [0, 1), and NaN from the first row on that is not finite."""

    dtype: torch.dtype = torch.float32
    # The sum so far, as a second input and output: each channel's high bits, then their low bits, then 1 after a NaN.
    has_state: bool = False
    name = "phase"
    needs_exact_input = True

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, *state = inputs
        require(x.is_timed and x.dtype == torch.float32, "it sums an fp32 signal over time")
        require([each.channels == 3 * x.channels for each in state] == [True] * self.has_state, "it has no such state")
        return [x._replace(dtype=self.dtype), *state]

    def storing(self, dtype: torch.dtype) -> tuple["Phase", torch.dtype]:
        return replace(self, dtype=dtype), torch.float32

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        fractions, low_bits = x.contiguous().frac(), SUM_BITS - RESULT_BITS  # NaN for infinity
        sums = fractions.mul(2.0**SUM_BITS).nan_to_num_(0).long().cumsum_(2)
        nans, states = fractions.mul_(0).cumsum_(2), [each.clone() for each in operands]
        for state in states:
            high, low, is_spoilt = state.chunk(3, 1)
            sums += (high.long() << low_bits) + low.long()
            nans.masked_fill_(is_spoilt > 0, torch.nan)
            high.copy_(sums[..., -1:] >> low_bits & 2**RESULT_BITS - 1)
            low.copy_(sums[..., -1:] & 2**low_bits - 1)
            is_spoilt.copy_(nans[..., -1:].isnan())
        turns = sums.bitwise_right_shift_(low_bits).bitwise_and_(2**RESULT_BITS - 1).float()
        return [nans.add_(turns, alpha=2.0**-RESULT_BITS).to(self.dtype), *states]

    def compose_ragged(self, x: Tensor, operands: Sequence[Tensor], ends: Tensor, output_ends: Tensor) -> list[Tensor]:
        y, *state = self.compose(zero_tails(x, ends), operands)
        return [zero_tails(y, output_ends), *state]

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        return [Reach()] * len(inputs)

    def add_to_step(self, step: StepBuilder, inputs: Sequence[Value]) -> Sequence[Value]:
        x, before = step.starting_with(inputs[0], 0), step.carried(3 * inputs[0].channels)
        y, after = step.build.add_node(replace(self, has_state=True), [x, before])
        step.carry(before, after)
        return [y]
