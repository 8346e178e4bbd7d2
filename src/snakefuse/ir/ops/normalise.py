"""Layer norm and RMS norm: each row is scaled by its own channels' spread."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.ir.composition import without_autocast
from snakefuse.ir.operator import Operator, Reach
from snakefuse.ir.types import Type, require

MAX_CHANNELS = 8192  # a kernel keeps a whole row in registers


@dataclass(frozen=True)
class Normalise(Operator):
    """y / sqrt(mean(y²) + eps) * gain + bias, where y is x, less its mean if it is centred. The gain and the bias
    follow x, with one value to a channel."""

    eps: float
    is_centred: bool
    dtype: torch.dtype = torch.float32
    name = "norm"

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, *columns = inputs
        require(x.channels <= MAX_CHANNELS and x.dtype == torch.float32, "its rows are too long, or not in fp32")
        require(columns == [Type(torch.float32, x.channels)] * 2, "it needs a gain and a bias for each channel")
        return [x._replace(dtype=self.dtype)]

    def describe(self, inputs: Sequence[Type]) -> str:
        return f"{'layer' if self.is_centred else 'RMS'} norm {inputs[0].channels}"

    def storing(self, dtype: torch.dtype) -> tuple["Normalise", torch.dtype]:
        return replace(self, dtype=dtype), torch.float32

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        rows, (gain, bias) = x.mT, (each.flatten() for each in operands)
        with without_autocast(x.device):
            if self.is_centred:
                return [F.layer_norm(rows, gain.shape, gain, bias, self.eps).mT.to(self.dtype)]
            scales = (torch.linalg.vector_norm(rows, dim=2, keepdim=True).square() / len(gain) + self.eps).rsqrt()
            return [torch.addcmul(bias, rows * scales, gain).mT.to(self.dtype)]

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        return [Reach()] * len(inputs)
