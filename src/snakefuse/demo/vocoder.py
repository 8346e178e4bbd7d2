"""Piper's vocoder, a small HiFi-GAN, twice: as eager torch runs it, and with one fused kernel for each convolution."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import snakefuse as sf

LATENT_CHANNELS = 192
_WIDTH = 256
_STRIDES = (8, 8, 4)
_BRANCHES = ((3, (1, 2)), (5, (2, 6)), (7, (3, 12)))  # kernel size, and the dilation of each convolution
_SLOPE, _LAST_SLOPE = 0.1, 0.01
HOP = math.prod(_STRIDES)


def _branch_layer(stage: int, branch: int, depth: int) -> str:
    return f"resblocks.{len(_BRANCHES) * stage + branch}.convs.{depth}"


def weight_shapes() -> dict[str, tuple[int, ...]]:
    layers = {"conv_pre": (_WIDTH, LATENT_CHANNELS, 7)}
    width = _WIDTH
    for stage, stride in enumerate(_STRIDES):
        layers[f"ups.{stage}"] = (width, width // 2, 2 * stride)
        width //= 2
        for branch, (taps, dilations) in enumerate(_BRANCHES):
            layers |= {_branch_layer(stage, branch, depth): (width, width, taps) for depth in range(len(dilations))}
    weights: dict[str, tuple[int, ...]] = {f"{name}.weight": shape for name, shape in layers.items()}
    biases = {f"{name}.bias": (shape[1 if name.startswith("ups") else 0],) for name, shape in layers.items()}
    return {**weights, **biases, "conv_post.weight": (1, width, 7)}


class EagerVocoder:
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights

    def _layer(self, name: str) -> tuple[Tensor, Tensor | None]:
        return self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias")

    def __call__(self, latents: Tensor) -> Tensor:
        x = F.conv1d(latents, *self._layer("conv_pre"), padding=3)
        for stage, stride in enumerate(_STRIDES):
            x = F.conv_transpose1d(F.leaky_relu(x, _SLOPE), *self._layer(f"ups.{stage}"), stride, stride // 2)
            ends = []
            for branch, (taps, dilations) in enumerate(_BRANCHES):
                y = x
                for depth, dilation in enumerate(dilations):
                    layer = self._layer(_branch_layer(stage, branch, depth))
                    y = y + F.conv1d(F.leaky_relu(y, _SLOPE), *layer, padding=taps // 2 * dilation, dilation=dilation)
                ends.append(y)
            x = (ends[0] + ends[1] + ends[2]) / 3
        return torch.tanh(F.conv1d(F.leaky_relu(x, _LAST_SLOPE), *self._layer("conv_post"), padding=3))


class FusedVocoder:
    """Blocks activate before they convolve, so each kernel also writes the activation that the next one reads."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        names = [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]
        self._layers = {name: (sf.pack(weights[f"{name}.weight"]), weights.get(f"{name}.bias")) for name in names}

    def __call__(self, latents: Tensor) -> Tensor:
        # Without kernels of our own for the device, torch's convolutions run, and they prefer torch's layout.
        x = sf.channels_last(latents) if latents.is_cuda else latents
        x = self._conv("conv_pre", x, sf.FusedActivation.leaky_relu(_SLOPE))
        for stage, stride in enumerate(_STRIDES):
            x = self._stage(stage, stride, x)
        audio: Tensor = self._conv("conv_post", x, lambda y: torch.tanh(y).float())
        return audio

    def _stage(self, stage: int, stride: int, activated: Tensor) -> Tensor:
        start = sf.conv_transpose1d(
            activated, *self._layers[f"ups.{stage}"], stride, stride // 2, epilogue=_and_activated
        )
        total = self._branch(stage, 0, start, lambda end: end)
        total = self._branch(stage, 1, start, lambda end: end + total)
        slope = _LAST_SLOPE if stage == len(_STRIDES) - 1 else _SLOPE
        return self._branch(stage, 2, start, lambda end: F.leaky_relu((end + total) / 3, slope))

    def _branch(
        self, stage: int, branch: int, start: tuple[Tensor, Tensor], finish: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Two residual convolutions, with `finish` fused into the second."""
        first, second = _BRANCHES[branch][1]
        x, activated = start
        skip, activated = self._conv(_branch_layer(stage, branch, 0), activated, lambda y: _and_activated(y + x), first)
        end: Tensor = self._conv(_branch_layer(stage, branch, 1), activated, lambda y: finish(y + skip), second)
        return end

    def _conv(self, name: str, x: Tensor, epilogue: Callable[[Tensor], Any], dilation: int = 1) -> Any:
        return sf.conv1d(x, *self._layers[name], padding="same", dilation=dilation, epilogue=epilogue)


def _and_activated(x: Tensor) -> tuple[Tensor, Tensor]:
    return x, F.leaky_relu(x, _SLOPE)
