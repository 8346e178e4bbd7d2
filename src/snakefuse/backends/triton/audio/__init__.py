"""The memory-bound operators. Each has a planner here, and its kernels in device/.

plan      what a planner returns
kernel    picks the planner, and binds its plan
tiling    any strided tensors as tiles of rows by columns
pointwise, padding, antialias, spectral

This file says what they cannot do, and so imports no Triton.
"""

import torch

from snakefuse.backends.protocol import AudioProblem
from snakefuse.reference.antialias import Antialias, AntialiasBackward
from snakefuse.reference.padding import Pad
from snakefuse.reference.spectral import Istft, Stft

# The filters are unrolled. Past this they take minutes to compile.
MAX_FILTER_TAPS = 64


def obstacle(problem: AudioProblem) -> str | None:
    operation, dtypes = problem.operation, [info.dtype for info in (problem.x, *problem.outputs)]
    if torch.float64 in dtypes or torch.complex128 in dtypes:
        return "float64 runs on the reference back end"
    if isinstance(operation, Pad) and problem.x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return f"it pads float16, bfloat16 and float32, got {problem.x.dtype}"
    if isinstance(operation, (Stft, Istft)) and not operation.onesided:
        return "complex signals and two-sided spectra run on the reference back end"
    if isinstance(operation, (Antialias, AntialiasBackward)):
        *_, operands = operation.resampling.split(problem.operands)
        taps = max(operation.resampling.taps(problem.operands))
        if taps > MAX_FILTER_TAPS:
            return f"its filters have at most {MAX_FILTER_TAPS} taps, got {taps}"
        if isinstance(operation, Antialias) and any(info.shape[-1:] > (1,) for info in operands):
            return "its activation cannot read a tensor that varies in time"
    return None
