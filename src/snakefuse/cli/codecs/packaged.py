"""The codecs that their makers' packages build."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.cli.codecs import descript, loaders
from snakefuse.cli.codecs.codec import Codec, Decoder
from snakefuse.models import checkpoint


def tolerating_scripts() -> AbstractContextManager[object]:
    """For importing a package that uses `torch.jit.script`, which torch 2.16 lacks. Its functions run as they are."""
    if hasattr(torch.jit, "script"):
        return nullcontext()
    return mock.patch.object(torch.jit, "script", lambda function: function, create=True)


class Dac(Codec):
    """From transformers' folder, or from a .pth file of descript-audio-codec, which needs no config."""

    name, package = "DAC", "transformers"
    weight_names = ("model.safetensors", "pytorch_model.bin", "weights.pth")

    def __init__(self, config: Mapping[str, Any], weights: Path) -> None:
        if weights.suffix == ".pth":
            self.model = descript.load(weights)
        else:
            from transformers import DacModel

            self.model = loaders.with_transformers(DacModel, config, weights)
        self.encoder, self.decoder = self.model.encoder, self.model.decoder
        self.sample_rate = self.model.config.sampling_rate
        self.hop = math.prod(self.model.config.downsampling_ratios)

    @staticmethod
    def recognises(config: Mapping[str, Any]) -> bool:
        return config.get("model_type") == "dac"

    def quantise(self, features: Tensor) -> Tensor:
        latents: Tensor = self.model.quantizer(features)[0]
        return latents


class Encodec(Codec):
    """At its highest bandwidth."""

    name, package = "EnCodec", "transformers"

    def __init__(self, config: Mapping[str, Any], weights: Path) -> None:
        from transformers import EncodecModel

        self.model = loaders.with_transformers(EncodecModel, config, weights)
        self.encoder, self.decoder = self.model.encoder, self.model.decoder
        self.sample_rate = self.model.config.sampling_rate
        self.hop, self.channels = self.model.config.hop_length, self.model.config.audio_channels
        self.may_stream = self.model.config.chunk_length is None and not self.model.config.normalize

    @staticmethod
    def recognises(config: Mapping[str, Any]) -> bool:
        return config.get("model_type") == "encodec"

    def quantise(self, features: Tensor) -> Tensor:
        latents: Tensor = self.model.quantizer.decode(self.model.quantizer.encode(features))
        return latents

    def encode(self, audio: Tensor) -> Tensor:
        return super().encode(audio / self._level(audio))

    def _round_trip(self, audio: Tensor, decoder: Decoder) -> Tensor:
        """The 48 kHz model was trained on short chunks, which overlap and are cross-faded."""
        size, stride = self.model.config.chunk_length, self.model.config.chunk_stride
        if size is None:
            audio = self.pad(audio)
            return decoder(self.encode(audio)) * self._level(audio)
        stride = stride or size
        starts = range(0, audio.shape[-1], stride)
        audio = F.pad(audio, (0, starts[-1] + size - audio.shape[-1]))
        fade = 0.5 - (torch.linspace(0, 1, size + 2, device=audio.device)[1:-1] - 0.5).abs()
        total, weight = torch.zeros_like(audio), torch.zeros_like(audio)
        for start in starts:
            span = slice(start, start + size)
            chunk = audio[..., span]
            total[..., span] += decoder(self.encode(chunk))[..., :size] * self._level(chunk) * fade
            weight[..., span] += fade
        return total / weight

    def _level(self, audio: Tensor) -> Tensor | float:
        if not self.model.config.normalize:
            return 1.0
        return audio.mean(1, keepdim=True).square().mean(-1, keepdim=True).sqrt() + 1e-8


class Snac(Codec):
    name, package = "SNAC", "snac"

    def __init__(self, config: Mapping[str, Any], weights: Path) -> None:
        with tolerating_scripts():
            from snac import SNAC

        # SNAC's own loader reads only pytorch_model.bin, and does not ask torch to keep to weights.
        with loaders.building(weights.with_name(checkpoint.CONFIG_NAME)):
            model = SNAC(**loaders.arguments_of(SNAC, config))
        self.model = loaders.filled(model, checkpoint.under_prefix(checkpoint.read_tensors(weights)), weights)
        self.encoder, self.decoder = self.model.encoder, self.model.decoder
        self.sample_rate = self.model.sampling_rate
        self.hop = int(self.model.hop_length)
        self.frame_multiple = math.lcm(*self.model.vq_strides, self.model.attn_window_size or 1)

    @staticmethod
    def recognises(config: Mapping[str, Any]) -> bool:
        return "vq_strides" in config

    def quantise(self, features: Tensor) -> Tensor:
        latents: Tensor = self.model.quantizer.from_codes(self.model.quantizer(features)[1])
        return latents


class Oobleck(Codec):
    """It encodes to the posterior's mean."""

    name, package = "Oobleck", "diffusers"
    weight_names = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")

    def __init__(self, config: Mapping[str, Any], weights: Path) -> None:
        from diffusers import AutoencoderOobleck

        self.model = loaders.with_diffusers(AutoencoderOobleck, config, weights)
        self.encoder, self.decoder = self.model.encoder, self.model.decoder
        self.sample_rate = self.model.sampling_rate
        self.hop, self.channels = self.model.hop_length, self.model.config.audio_channels

    @staticmethod
    def recognises(config: Mapping[str, Any]) -> bool:
        return config.get("_class_name") == "AutoencoderOobleck"

    def quantise(self, features: Tensor) -> Tensor:
        return features.chunk(2, 1)[0]  # the other half is the scale
