"""The memory-bound operators. Each has a planner here, and its kernels in device/.

plan      what a planner returns
kernel    picks the planner, and binds its plan
tiling    any strided tensors as tiles of rows by columns
pointwise, moments, padding, antialias, spectral, sequence

This file says what they cannot do, and so imports no Triton.
"""

from snakefuse.backends.audio import unsupported_audio
from snakefuse.ir.ops.antialias import Antialias
from snakefuse.ir.ops.attention import AttentionStep
from snakefuse.ir.problem import Problem

# The filters are unrolled. Past this they take minutes to compile.
MAX_FILTER_TAPS = 64


def obstacle(problem: Problem) -> str | None:
    if reason := unsupported_audio(problem, MAX_FILTER_TAPS):
        return reason
    if isinstance(problem.operation, AttentionStep) and not problem.operation.has_ring:
        return "it takes a stream's keys only from a ring"
    if isinstance(operation := problem.operation, Antialias):
        *_, operands = operation.resampling.split(problem.operands)
        if any(info.shape[-1:] > (1,) for info in operands):
            return "its activation cannot read a tensor that varies in time"
    return None
