"""The anti-aliased activation of Alias-Free GAN, as BigVGAN has it, and its gradient.

With r the ratio, f and g the filters of K and L taps, and an index past an edge standing for that edge:

    u[n] = r Σ_t x[t] f[n + (K - r) // 2 - r t]      over t in [-pad, T + pad), where pad = K // r - 1
    y[t] = Σ_k g[k] activation(u)[r t + k - (L - 1) // 2]
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.expr.evaluate import evaluate, working_dtype
from snakefuse.expr.program import Program
from snakefuse.ir.composition import has_no_tails, without_autocast, zero_tails
from snakefuse.ir.operator import Operator, Programmed, Reach
from snakefuse.ir.ops.pad import Pad
from snakefuse.ir.problem import Problem
from snakefuse.ir.types import Type, broadcast, require


def default_taps(ratio: int) -> int:
    return 6 * ratio


def is_supported(up_taps: int, ratio: int) -> bool:
    """In a graph. Other upsamplers read zeros past their padding, which a ragged item does not have there."""
    return up_taps % ratio == 0 and up_taps >= 2 * ratio


def kaiser_sinc(taps: int, ratio: int, dtype: torch.dtype, device: torch.device | str | None) -> Tensor:
    """BigVGAN's low-pass filter: a cutoff of 0.5 / ratio, a half-width of 0.6 / ratio, and a gain of 1."""
    # Kaiser's estimates of the attenuation, in dB, and of the window's shape that reaches it.
    attenuation = 2.285 * (taps // 2 - 1) * math.pi * 4 * 0.6 / ratio + 7.95
    excess = max(attenuation - 21, 0)
    shape = 0.1102 * (attenuation - 8.7) if attenuation > 50 else 0.5842 * excess**0.4 + 0.07886 * excess
    working = working_dtype(dtype)
    window = torch.kaiser_window(taps, periodic=False, beta=shape, dtype=working, device=device)
    weights = window * torch.sinc((torch.arange(taps, dtype=working, device=device) - (taps - 1) / 2) / ratio)
    return (weights / weights.sum()).to(dtype)


@dataclass(frozen=True)
class Resampling:
    """A filter that is not given is the default one. Those that are given come first among a call's operands."""

    ratio: int
    is_up_given: bool
    is_down_given: bool

    def split(self, operands: Sequence[Any]) -> tuple[Any, Any, Sequence[Any]]:
        """The two filters, each None unless it is given, and the operands that follow."""
        up = operands[0] if self.is_up_given else None
        down = operands[self.is_up_given] if self.is_down_given else None
        return up, down, operands[self.is_up_given + self.is_down_given :]

    def taps(self, operands: Sequence[Any]) -> tuple[int, int]:
        up, down = (default_taps(self.ratio) if each is None else each.shape[-1] for each in self.split(operands)[:2])
        return up, down


@dataclass(frozen=True)
class Antialias(Programmed):
    """Its inputs are x, the filters that are given, and the operands of `program`, which is the activation."""

    program: Program
    resampling: Resampling
    name = "antialias"

    @property
    def first_operand(self) -> int:
        return 1 + self.resampling.is_up_given + self.resampling.is_down_given

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, operands = inputs[0], inputs[self.first_operand :]
        require(len(operands) == self.program.operand_count, "its program reads another number of operands")
        require(
            is_supported(self.resampling.taps(inputs[1:])[0], self.resampling.ratio)
            and not any(each.is_timed for each in operands),
            "its filter is no multiple of its ratio, or its activation reads a signal",
        )
        require(broadcast([x, *operands], x.dtype) == x, "an operand is wider than x")
        return [x]

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        (up, down), ratio = self.resampling.taps(inputs[1:]), self.resampling.ratio
        shift = (up - ratio) // 2
        of_x = Reach((up - 1 - shift + (down - 1) // 2) // ratio, (down // 2 + shift) // ratio)
        return [of_x, *[Reach()] * (len(inputs) - 1)]

    def cost(self, problem: Problem) -> int:
        filtering = 2 * sum(self.resampling.taps(problem.operands)) * math.prod(problem.shape)
        return filtering + self.resampling.ratio * super().cost(problem)

    def is_heavy(self, inputs: Sequence[Type]) -> bool:
        return True

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        up, down, operands = self.resampling.split(operands)
        with without_autocast(x.device):
            filters = Filters(x, up, down, self.resampling.ratio)
            (activated,) = evaluate(self.program, filters.upsample(x), operands, filters.dtype)
            return [filters.downsample(activated).to(x.dtype)]

    def compose_ragged(self, x: Tensor, operands: Sequence[Tensor], ends: Tensor, output_ends: Tensor) -> list[Tensor]:
        def repeat_ends(signal: Tensor, ends: Tensor) -> Tensor:
            return signal if has_no_tails(signal, ends) else Pad(0, 0, "replicate").apply_ragged(signal, ends)

        up, down, operands = self.resampling.split(operands)
        filters = Filters(x, up, down, self.resampling.ratio)
        (activated,) = evaluate(self.program, filters.upsample(repeat_ends(x, ends)), operands, filters.dtype)
        return [zero_tails(filters.downsample(repeat_ends(activated, ends * self.resampling.ratio)), ends)]


@dataclass(frozen=True)
class AntialiasBackward(Operator):
    """`program` is the activation's derivative, and its first operand is the gradient of `antialias`'s result.

    An output that the program stores is the gradient of its input, and becomes x's. The others are sums.
    """

    program: Program
    resampling: Resampling
    name = "antialias_backward"

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        up, down, (gradient, *operands) = self.resampling.split(operands)
        with without_autocast(x.device):
            filters = Filters(x, up, down, self.resampling.ratio)
            operands = [filters.downsample_adjoint(gradient), *operands]
            values = evaluate(self.program, filters.upsample(x), operands, filters.dtype)
            return [
                value if output.is_sum else filters.upsample_adjoint(value).to(x.dtype)
                for value, output in zip(values, self.program.outputs, strict=True)
            ]


class Filters:
    """Both filters as depthwise weights for x, and the four linear maps that they make."""

    def __init__(self, x: Tensor, up: Tensor | None, down: Tensor | None, ratio: int) -> None:
        self.dtype = working_dtype(x.dtype)
        self._ratio, self._channels = ratio, int(x.shape[1])  # under a trace, sizes are tensors
        up, down = (
            kaiser_sinc(default_taps(ratio), ratio, self.dtype, x.device) if each is None else each.to(self.dtype)
            for each in (up, down)
        )
        self._up, self._down = (each.expand(self._channels, 1, -1) for each in (up * ratio, down))
        up_taps, down_taps = int(up.shape[-1]), int(down.shape[-1])
        margin = up_taps // ratio - 1
        self._before_up = Pad(margin, margin, "replicate")
        crop = margin * ratio + (up_taps - ratio) // 2
        self._after_up = Pad(-crop, -crop - (up_taps - ratio) % 2, "zeros")
        self._before_down = Pad((down_taps - 1) // 2, down_taps // 2, "replicate")

    def upsample(self, x: Tensor) -> Tensor:
        padded = self._before_up.apply(x.to(self.dtype))
        return self._after_up.apply(F.conv_transpose1d(padded, self._up, stride=self._ratio, groups=self._channels))

    def downsample(self, value: Tensor) -> Tensor:
        padded = self._before_down.apply(value.to(self.dtype))
        return F.conv1d(padded, self._down, stride=self._ratio, groups=self._channels)

    def upsample_adjoint(self, gradient: Tensor) -> Tensor:
        uncropped = self._after_up.adjoint(gradient.to(self.dtype))
        return self._before_up.adjoint(F.conv1d(uncropped, self._up, stride=self._ratio, groups=self._channels))

    def downsample_adjoint(self, gradient: Tensor) -> Tensor:
        spread = F.conv_transpose1d(
            gradient.to(self.dtype), self._down, None, self._ratio, 0, self._ratio - 1, self._channels
        )
        return self._before_down.adjoint(spread)
