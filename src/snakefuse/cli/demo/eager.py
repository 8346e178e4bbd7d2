"""The two vocoders' configs, and their networks as eager torch runs them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import snakefuse as sf

Weights = Mapping[str, Tensor]

PIPER: dict[str, Any] = {
    "num_mels": 192,
    "upsample_initial_channel": 256,
    "upsample_rates": [8, 8, 4],
    "upsample_kernel_sizes": [16, 16, 8],
    "resblock": "2",
    "resblock_kernel_sizes": [3, 5, 7],
    "resblock_dilation_sizes": [[1, 2], [2, 6], [3, 12]],
    "use_bias_at_final": False,
}
KOKORO: dict[str, Any] = {
    "style_dim": 128,
    "upsample_initial_channel": 512,
    "upsample_rates": [10, 6],
    "upsample_kernel_sizes": [20, 12],
    "resblock_kernel_sizes": [3, 7, 11],
    "resblock_dilation_sizes": [[1, 3, 5]] * 3,
    "gen_istft_n_fft": 20,
    "gen_istft_hop_size": 5,
}


def piper(weights: Weights, latents: Tensor) -> Tensor:
    def branch(name: str, x: Tensor, dilations: list[int]) -> Tensor:
        for depth, dilation in enumerate(dilations):
            x = x + _conv(weights, f"{name}.convs.{depth}", F.leaky_relu(x, 0.1), dilation)
        return x

    x = _conv(weights, "conv_pre", latents)
    for stage, stride in enumerate(PIPER["upsample_rates"]):
        x = _mean_of_branches(PIPER, stage, branch, _upsample(weights, stage, stride, x))
    return torch.tanh(_conv(weights, "conv_post", F.leaky_relu(x)))


def kokoro(weights: Weights, latents: Tensor, style: Tensor, source: Tensor) -> Tensor:
    """`source` is the spectrum of the harmonic source, whose phases are partly rounding noise."""
    branch, x = partial(_styled_branch, weights, style), latents
    for stage, stride in enumerate(KOKORO["upsample_rates"]):
        x = _upsample(weights, stage, stride, x)
        if stage == 0:
            excited = F.conv1d(source, *_layer(weights, "noise_convs.0"), stride=6, padding=3)
        else:
            x, excited = F.pad(x, (1, 0), "reflect"), _conv(weights, "noise_convs.1", source)
        x = _mean_of_branches(KOKORO, stage, branch, x + branch(f"noise_res.{stage}", excited, [1, 3, 5]))
    logarithms, angles = _conv(weights, "conv_post", F.leaky_relu(x)).float().chunk(2, 1)
    n_fft, hop = KOKORO["gen_istft_n_fft"], KOKORO["gen_istft_hop_size"]
    window = torch.hann_window(n_fft, device=x.device)
    # Not torch.istft, which a CUDA graph cannot hold.
    return sf.istft(torch.polar(logarithms.exp(), angles.sin()), n_fft, hop, window=window)


def _styled_branch(weights: Weights, style: Tensor, name: str, x: Tensor, dilations: list[int]) -> Tensor:
    for depth, dilation in enumerate(dilations):
        y = x
        for half, each in ((1, dilation), (2, 1)):
            norm, alpha = f"{name}.adain{half}.{depth}", weights[f"{name}.alpha{half}.{depth}"]
            gain, offset = F.linear(style, *_layer(weights, f"{norm}.fc"))[..., None].chunk(2, 1)
            y = (1 + gain) * F.instance_norm(y, None, None, *_layer(weights, f"{norm}.norm")) + offset
            y = _conv(weights, f"{name}.convs{half}.{depth}", y + torch.sin(alpha * y) ** 2 / alpha, each)
        x = x + y
    return x


def _mean_of_branches(config: Mapping[str, Any], stage: int, branch: Callable[..., Tensor], x: Tensor) -> Tensor:
    rows = config["resblock_dilation_sizes"]
    first, *others = (branch(f"resblocks.{len(rows) * stage + index}", x, row) for index, row in enumerate(rows))
    return sum(others, first) / len(rows)


def _upsample(weights: Weights, stage: int, stride: int, x: Tensor) -> Tensor:
    return F.conv_transpose1d(F.leaky_relu(x, 0.1), *_layer(weights, f"ups.{stage}"), stride, stride // 2)


def _conv(weights: Weights, name: str, x: Tensor, dilation: int = 1) -> Tensor:
    weight, bias = _layer(weights, name)
    return F.conv1d(x, weight, bias, padding=weight.shape[-1] // 2 * dilation, dilation=dilation)


def _layer(weights: Weights, name: str) -> tuple[Tensor, Tensor | None]:
    return weights[f"{name}.weight"], weights.get(f"{name}.bias")
