"""The short-time Fourier transform and its inverse. With N = n_fft, θ = 2π k n / N and the window w centred in N:

    stft   X[f, k] = scale Σ_n w[n] x[f hop + n - left] exp(-iθ)
    istft  y[t] = scale Σ_f w[n] Σ_k X[k, f] exp(iθ) / envelope[t + start], where n = t + start - f hop

Each one's gradient is the other with two changes. The division by the envelope moves along with it, and so does the
double weight of the one-sided bins that stand for their mirror images too.

The only operand is the window, if there is one. Nothing here reads a tensor's values on the host. A graph holds no
complex numbers, so these run only as calls: a front end writes an inverse STFT as convolutions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.ir.operator import Operator
from snakefuse.ir.ops.pad import Pad

SMALLEST_ENVELOPE = 1e-11


class Framing(NamedTuple):
    n_fft: int
    hop: int
    win_length: int
    normalized: bool

    @property
    def bins(self) -> int:
        """Of a one-sided spectrum."""
        return self.n_fft // 2 + 1

    @property
    def mirrored_bins(self) -> slice:
        """All but 0 Hz and the Nyquist frequency."""
        return slice(1, (self.n_fft + 1) // 2)

    @property
    def window_start(self) -> int:
        return (self.n_fft - self.win_length) // 2

    def span(self, frames: int) -> int:
        return self.n_fft + (frames - 1) * self.hop

    def scale(self, is_inverse: bool) -> float:
        return float(self.n_fft**-0.5) if self.normalized else 1 / self.n_fft if is_inverse else 1.0

    def full_window(self, operands: Sequence[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
        """n_fft values, with the precision of `dtype`."""
        window = _to(operands[0], dtype) if operands else torch.ones(self.win_length, dtype=dtype, device=device)
        return F.pad(window, (self.window_start, self.n_fft - self.win_length - self.window_start))

    def overlap_add(self, frames: Tensor) -> Tensor:
        shape = (*frames.shape[:-2], self.span(frames.shape[-2]))
        signal: Tensor = torch.ops.aten.unfold_backward(frames, shape, len(shape) - 1, self.n_fft, self.hop)
        return signal

    def envelope(self, window: Tensor, frames: int) -> Tensor:
        total = self.overlap_add((window * window).expand(frames, self.n_fft))
        return total.masked_fill(total.abs() < SMALLEST_ENVELOPE, SMALLEST_ENVELOPE)


@dataclass(frozen=True)
class Stft(Operator):
    """(..., time) to (..., frames, bins)."""

    framing: Framing
    pad: Pad
    onesided: bool
    name = "stft"
    is_gradient = False

    @property
    def scale(self) -> float:
        return self.framing.scale(is_inverse=self.is_gradient)

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        framing, dtype = self.framing, precision(x, *operands)
        window, signal = framing.full_window(operands, dtype, x.device), self.pad.apply(_to(x, dtype))
        if self.is_gradient:
            signal = signal / framing.envelope(window, (signal.shape[-1] - framing.n_fft) // framing.hop + 1)
        return [self.transform(signal.unfold(-1, framing.n_fft, framing.hop) * (window * self.scale))]

    def transform(self, frames: Tensor) -> Tensor:
        """The spectra of frames that are already windowed and scaled."""
        if frames.numel() == 0:  # which the FFT libraries refuse
            return frames[..., : self.framing.bins if self.onesided else None].to(COMPLEX[precision(frames)])
        spectra: Tensor = torch.fft.rfft(frames) if self.onesided else torch.fft.fft(frames)
        if self.is_gradient:
            spectra[..., self.framing.mirrored_bins].mul_(2)
        return spectra


class IstftBackward(Stft):
    name = "istft_backward"
    is_gradient = True


@dataclass(frozen=True)
class Istft(Operator):
    """(..., bins, frames) to (..., length). Past the last frame lie zeros."""

    framing: Framing
    start: int
    given_length: int | None  # None ends as far before the last frame's end as `start` lies after the first one's start
    onesided: bool  # or else the signal is complex
    name = "istft"
    is_gradient = False

    @property
    def scale(self) -> float:
        return self.framing.scale(is_inverse=not self.is_gradient)

    def samples(self, frames: int) -> int:
        return self.framing.span(frames) - 2 * self.start if self.given_length is None else self.given_length

    def output_dtype(self, x: Tensor, operands: Sequence[Tensor]) -> torch.dtype:
        if self.is_gradient:
            return precision(x, *operands)
        if not self.onesided:
            return COMPLEX[precision(operands[0] if operands else x)]
        return operands[0].dtype if operands else x.dtype.to_real()

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        framing, dtype, frames = self.framing, precision(x, *operands), x.shape[-1]
        window = framing.full_window(operands, dtype, x.device)
        signal = framing.overlap_add(self.transform(x, dtype) * (window * self.scale))
        if not self.is_gradient:
            signal = signal / framing.envelope(window, frames)
        kept = Pad(-self.start, self.start + self.samples(frames) - framing.span(frames), "zeros").apply(signal)
        return [kept.to(self.output_dtype(x, operands))]

    def transform(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """(..., frames, n_fft), not yet windowed or scaled."""
        n_fft = self.framing.n_fft
        spectra = x.mT.to(COMPLEX[dtype], copy=True, memory_format=torch.contiguous_format)
        if x.numel() == 0:
            return spectra.real[..., :1].expand(*spectra.shape[:-1], n_fft)
        frames: Tensor
        if self.onesided:
            # A model may put anything in the imaginary parts of the unmirrored bins. cuFFT requires zeros there.
            spectra.imag[..., :: (n_fft + 1) // 2].zero_()
            if self.is_gradient:
                spectra[..., self.framing.mirrored_bins].mul_(0.5)
            frames = torch.fft.irfft(spectra, n_fft, norm="forward")
        else:
            frames = torch.fft.ifft(spectra, norm="forward")
        return frames


class StftBackward(Istft):
    name = "stft_backward"
    is_gradient = True


COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}


def precision(*tensors: Tensor) -> torch.dtype:
    """The real dtype of the arithmetic on these."""
    is_double = any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors)
    return torch.float64 if is_double else torch.float32


def _to(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(COMPLEX[dtype] if tensor.is_complex() else dtype)
