"""What the back ends share of the operators with no weight: what no kernel takes, and the DFT's matrix."""

import math
from typing import TypeAlias

import torch
from torch import Tensor

from snakefuse.backends.contraction import HALVES
from snakefuse.ir.ops.antialias import Antialias, AntialiasBackward
from snakefuse.ir.ops.argmax import Argmax
from snakefuse.ir.ops.attention import Attention
from snakefuse.ir.ops.lookup import Lookup
from snakefuse.ir.ops.moments import Moments
from snakefuse.ir.ops.normalise import Normalise
from snakefuse.ir.ops.pad import Pad
from snakefuse.ir.ops.phase import Phase
from snakefuse.ir.ops.pointwise import Pointwise
from snakefuse.ir.ops.recurrence import Recurrence
from snakefuse.ir.ops.spectral import Framing, Istft, Stft
from snakefuse.ir.ops.window import Window
from snakefuse.ir.problem import Problem

# Only an accelerated model runs these.
SequenceOperator: TypeAlias = Lookup | Argmax | Attention | Normalise | Phase | Recurrence | Window


def unsupported_audio(problem: Problem, max_filter_taps: int, max_n_fft: int | None = None) -> str | None:
    """Each back end has a longest anti-aliasing filter, and one that multiplies by the DFT's matrix a longest frame."""
    operation, dtypes = problem.operation, [info.dtype for info in (problem.x, *problem.outputs)]
    if not isinstance(
        operation, (Pointwise, Moments, Pad, Antialias, AntialiasBackward, Stft, Istft, SequenceOperator)
    ):
        return f"it has no kernel for {operation.keyword}"
    if torch.float64 in dtypes or torch.complex128 in dtypes:
        return "float64 runs on the reference back end"
    if isinstance(operation, Pad) and problem.x.dtype not in (*HALVES, torch.float32):
        return f"it pads float16, bfloat16 and float32, got {problem.x.dtype}"
    if isinstance(operation, (Stft, Istft)):
        if not operation.onesided:
            return "complex signals and two-sided spectra run on the reference back end"
        if max_n_fft and operation.framing.n_fft > max_n_fft:
            return f"n_fft can be at most {max_n_fft}, got {operation.framing.n_fft}"
    if isinstance(operation, (Antialias, AntialiasBackward)):
        taps = max(operation.resampling.taps(problem.operands))
        if taps > max_filter_taps:
            return f"its filters have at most {max_filter_taps} taps, got {taps}"
    return None


def dft_matrix(n_fft: int, doubles_mirrored: bool, scale: float = 1.0) -> Tensor:
    """(bins × 2, n_fft) in fp32 on the CPU: each bin's real part, then its imaginary one."""
    framing, samples = Framing(n_fft, 1, n_fft, normalized=False), torch.arange(n_fft, device="cpu")
    angles = samples.double() * (-2 * math.pi / n_fft)
    waves = torch.stack([angles.cos(), angles.sin()]).round(decimals=12)  # so that the zeros are exact
    steps = torch.outer(samples[: framing.bins], samples) % n_fft
    matrix = torch.stack([wave[steps] for wave in (waves * scale).float()], 1)
    matrix[framing.mirrored_bins] *= 1 + doubles_mirrored
    return matrix.flatten(0, 1)
