"""What the CPU kernels cannot do, and where torch's own are the better choice. It needs no toolchain."""

import math
import sys

import torch

from snakefuse.backends.audio import unsupported_audio
from snakefuse.backends.contraction import conv_of, is_conv, lower, unsupported_by_kernels
from snakefuse.ir.ops.antialias import Antialias, AntialiasBackward
from snakefuse.ir.ops.spectral import Istft, Stft
from snakefuse.ir.problem import Problem

MAX_FILTER_TAPS = 256  # they are unrolled
MAX_N_FFT = 2048  # whose matrix takes 17 MB

# From about 0.1 ms of torch's time.
_FEWEST_ELEMENTS, _FEWEST_PRODUCTS = 2**15, 2**22
_FEWEST_ROWS = 64  # to repay the packing of a plain weight
_SHORT_N_FFT = 32


def obstacle(problem: Problem) -> str | None:
    if is_conv(problem):
        if problem.is_ragged and conv_of(problem).spec.padding_mode != "zeros":
            return "a ragged convolution pads only with zeros"
        return unsupported_by_kernels(problem)
    return unsupported_audio(problem, MAX_FILTER_TAPS, MAX_N_FFT)


def is_worthwhile(problem: Problem) -> bool:
    """Small calls are faster here too, but would take thousands of repeats to earn back their first one's compile."""
    if problem.is_ragged:  # a model that is being accelerated, where the reference would work on the whole capacity
        return True
    if is_conv(problem):
        return _beats_torch(problem)
    operation, elements = problem.operation, math.prod(problem.x.shape)
    if isinstance(operation, (Stft, Istft)):
        return operation.framing.n_fft <= _SHORT_N_FFT and elements >= _FEWEST_ELEMENTS
    if isinstance(operation, (Antialias, AntialiasBackward)):
        return elements >= _FEWEST_ELEMENTS // 8
    # Axes past the third may take a launch for each of their entries.
    launches = math.prod(sorted(problem.x.shape)[:-3])
    return elements >= _FEWEST_ELEMENTS * launches


def _beats_torch(problem: Problem) -> bool:
    work, operation = lower(problem), conv_of(problem)
    rows = work.rows_per_phase * (1 if work.weight.batch else work.batch)  # that share a weight
    products = work.batch * work.rows_per_phase * work.spec.groups * work.columns * work.channels * work.taps
    if products < _FEWEST_PRODUCTS or (rows < _FEWEST_ROWS and not problem.weight_is_snapshot):
        return False
    if not work.is_convolution and sys.platform == "darwin":  # torch multiplies on Apple's matrix unit
        return False
    # torch has good kernels for thin groups in its own layout. Ours must transpose, and win only by what they fuse.
    is_thin = work.is_convolution and work.channels < 8 and work.x.row == 1
    is_bare = operation.prologue.is_identity and operation.epilogue.is_identity and problem.x.dtype == torch.float32
    return not (is_thin and is_bare)
