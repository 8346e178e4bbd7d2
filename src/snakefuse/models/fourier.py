"""ISTFTNet's two centred transforms under a Hann window, on magnitudes and phases.

ONNX has no complex numbers, so an export gets them as convolutions. They have only some twenty taps.
"""

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.ops.spectral import istft
from snakefuse.ops.watchers import is_exporting_to_onnx


def analysed(signal: Tensor, n_fft: int, hop: int) -> tuple[Tensor, Tensor]:
    """(batch, time) to two of (batch, bins, frames)."""
    window = torch.hann_window(n_fft, dtype=signal.dtype, device=signal.device)
    if not is_exporting_to_onnx():
        spectrum = torch.stft(signal, n_fft, hop, window=window, return_complex=True)
        return spectrum.abs(), spectrum.angle()
    padded = F.pad(signal[:, None], (n_fft // 2, n_fft // 2), "reflect")
    real, imaginary = F.conv1d(padded, _waves(n_fft).to(window) * window, stride=hop).chunk(2, 1)
    # The exporters' atan2 gives -π or NaN for an imaginary part of zero, which the outer bins always have.
    half_turn = torch.where(real < 0, torch.where(imaginary < 0, -torch.pi, torch.pi), 0)
    return (real**2 + imaginary**2).sqrt(), (imaginary / torch.where(real == 0, 1e-30, real)).atan() + half_turn


def synthesised(magnitudes: Tensor, phases: Tensor, n_fft: int, hop: int) -> Tensor:
    window = torch.hann_window(n_fft, dtype=phases.dtype, device=phases.device)
    if not is_exporting_to_onnx():
        return istft(torch.polar(magnitudes, phases), n_fft, hop, window=window)
    mirrors = torch.tensor([1, *[2] * (n_fft // 2 - 1), 1] * 2)[:, None, None]  # the bins that each stands for
    parts = torch.cat([magnitudes * phases.cos(), magnitudes * phases.sin()], 1)
    signal = F.conv_transpose1d(parts, (_waves(n_fft) * mirrors / n_fft).to(window) * window, None, hop, n_fft // 2)
    envelope = F.conv_transpose1d(torch.ones_like(phases[:1, :1]), window[None, None] ** 2, None, hop, n_fft // 2)
    return (signal / envelope)[:, 0]


def _waves(n_fft: int) -> Tensor:
    """(2 × bins, 1, n_fft): the real parts of each bin's wave, then the imaginary ones, with their zeros exact."""
    angles = 2 * numpy.pi / n_fft * numpy.outer(range(n_fft // 2 + 1), range(n_fft))
    return torch.from_numpy(numpy.concatenate([numpy.cos(angles), -numpy.sin(angles)]).round(12))[:, None]
