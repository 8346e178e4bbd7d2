"""What the CPU kernels cannot do, and where torch's own are the better choice. It needs no toolchain."""

import math

import torch

from snakefuse.backends.contraction import HALVES, lower, unsupported_by_kernels
from snakefuse.backends.protocol import AudioProblem, Problem
from snakefuse.reference.antialias import Antialias, AntialiasBackward
from snakefuse.reference.padding import Pad
from snakefuse.reference.spectral import Istft, Stft

MAX_FILTER_TAPS = 256  # they are unrolled
MAX_N_FFT = 2048  # whose matrix takes 17 MB


def obstacle(problem: Problem | AudioProblem) -> str | None:
    if isinstance(problem, Problem):
        if problem.is_ragged and problem.operation.spec.padding_mode != "zeros":
            return "a ragged convolution pads only with zeros"
        return unsupported_by_kernels(problem)
    operation, dtypes = problem.operation, [info.dtype for info in (problem.x, *problem.outputs)]
    if torch.float64 in dtypes or torch.complex128 in dtypes:
        return "float64 runs on the reference back end"
    if isinstance(operation, Pad) and problem.x.dtype not in (*HALVES, torch.float32):
        return f"it pads float16, bfloat16 and float32, got {problem.x.dtype}"
    if isinstance(operation, (Stft, Istft)):
        if not operation.onesided:
            return "complex signals and two-sided spectra run on the reference back end"
        if any(info.dtype == torch.float64 for info in problem.operands):
            return "float64 runs on the reference back end"
        if operation.framing.n_fft > MAX_N_FFT:
            return f"n_fft can be at most {MAX_N_FFT}, got {operation.framing.n_fft}"
    if isinstance(operation, (Antialias, AntialiasBackward)):
        taps = max(operation.resampling.taps(problem.operands))
        if taps > MAX_FILTER_TAPS:
            return f"its filters have at most {MAX_FILTER_TAPS} taps, got {taps}"
    return None


def is_worthwhile(problem: Problem | AudioProblem) -> bool:
    return problem.is_ragged or math.prod(problem.outputs[0].shape) > 2**16
