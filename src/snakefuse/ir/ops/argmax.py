"""Which channel of each row is the largest. After a product with a codebook, that is the nearest code."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snakefuse.ir.operator import Operator, Reach
from snakefuse.ir.types import Type, require

MAX_CHANNELS = 2**16


@dataclass(frozen=True)
class Argmax(Operator):
    """A whole number in fp32. Of equals it takes the first, and NaN counts as infinity."""

    name = "argmax"
    needs_exact_input = True

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (x,) = inputs
        require(x.channels <= MAX_CHANNELS, f"it searches {x.channels} channels, and kernels take {MAX_CHANNELS}")
        return [Type(torch.float32, 1, x.length)]

    def storing(self, dtype: torch.dtype) -> tuple["Argmax", torch.dtype]:
        return self, torch.float32

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        return [x.nan_to_num(torch.inf, torch.inf, -torch.inf).argmax(1, keepdim=True).float()]

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        return [Reach()]
