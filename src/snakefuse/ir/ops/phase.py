"""An oscillator's phase in turns: the running sum of its frequency over time, less the whole turns.

In floats such a sum loses a bit each time that it doubles, and after minutes its sine is noise. So it is taken in fixed
point, where whole turns simply overflow. That is exact, in any order and at any length.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snakefuse.ir.operator import Operator, Reach, UnstreamableError
from snakefuse.ir.types import Type, require

SUM_BITS, RESULT_BITS = 48, 24  # after the point. Frequencies down to 2^-25 turns to a row are held exactly.


@dataclass(frozen=True)
class Phase(Operator):
    """In [0, 1), and NaN from the first row on that is not finite."""

    dtype: torch.dtype = torch.float32
    name = "phase"
    needs_exact_input = True

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (x,) = inputs
        require(x.is_timed and x.dtype == torch.float32, "it sums an fp32 signal over time")
        return [x._replace(dtype=self.dtype)]

    def storing(self, dtype: torch.dtype) -> tuple["Phase", torch.dtype]:
        return Phase(dtype), torch.float32

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        fractions = x.contiguous().frac()  # NaN for infinity
        sums = fractions.mul(2.0**SUM_BITS).nan_to_num_(0).long().cumsum_(2)
        turns = sums.bitwise_right_shift_(SUM_BITS - RESULT_BITS).bitwise_and_(2**RESULT_BITS - 1).float()
        return [fractions.mul_(0).cumsum_(2).add_(turns, alpha=2.0**-RESULT_BITS).to(self.dtype)]

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        raise UnstreamableError("it sums up the whole past")
