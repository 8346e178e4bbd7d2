"""What every kind of model offers the commands."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

Decoder = Callable[[Tensor], Tensor]

_FEWEST_FRAMES = 8  # reflect padding needs more frames than it adds


class Codec(ABC):
    """A model in eval mode and fp32. Audio is (batch, channels, samples), at `sample_rate`."""

    name: ClassVar[str]
    package: ClassVar[str | None] = None  # that it needs
    weight_names: ClassVar[tuple[str, ...]]  # in order of preference

    model: Any  # holds every tensor, for `.to()`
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

    @abstractmethod
    def encode(self, audio: Tensor) -> Tensor:
        """The decoder's input, for audio that has been through `pad`."""

    def pad(self, audio: Tensor, spare: int = 0) -> Tensor:
        """Add silence, of at least `spare` samples, up to a length that the model takes."""
        block = self.hop * self.frame_multiple
        length = math.ceil(max(audio.shape[-1] + spare, _FEWEST_FRAMES * self.hop) / block) * block
        return F.pad(audio, (0, length - audio.shape[-1]))

    @torch.no_grad()
    def example(self, seconds: float) -> Tensor:
        """The decoder's input for a gliding buzz over noise. Random latents would not be in its trained range."""
        time = torch.arange(round(seconds * self.sample_rate), dtype=torch.float64) / self.sample_rate
        cycles = 160 * time + 8 * torch.sin(2 * math.pi * time)
        buzz = sum(torch.sin(2 * math.pi * harmonic * cycles) / harmonic for harmonic in range(1, 17))
        noise = torch.randn(1, self.channels, len(time), generator=torch.Generator().manual_seed(0))
        audio = 0.15 * buzz * torch.sin(3 * math.pi * time) ** 2 + 0.01 * noise
        return self.encode(self.pad(audio.float().to(self._device)))

    @torch.no_grad()
    def resynthesise(self, audio: Tensor, decoder: Decoder) -> Tensor:
        """Any (channels, samples) to the same shape. The channels go through in groups of the model's count."""
        results = []
        for group in audio.split(self.channels):
            filled = torch.cat([group, group[-1:].expand(self.channels - len(group), -1)])
            result = self._round_trip(filled[None].to(self._device), decoder)[0, :, : audio.shape[-1]].cpu()
            last = len(group) - 1  # the channel that was repeated gets the mean of its copies
            results += [result[:last], result[last:].mean(0, keepdim=True)]
        return torch.cat(results)

    def _round_trip(self, audio: Tensor, decoder: Decoder) -> Tensor:
        """The result may be longer."""
        return decoder(self.encode(self.pad(audio, spare=self.hop)))  # an odd stride loses the last few samples

    @property
    def _device(self) -> torch.device:
        return next(self.decoder.parameters()).device
