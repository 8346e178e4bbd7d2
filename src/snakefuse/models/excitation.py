"""The source branch of Kokoro's vocoder: a pitch curve as the spectrum of harmonics in noise.

The network reads that spectrum's phase, and in an empty bin the phase is rounding noise. So this is all torch in
fp32 or wider, `torch.stft` included: with the same seed it gives what Kokoro gives.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.models.fourier import analysed
from snakefuse.models.layers import full_precision

_SAMPLE_RATE = 24000
_HARMONICS = 9
_VOICED_ABOVE = 10.0  # Hz
_AMPLITUDE = 0.1
_VOICED_NOISE = 0.003


class _Mix(torch.nn.Module):
    """A linear layer that Kokoro never trains. As parameters, DistributedDataParallel would wait for its gradients."""

    weight: Tensor
    bias: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, parameter in torch.nn.Linear(_HARMONICS, 1).named_parameters():
            self.register_buffer(name, parameter.detach())


class Excitation(torch.nn.Module):
    def __init__(self, samples_per_frame: int, n_fft: int, hop: int) -> None:
        super().__init__()
        self._samples_per_frame, self._n_fft, self._hop = samples_per_frame, n_fft, hop
        self.l_linear = _Mix()

    @torch.no_grad()
    def forward(self, f0: Tensor) -> Tensor:
        """(batch, frames) in Hz to (batch, n_fft + 2, steps): the magnitudes, then the phases."""
        with full_precision(self.l_linear.weight) as dtype:
            # With an axis of -1 here, the tracing ONNX exporter turns every other -1 in the model into 1.
            pitch = f0.to(dtype).repeat_interleave(self._samples_per_frame, 1)[:, None]
            sines = self._sines(pitch, f0.shape[-1]).transpose(1, 2)
            is_voiced = (pitch > _VOICED_ABOVE).to(dtype).transpose(1, 2)
            noise = (is_voiced * _VOICED_NOISE + (1 - is_voiced) * _AMPLITUDE / 3) * torch.randn_like(sines)
            harmonics = (sines * is_voiced + noise).contiguous()  # else the product is summed in another order
            mix = F.linear(harmonics, self.l_linear.weight.to(dtype)) + self.l_linear.bias.to(dtype)
            return torch.cat(analysed(mix[..., 0].tanh(), self._n_fft, self._hop), 1)

    def _sines(self, pitch: Tensor, frames: int) -> Tensor:
        """(batch, harmonics, samples). The phase is summed frame by frame, which loses less than sample by sample."""
        multiples = torch.arange(1, _HARMONICS + 1, dtype=pitch.dtype, device=pitch.device)[:, None]
        turns = pitch * multiples / _SAMPLE_RATE % 1
        turns[:, 1:, 0] += torch.rand(pitch.shape[0], _HARMONICS, device=pitch.device)[:, 1:]
        angles = F.interpolate(turns, [frames], mode="linear").cumsum(-1) * 2 * torch.pi * self._samples_per_frame
        return F.interpolate(angles, [pitch.shape[-1]], mode="linear").sin() * _AMPLITUDE
