"""What every kind of model offers the commands."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

import snakefuse as sf

Decoder = Callable[[Tensor], Tensor]

_FEWEST_FRAMES = 8  # reflect padding needs more frames than it adds
EXAMPLE_SECONDS = 0.5


class Stream(Protocol):
    def push(self, chunk: Tensor, /) -> Tensor: ...

    def flush(self) -> Tensor: ...


class Codec(ABC):
    """A model in eval mode and fp32. Audio is (batch, channels, samples), at `sample_rate`."""

    name: ClassVar[str]
    package: ClassVar[str | None] = None  # that it needs
    weight_names: ClassVar[tuple[str, ...]] = ()  # its own names for a checkpoint, in order of preference
    may_stream = True  # if its encoder and its decoder can

    model: Any  # holds every tensor, for `.to()`
    encoder: torch.nn.Module
    decoder: torch.nn.Module
    sample_rate: int
    hop: int  # samples in a frame
    channels = 1
    frame_multiple = 1

    @abstractmethod
    def __init__(self, config: Mapping[str, Any], weights: Path) -> None: ...

    @staticmethod
    @abstractmethod
    def recognises(config: Mapping[str, Any]) -> bool: ...

    def quantise(self, features: Tensor) -> Tensor:
        """From the encoder's output to the decoder's input. It takes each `frame_multiple` frames by themselves."""
        return features

    def encode(self, audio: Tensor) -> Tensor:
        """The decoder's input, for audio that has been through `pad`."""
        return self.quantise(self.encoder(audio))

    def encoder_stream(self) -> Stream:
        """In fp32, since a coarser rounding would change the codes."""
        return sf.accelerate(self.encoder, self._buzz(EXAMPLE_SECONDS), precision="fp32").stream()

    def padded_length(self, samples: int) -> int:
        """The next that the model takes."""
        block = self.hop * self.frame_multiple
        return math.ceil(max(samples, _FEWEST_FRAMES * self.hop) / block) * block

    def pad(self, audio: Tensor, spare: int = 0) -> Tensor:
        """Add silence, of at least `spare` samples, up to a length that the model takes."""
        return F.pad(audio, (0, self.padded_length(audio.shape[-1] + spare) - audio.shape[-1]))

    def grouped(self, audio: Tensor) -> Tensor:
        """Any (channels, samples) as a batch with the model's channels. The last is repeated to fill it."""
        filled = torch.cat([audio, audio[-1:].expand(-len(audio) % self.channels, -1)])
        return filled.reshape(len(filled) // self.channels, self.channels, -1)

    def ungrouped(self, batch: Tensor, channels: int) -> Tensor:
        """The channel that was repeated gets the mean of its copies."""
        audio = batch.flatten(0, 1)
        return torch.cat([audio[: channels - 1], audio[channels - 1 :].mean(0, keepdim=True)])

    @torch.no_grad()
    def example(self, seconds: float) -> Tensor:
        """An input for the decoder. Random latents would not be in its trained range."""
        return self.encode(self._buzz(seconds))

    def _buzz(self, seconds: float) -> Tensor:
        """It glides, over noise."""
        time = torch.arange(round(seconds * self.sample_rate), dtype=torch.float64) / self.sample_rate
        cycles = 160 * time + 8 * torch.sin(2 * math.pi * time)
        buzz = sum(torch.sin(2 * math.pi * harmonic * cycles) / harmonic for harmonic in range(1, 17))
        noise = torch.randn(1, self.channels, len(time), generator=torch.Generator().manual_seed(0))
        audio = 0.15 * buzz * torch.sin(3 * math.pi * time) ** 2 + 0.01 * noise
        return self.pad(audio.float().to(self.device))

    @torch.no_grad()
    def resynthesise(self, audio: Tensor, decoder: Decoder) -> Tensor:
        """Any (channels, samples) to the same shape, in one piece, and a group of channels at a time."""
        results = [self._round_trip(group.to(self.device), decoder).cpu() for group in self.grouped(audio).split(1)]
        return self.ungrouped(torch.cat(results)[..., : audio.shape[-1]], len(audio))

    def _round_trip(self, audio: Tensor, decoder: Decoder) -> Tensor:
        """The result may be longer."""
        return decoder(self.encode(self.pad(audio, spare=self.hop)))  # an odd stride loses the last few samples

    @property
    def device(self) -> torch.device:
        return next(self.decoder.parameters()).device
