"""Kokoro's residual branch: instance norm, an affine map from the style and Snake before each convolution.

None of them is a pass of its own. The convolution before sums what the norm needs, and the one after applies all
three as its prologue.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import ModuleList, Parameter, ParameterList

from snakefuse.models.layers import branch_convs, full_precision, plus_skip
from snakefuse.ops.activation import snake
from snakefuse.ops.fusion import Pointwise

_EPSILON = 1e-5


class Measured(NamedTuple):
    """A convolution's output with its statistics over time.

    The norm magnifies rounding errors: Kokoro's trained vocoder loses 9 dB if these are stored in fp16. A convolution
    takes no fp32 input in a half model, so what the rounding lost is kept beside it.
    """

    rounded: Tensor
    remainder: Tensor | None
    mean: Tensor  # (batch, channels)
    inverse_deviation: Tensor

    @staticmethod
    def epilogue(dtype: torch.dtype) -> Pointwise:
        """For a convolution that works in `dtype`. `Measured.of` takes what it returns."""

        def measure(y: Tensor) -> tuple[Tensor, ...]:
            remainders = (y - y.to(dtype),) if dtype.itemsize == 2 else ()
            return y.sum(-1), (y * y).sum(-1), y, *remainders

        return measure

    @staticmethod
    def of(outputs: Sequence[Tensor]) -> "Measured":
        total, squares, rounded, *remainders = outputs
        mean = total / rounded.shape[-1]
        variance = torch.addcmul(squares / rounded.shape[-1], mean, mean, value=-1).clamp_min(0)
        return Measured(rounded, remainders[0].detach() if remainders else None, mean, (variance + _EPSILON).rsqrt())

    def plus_remainder(self, y: Tensor) -> Tensor:
        return y if self.remainder is None else y + self.remainder

    def as_skip(self, finish: Pointwise | None) -> Pointwise | None:
        return plus_skip(self.rounded, plus_skip(self.remainder, finish))


class _StyledNorm(torch.nn.Module):
    def __init__(self, style_channels: int, channels: int) -> None:
        super().__init__()
        self.norm = torch.nn.InstanceNorm1d(channels, affine=True)  # only holds the parameters
        self.fc = torch.nn.Linear(style_channels, 2 * channels)

    def forward(self, x: Measured, style: Tensor, alpha: Tensor) -> Pointwise:
        """The prologue that makes Snake((1 + gain) norm(x) + offset) of `x.rounded`."""
        with full_precision(alpha) as dtype:
            gain, offset = F.linear(style.to(dtype), self.fc.weight.to(dtype), self.fc.bias.to(dtype)).chunk(2, -1)
            gain = 1 + gain
            scale = gain * self.norm.weight * x.inverse_deviation
            shift = torch.addcmul(offset + gain * self.norm.bias, x.mean, scale, value=-1)
        scale, shift = scale[..., None], shift[..., None]
        return lambda y: snake(x.plus_remainder(y) * scale + shift, alpha)


class StyledBranch(torch.nn.Module):
    def __init__(self, channels: int, taps: int, dilations: Sequence[int], style_channels: int) -> None:
        super().__init__()
        self.convs1 = branch_convs(channels, taps, dilations)
        self.convs2 = branch_convs(channels, taps, [1] * len(dilations))
        self.adain1 = ModuleList(_StyledNorm(style_channels, channels) for _ in dilations)
        self.adain2 = ModuleList(_StyledNorm(style_channels, channels) for _ in dilations)
        self.alpha1 = ParameterList([Parameter(torch.ones(1, channels, 1)) for _ in dilations])
        self.alpha2 = ParameterList([Parameter(torch.ones(1, channels, 1)) for _ in dilations])

    def forward(self, x: Measured, style: Tensor, finish: Pointwise | None) -> Any:
        measure, last = Measured.epilogue(x.rounded.dtype), len(self.convs1) - 1
        for depth in range(last):
            x = Measured.of(self._step(depth, x, style, measure))
        return self._step(last, x, style, finish)

    def _step(self, depth: int, x: Measured, style: Tensor, finish: Pointwise | None) -> Any:
        prologue = self.adain1[depth](x, style, self.alpha1[depth])
        y = Measured.of(self.convs1[depth](x.rounded, prologue=prologue, epilogue=Measured.epilogue(x.rounded.dtype)))
        prologue = self.adain2[depth](y, style, self.alpha2[depth])
        return self.convs2[depth](y.rounded, prologue=prologue, epilogue=x.as_skip(finish))
