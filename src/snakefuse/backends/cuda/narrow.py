"""A model's last convolution, to one or two channels, on kernels/narrow.cu."""

from collections.abc import Sequence

import torch
from torch import Tensor

from snakefuse.backends.contraction import is_conv, lower
from snakefuse.backends.cuda.driver import Grid
from snakefuse.backends.cuda.gpu import Chip, Gpu
from snakefuse.backends.cuda.launch import Plan, PlannedKernel
from snakefuse.backends.cuda.programs import fuse_epilogue
from snakefuse.backends.cuda.source import aliases, constants, counts, source_of
from snakefuse.backends.cuda.strips import program_struct
from snakefuse.geometry import ceil_div, round_up
from snakefuse.ir.problem import Problem, TensorInfo

_THREADS = 256
_MOST_SHARES, _MAX_HALO = 16, 64


def fits(problem: Problem, chip: Chip) -> bool:
    if not (is_conv(problem) and problem.is_ragged):
        return False
    work = lower(problem)
    return (
        work.is_narrow
        and not work.spec.transposed
        and work.spec.stride == work.spec.groups == 1
        and work.columns * work.taps <= _MOST_SHARES
        and work.spec.span(work.taps) <= _MAX_HALO
        and chip.multiplies(work.x.dtype)
        and work.x.has_aligned_rows
        and work.channels % 8 == 0
        and work.prologue.is_identity
        and None not in work.outputs
        and work.batch * work.output_rows < 2**30
    )


def plan_narrow(problem: Problem) -> Plan:
    work = lower(problem)
    program = fuse_epilogue(work)
    eights = ceil_div(work.columns * work.taps, 8)
    config = constants(kWidth=work.columns, kEights=eights)
    programs = [*aliases(Element=work.x.dtype), *program_struct(program, 2)]
    row_tiles = ceil_div(work.output_rows, _THREADS + 1 - work.spec.span(work.taps))
    launch = source_of("narrow", [*counts(program), *config], programs), Grid(work.batch * row_tiles, _THREADS)
    numbers = [work.channels, work.taps, work.spec.dilation, work.spec.left, row_tiles]
    return Plan([launch], numbers, work.constants, is_reversible=True)


class NarrowKernel(PlannedKernel):
    def __init__(self, problem: Problem, gpu: Gpu) -> None:
        work = lower(problem)
        self._shape = shares, pitch = round_up(work.columns * work.taps, 8), round_up(work.channels, 32)
        self._dtype, packed = work.x.dtype, TensorInfo((1, pitch, 2 * shares), (0, 1, pitch), work.x.dtype)
        super().__init__(problem._replace(weights=(packed,)), plan_narrow(problem), gpu)
        self.weight_format = "narrow.cu", work.x.dtype

    def pack(self, weights: Sequence[Tensor]) -> Tensor:
        shares = weights[0].transpose(1, 2).flatten(0, 1)
        padded = shares.new_zeros(self._shape, dtype=torch.float32)
        padded[: shares.shape[0], : shares.shape[1]] = shares
        rounded = padded.to(self._dtype)
        return torch.cat([rounded, (padded - rounded).nan_to_num(0, 0, 0).to(self._dtype)])
