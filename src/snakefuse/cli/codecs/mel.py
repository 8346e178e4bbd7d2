"""The log-mel spectrogram that BigVGAN was trained on."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.models.config import Entries

# Slaney's scale is linear up to the knee, and logarithmic above it.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27


class LogMel(torch.nn.Module):
    """(batch, 1, samples) to (batch, num_mels, samples // hop_size), from the entries of BigVGAN's config.json."""

    filters: Tensor
    window: Tensor

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        entries = Entries(config)
        self.sample_rate, self.n_fft, self.hop = map(entries.count, ("sampling_rate", "n_fft", "hop_size"))
        highest = self.sample_rate / 2 if config.get("fmax") is None else entries.number("fmax")
        corners = _evenly_in_mels(entries.number("fmin"), highest, entries.count("num_mels") + 2)
        bins = torch.fft.rfftfreq(self.n_fft, 1 / self.sample_rate, dtype=torch.float64)
        self.register_buffer("filters", _triangles(corners, bins).float())
        self.register_buffer("window", torch.hann_window(entries.count("win_size")))

    def forward(self, audio: Tensor) -> Tensor:
        margin = (self.n_fft - self.hop) // 2
        padded = F.pad(audio[:, 0], (margin, margin), "reflect")
        spectrum = torch.stft(
            padded, self.n_fft, self.hop, len(self.window), self.window, center=False, return_complex=True
        )
        magnitudes = (torch.view_as_real(spectrum).square().sum(-1) + 1e-9).sqrt()
        return (self.filters @ magnitudes).clamp(min=1e-5).log()


class MelStream:
    """Keeps enough audio on either side that the reflection at a chunk's ends reaches no frame that is handed out."""

    def __init__(self, mel: LogMel) -> None:
        self._mel, self._context = mel, math.ceil(mel.n_fft / mel.hop)  # in frames
        self._held, self._handed = mel.window.new_empty(0), 0  # audio, and how many of its frames are out

    def push(self, chunk: Tensor) -> Tensor:
        held = self._held = torch.cat([self._held, chunk], -1)
        ready = held.shape[-1] // self._mel.hop - self._context
        if ready <= self._context:
            return held.new_empty(len(held), len(self._mel.filters), 0)
        frames = self._mel.forward(held)[..., self._handed : ready]
        self._held, self._handed = held[..., (ready - self._context) * self._mel.hop :], self._context
        return frames

    def flush(self) -> Tensor:
        return self._mel.forward(self._held)[..., self._handed :]


def _evenly_in_mels(lowest: float, highest: float, count: int) -> Tensor:
    """Frequencies in Hz."""
    mels = torch.linspace(_mels(lowest), _mels(highest), count, dtype=torch.float64)
    return _KNEE_HERTZ * torch.where(mels < _KNEE_MELS, mels / _KNEE_MELS, ((mels - _KNEE_MELS) * _LOG_STEP).exp())


def _mels(hertz: float) -> float:
    ratio = hertz / _KNEE_HERTZ
    return _KNEE_MELS * ratio if ratio < 1 else _KNEE_MELS + math.log(ratio) / _LOG_STEP


def _triangles(corners: Tensor, bins: Tensor) -> Tensor:
    """One of unit area on each three corners in a row."""
    left, peak, right = corners[:-2, None], corners[1:-1, None], corners[2:, None]
    heights = torch.minimum((bins - left) / (peak - left), (right - bins) / (right - peak)).clamp(min=0)
    return heights * 2 / (right - left)
