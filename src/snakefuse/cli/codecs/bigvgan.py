"""BigVGAN as a codec whose encoder is the mel spectrogram.

`snakefuse.models.BigVGAN` reads the checkpoint, but it runs on the fused operators, so it is no baseline. Its weights
are run here with the torch calls that NVIDIA's code makes.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse import models
from snakefuse.cli.codecs.codec import Codec, Stream
from snakefuse.cli.codecs.mel import LogMel, MelStream


class BigVGAN(Codec):
    name = "BigVGAN"
    weight_names = ("bigvgan_generator.pt",)

    def __init__(self, config: Mapping[str, Any], weights: Path) -> None:
        self.encoder = self._mel = LogMel(config)
        self.decoder = _PlainGenerator(models.BigVGAN.from_pretrained(weights.parent, filename=weights.name))
        self.model = torch.nn.ModuleList([self._mel, self.decoder]).eval().requires_grad_(False)
        self.sample_rate, self.hop = self._mel.sample_rate, self._mel.hop
        if self.hop != math.prod(rates := config["upsample_rates"]):
            raise ValueError(f"the config's hop_size must be the product of its upsample_rates {rates}, got {self.hop}")

    @staticmethod
    def recognises(config: Mapping[str, Any]) -> bool:
        return "num_mels" in config and "snake_logscale" in config

    def encoder_stream(self) -> Stream:
        return MelStream(self._mel)


class _PlainGenerator(torch.nn.Module):
    def __init__(self, generator: models.BigVGAN) -> None:
        super().__init__()
        self.layers: Any = generator.remove_weight_norm()
        self._ends_in_tanh = generator.config.get("use_tanh_at_final", True)

    def forward(self, mel: Tensor) -> Tensor:
        layers = self.layers
        count = len(layers.resblocks) // len(layers.ups)
        x = _conv(layers.conv_pre, mel)
        for stage, (up,) in enumerate(layers.ups):
            x = F.conv_transpose1d(x, up.weight, up.bias, up.stride, up.padding)
            first, *others = (_branch(layers.resblocks[stage * count + index], x) for index in range(count))
            x = sum(others, first) / count
        x = _conv(layers.conv_post, _antialiased(layers.activation_post, x))
        return torch.tanh(x) if self._ends_in_tanh else x.clamp(-1, 1)


def _branch(block: Any, x: Tensor) -> Tensor:
    activations = iter(block.activations)
    columns = [block.convs] if hasattr(block, "convs") else [block.convs1, block.convs2]
    for convs in zip(*columns, strict=True):
        y = x
        for conv in convs:
            y = _conv(conv, _antialiased(next(activations), y))
        x = x + y
    return x


def _conv(layer: Any, x: Tensor) -> Tensor:
    return F.conv1d(x, layer.weight, layer.bias, padding=layer.padding, dilation=layer.dilation)


def _antialiased(layer: Any, x: Tensor) -> Tensor:
    """Both filters have 12 taps, and the ratio is 2."""
    channels = x.shape[1]
    up, down = (each.filter.expand(channels, -1, -1) for each in (layer.upsample, layer.downsample["lowpass"]))
    x = 2 * F.conv_transpose1d(F.pad(x, (5, 5), "replicate"), up, stride=2, groups=channels)
    x = _snake(layer.act, x[..., 15:-15])
    return F.conv1d(F.pad(x, (5, 6), "replicate"), down, stride=2, groups=channels)


def _snake(layer: Any, x: Tensor) -> Tensor:
    alpha, beta = layer.alpha[:, None], getattr(layer, "beta", layer.alpha)[:, None]
    if layer.alpha_logscale:
        alpha, beta = alpha.exp(), beta.exp()
    return x + torch.reciprocal(beta + 1e-9) * torch.sin(x * alpha).square()
