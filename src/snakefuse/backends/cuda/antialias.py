"""The anti-aliased activation: on tensor cores where kernels/antialias.cu takes it, and else kernels/resample.cu."""

from functools import cache, lru_cache

import torch

from snakefuse.backends.cuda.driver import Grid
from snakefuse.backends.cuda.gpu import Chip
from snakefuse.backends.cuda.launch import Plan, view_of
from snakefuse.backends.cuda.programs import FusedProgram, fuse
from snakefuse.backends.cuda.source import Source, aliases, block, constants, counts, members, source_of
from snakefuse.backends.cuda_language import CUDA
from snakefuse.geometry import ceil_div
from snakefuse.ir.ops.antialias import Antialias, Resampling, kaiser_sinc
from snakefuse.ir.problem import Problem

MAX_FILTER_TAPS = 256  # a block's threads load one each
THREADS = 128
_QUADS = THREADS // 4
_EDGE_SAMPLES = 6
_SHORTEST_RUN, _LONGEST_RUN = 3, 123  # of one step, and of 16
_MAX_COLUMN_VALUES = 3  # a thread keeps them for eight channels
_PLAIN_THREADS, _PLAIN_RUN = 256, 8


def plan_antialias(op: Antialias, problem: Problem, chip: Chip) -> Plan:
    *_, operands = op.resampling.split(problem.operands)
    activation = fuse(op.program, [*map(view_of, operands)], problem.x.shape[1], ())
    return (_on_tensor_cores if _suits_tensor_cores(op, problem, activation, chip) else _plainly)(
        op, problem, activation, chip
    )


def _suits_tensor_cores(op: Antialias, problem: Problem, activation: FusedProgram, chip: Chip) -> bool:
    (batch, channels, rows), x, output = problem.x.shape, view_of(problem.x), view_of(problem.outputs[0])
    return (
        op.resampling == Resampling(ratio=2, is_up_given=False, is_down_given=False)
        and chip.multiplies(x.dtype)
        and output.dtype == x.dtype
        and channels % 8 == 0
        and x.has_aligned_rows
        and output.has_aligned_rows
        and activation.is_unrolled
        and len(activation.column_values) <= _MAX_COLUMN_VALUES
        and batch * channels * ceil_div(rows + _LONGEST_RUN, 16) < 2**30
    )


def _on_tensor_cores(op: Antialias, problem: Problem, activation: FusedProgram, chip: Chip) -> Plan:
    """Blocks take equally long, so they are made to fill whole waves."""
    batch, channels, rows = problem.x.shape
    resident = 3  # a fourth block leaves too few registers, and was no faster
    lines, wave = batch * channels // 8, chip.processors * resident
    edge_blocks = ceil_div(batch * channels * _EDGE_SAMPLES, THREADS)
    waves = ceil_div(edge_blocks + ceil_div(lines * ceil_div(rows, _LONGEST_RUN), _QUADS), wave)
    runs = min((waves * wave - edge_blocks) * _QUADS // lines, ceil_div(rows, _SHORTEST_RUN))
    taps = _default_filter(12, 2)
    numbers = [*(2 * each for each in taps), *taps, batch, channels, runs, edge_blocks]
    grid = Grid(edge_blocks + ceil_div(lines * runs, _QUADS), THREADS)
    return Plan([(_source(activation, problem.x.dtype, resident), grid)], numbers, op.program.constants)


@lru_cache(maxsize=1024)
def _source(activation: FusedProgram, dtype: torch.dtype, resident: int) -> Source:
    programs = [
        *aliases(Element=dtype),
        *block("struct Activation", *members(activation, 1, 0), end=";"),
    ]
    return source_of("antialias", [*counts(activation), *constants(kBlocksPerProcessor=resident)], programs)


def _plainly(op: Antialias, problem: Problem, activation: FusedProgram, chip: Chip) -> Plan:
    (batch, channels, rows), (ratio, is_up_given, is_down_given) = problem.x.shape, vars(op.resampling).values()
    (up, down, _), (up_taps, down_taps) = op.resampling.split(problem.operands), op.resampling.taps(problem.operands)
    config = constants(
        kRatio=ratio, kUpTaps=up_taps, kDownTaps=down_taps, kIsUpGiven=is_up_given, kIsDownGiven=is_down_given
    )
    types = aliases(Element=problem.x.dtype, Up=(up or problem.x).dtype, Down=(down or problem.x).dtype)
    programs = [*types, *block("struct Activation", *members(activation, op.first_operand, 0, CUDA), end=";")]
    source = source_of("resample", [*counts(activation, others=op.first_operand + 1), *config], programs)
    runs = ceil_div(rows, _PLAIN_RUN)
    numbers = [batch, channels, runs, *_default_filter(up_taps, ratio), *_default_filter(down_taps, ratio)]
    grid = Grid(ceil_div(batch * runs * channels, _PLAIN_THREADS), _PLAIN_THREADS)
    return Plan([(source, grid)], numbers, op.program.constants)


@cache
def _default_filter(taps: int, ratio: int) -> list[float]:
    return kaiser_sinc(taps, ratio, torch.float64, "cpu").tolist()
