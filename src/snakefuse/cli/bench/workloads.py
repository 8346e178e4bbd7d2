"""The layers that are timed, each as eager torch runs it and as snakefuse does."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import snakefuse as sf


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor
    alpha: Tensor


def eager_snake(x: Tensor, alpha: Tensor) -> Tensor:
    """As DAC writes it."""
    return x + (alpha + 1e-9).reciprocal() * torch.sin(alpha * x).pow(2)


@dataclass(frozen=True)
class Workload:
    """An operator, a bias (except for matmul) and Snake, at batch 1. For matmul, M×N×K is length×columns×channels."""

    op: Literal["conv1d", "conv_transpose1d", "matmul"]
    length: int
    channels: int
    columns: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1

    @property
    def name(self) -> str:
        if self.op == "matmul":
            return f"{self.length}×{self.columns}×{self.channels}"
        if self.op == "conv1d":
            return f"{self.length}×{self.channels} d{self.dilation}"
        return f"{self.length}×{self.channels}→{self.columns} s{self.stride}"

    @property
    def flops(self) -> int:
        return 2 * self.length * self.channels * self.columns * self.taps

    @property
    def geometry(self) -> dict[str, Any]:
        if self.op == "conv1d":
            return {"padding": self.taps // 2 * self.dilation, "dilation": self.dilation}
        return {"stride": self.stride, "padding": math.ceil(self.stride / 2)}

    def inputs(self, device: torch.device, dtype: torch.dtype) -> Inputs:
        """Random tensors in torch's default layout."""
        ends = (self.columns, self.channels) if self.op == "conv1d" else (self.channels, self.columns)
        is_matmul = self.op == "matmul"
        x = torch.randn((self.length, self.channels) if is_matmul else (1, self.channels, self.length), device=device)
        weight = torch.randn(ends if is_matmul else (*ends, self.taps), device=device)
        weight /= math.sqrt(self.channels * self.taps / self.stride)
        bias, alpha = torch.randn(self.columns, device=device), 0.3 + 2 * torch.rand(self.columns, device=device)
        return Inputs(*(tensor.to(dtype) for tensor in (x, weight, bias, alpha)))

    def eager(self, inputs: Inputs) -> Tensor:
        x, weight, bias, alpha = inputs
        if self.op == "matmul":
            return eager_snake(x @ weight, alpha)
        return eager_snake(getattr(F, self.op)(x, weight, bias, **self.geometry), alpha[:, None])

    def exact(self, inputs: Inputs) -> Tensor:
        # Apple's GPUs have no float64.
        device = inputs.x.device if inputs.x.is_cuda else "cpu"
        return self.eager(Inputs(*(tensor.to(device).double() for tensor in inputs)))

    def fused(self, inputs: Inputs) -> Callable[[], Tensor]:
        """A convolution gets a channels-last input and a packed weight; a matmul gets its plain tensors."""
        x, weight, bias, alpha = inputs
        snake = sf.FusedActivation.snake(alpha)
        if self.op == "matmul":
            return partial(sf.matmul, x, weight, snake)
        return partial(
            getattr(sf, self.op), sf.channels_last(x), sf.pack(weight), bias, **self.geometry, epilogue=snake
        )


# DAC 24 kHz decoding two seconds.
_STAGES = ((1200, 768), (6000, 384), (24000, 192), (48000, 96))
HEADLINE = [Workload("conv1d", t, c, c, taps=7, dilation=d) for t, c in _STAGES for d in (1, 3, 9)]
MATMULS = [Workload("matmul", t, 7 * c, c) for t, c in _STAGES]
UPSAMPLERS = [
    Workload("conv_transpose1d", t // s, 2 * c, c, taps=2 * s, stride=s)
    for (t, c), s in zip(_STAGES, (8, 5, 4, 2), strict=True)
]
