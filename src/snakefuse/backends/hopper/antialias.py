"""When cuda/antialias.cu takes the anti-aliased activation, and its grid and argument. Needs no device."""

import struct
from functools import cache
from typing import NamedTuple

import torch

from snakefuse.backends.contraction import HALVES, View
from snakefuse.backends.hopper.arguments import strides_and_constants
from snakefuse.backends.hopper.source import Source, antialias_source
from snakefuse.backends.hopper.variant import FusedProgram, fuse
from snakefuse.geometry import ceil_div
from snakefuse.ir.ops.antialias import Antialias, Resampling, kaiser_sinc
from snakefuse.ir.problem import Problem

THREADS = 128
_BLOCKS_PER_PROCESSOR = 3  # a fourth leaves too few registers, and was no faster
_QUADS = THREADS // 4
_EDGE_SAMPLES = 6
_SHORTEST_RUN, _LONGEST_RUN = 3, 123  # of one step, and of 16
_MAX_COLUMN_VALUES = 3  # a thread keeps them for eight channels


class Launch(NamedTuple):
    source: Source
    blocks: int
    fixed_arguments: bytes


def obstacle(problem: Problem) -> str | None:
    """Why the kernel cannot do this work. It is made for an accelerated model's layout."""
    operation = problem.operation
    if not (isinstance(operation, Antialias) and problem.is_ragged):
        return "it has kernels only for convolutions and products; triton has the memory-bound ones"
    if operation.resampling != Resampling(ratio=2, is_up_given=False, is_down_given=False):
        return "it takes only the default filters at a ratio of 2"
    x, *_, output = _views(problem)
    if x.dtype not in HALVES or output.dtype != x.dtype:
        return f"it takes float16 and bfloat16, got {x.dtype}"
    batch, channels, rows = problem.x.shape
    if channels % 8 or not (x.has_aligned_rows and output.has_aligned_rows):
        return "it takes channels in aligned groups of 8"
    activation = _activation(problem)
    if not activation.is_unrolled or len(activation.column_values) > _MAX_COLUMN_VALUES:
        return "its registers do not hold this activation"
    if max(rows, batch * channels * ceil_div(rows + _LONGEST_RUN, 16)) >= 2**30:
        return "it counts samples and threads only up to 2³⁰"
    return None


def launch_of(problem: Problem, processors: int) -> Launch:
    """Blocks take equally long, so they are made to fill whole waves."""
    assert isinstance(problem.operation, Antialias)
    batch, channels, rows = problem.x.shape
    lines, wave = batch * channels // 8, processors * _BLOCKS_PER_PROCESSOR
    edge_blocks = ceil_div(batch * channels * _EDGE_SAMPLES, THREADS)
    waves = ceil_div(edge_blocks + ceil_div(lines * ceil_div(rows, _LONGEST_RUN), _QUADS), wave)
    runs = min((waves * wave - edge_blocks) * _QUADS // lines, ceil_div(rows, _SHORTEST_RUN))
    fixed = strides_and_constants(_views(problem), problem.operation.program.constants)
    fixed += _filters() + struct.pack("=4I", batch, channels, runs, edge_blocks)
    source = antialias_source(_activation(problem), problem.x.dtype, _BLOCKS_PER_PROCESSOR)
    return Launch(source, edge_blocks + ceil_div(lines * runs, _QUADS), fixed)


def _views(problem: Problem) -> list[View]:
    infos = (problem.x, *problem.operands, *problem.outputs)
    strides = [info.broadcast_strides(3) for info in infos]
    return [
        View(batch, row, column, info.dtype, info.is_aligned)
        for (batch, column, row), info in zip(strides, infos, strict=True)
    ]


def _activation(problem: Problem) -> FusedProgram:
    assert isinstance(problem.operation, Antialias)
    return fuse(problem.operation.program, _views(problem)[1:-1], problem.x.shape[1], ())


@cache
def _filters() -> bytes:
    taps = kaiser_sinc(12, 2, torch.float64, "cpu")
    return struct.pack("=24f", *(2 * taps).tolist(), *taps.tolist())
