"""The operators that work along a whole row, or along time: norms, search, attention, recurrence and phase."""

import torch

from snakefuse.backends.cuda.driver import Grid
from snakefuse.backends.cuda.gpu import Chip
from snakefuse.backends.cuda.launch import Plan, view_of
from snakefuse.backends.cuda.programs import Access, Reader, full_access
from snakefuse.backends.cuda.source import aliases, constants, counts, source_of
from snakefuse.geometry import ceil_div, round_up
from snakefuse.ir.ops.argmax import Argmax
from snakefuse.ir.ops.attention import Attention, AttentionStep
from snakefuse.ir.ops.normalise import Normalise
from snakefuse.ir.ops.phase import RESULT_BITS, SUM_BITS, Phase
from snakefuse.ir.ops.recurrence import GATES, Recurrence
from snakefuse.ir.problem import Problem, TensorInfo

_THREADS, _WARPS = 256, 8
_MOST_KEPT_WEIGHTS = 64  # of a recurrence, in a thread's registers


def plan_normalise(op: Normalise, problem: Problem, chip: Chip) -> Plan:
    batch, channels, rows = problem.shape
    lanes = min(_THREADS, 1 << (ceil_div(channels, 8) - 1).bit_length())
    tensors = zip(("InputReader", "GainReader", "BiasReader", "Writer"), _tensors(problem), strict=True)
    types = aliases(**{name: full_access(view_of(info), channels) for name, info in tensors})
    config = constants(kLanes=lanes, kOctets=ceil_div(channels, 8 * lanes), kIsCentred=op.is_centred)
    grid = Grid(ceil_div(batch * rows * lanes, _THREADS), _THREADS)
    return Plan(
        [(source_of("normalise", [*counts(others=4), *config], types), grid)], [batch, rows, channels, float(op.eps)]
    )


def plan_argmax(op: Argmax, problem: Problem, chip: Chip) -> Plan:
    batch, channels, rows = problem.x.shape
    types = aliases(InputReader=full_access(view_of(problem.x), channels))
    source = source_of("argmax", [*counts(others=2), *constants(kLanes=32)], types)
    return Plan([(source, Grid(ceil_div(batch * rows, _WARPS), _THREADS))], [batch, rows, channels, 0.0])


def plan_attention(op: Attention, problem: Problem, chip: Chip) -> Plan:
    (batch, _, rows), x, is_step = problem.shape, view_of(problem.x), isinstance(op, AttentionStep)
    config = [
        *counts(others=len(_tensors(problem))),
        *constants(kHeadWidth=op.width, kHasRotary=op.has_rotary, kHasSlopes=op.has_slopes, kIsStep=is_step),
    ]
    reader = Access(Reader.ALIGNED if x.has_aligned_rows and op.width % 16 == 0 else Reader.STRIDED, x.dtype)
    types = aliases(Element=x.dtype, InputReader=reader, Writer=full_access(view_of(problem.outputs[0]), op.width))
    if chip.multiplies(x.dtype):
        padded = round_up(op.width, 64)
        blocks = 1 if is_step or padded > 64 else 2
        config += constants(kBlocks=blocks, kLoadsAhead=reader.reader is Reader.ALIGNED and padded == 64)
        source, queries = source_of("attention", config, types), 16 * blocks

        # Its warps share out the keys only as far as that keeps the whole grid on the GPU at once.
        slices = ceil_div((op.before + rows + op.after) if is_step else min(rows, op.before + queries + op.after), 16)
        room, warp_bytes = (
            _WARPS * chip.processors // (batch * op.heads * ceil_div(rows, queries)),
            4 * queries * (padded + 4),
        )
        warps = max(1, min(slices, room, _WARPS, chip.room_for(1) // warp_bytes))
        threads, shared_bytes = 32 * warps, warps * warp_bytes
    else:
        source = source_of("plain_attention", config, types)
        queries, threads, shared_bytes = _WARPS, _THREADS, 0
    query_blocks = ceil_div(rows, queries)
    numbers = [op.heads, op.key_heads, query_blocks, op.past, op.future, op.block, float(op.scale)]
    return Plan([(source, Grid(batch * query_blocks * op.heads, threads, shared_bytes))], numbers)


def plan_recurrence(op: Recurrence, problem: Problem, chip: Chip) -> Plan:
    batch, units, _ = problem.shape
    assert problem.operands[0].strides[1] == 1 or units == 1, "each unit's weights are dense"
    padded = round_up(units, 128)
    blocks = min(ceil_div(units, _WARPS), 2 * chip.processors)  # which can all run at once
    config = constants(
        kUnits=units,
        kIsGru=op.name == "gru",
        kIsReversed=op.is_reversed,
        kHasState=op.has_state,
        kKeepsWeights=blocks * _WARPS >= units and GATES[op.name] * padded // 32 <= _MOST_KEPT_WEIGHTS,
    )
    config += counts(others=len(_tensors(problem)) + 2)
    source = source_of("recurrence", config, aliases(Element=problem.x.dtype))
    grid = Grid(blocks, _THREADS, 2 * 4 * 2048, is_cooperative=True)
    mailbox, state = (
        TensorInfo((batch, 2 * units, 1), (2 * units, 1, 1), dtype) for dtype in (torch.int64, torch.float32)
    )
    return Plan([(source, grid)], [batch], scratch=[mailbox, state], clears_scratch=True)


def plan_phase(op: Phase, problem: Problem, chip: Chip) -> Plan:
    batch, channels, rows = problem.shape
    segment_rows = round_up(ceil_div(rows, _THREADS), 4 * _THREADS)  # so that a thread can take each one's total
    segments = ceil_div(rows, segment_rows)
    config = constants(kHasState=op.has_state, kSumBits=SUM_BITS, kResultBits=RESULT_BITS)
    config += counts(others=len(_tensors(problem)) + 1)
    totals, scan = (
        source_of("phase", [*config, *constants(kOnlyTotals=each)], aliases(Result=op.dtype)) for each in (True, False)
    )
    grid, count = Grid(batch * segments * channels, _THREADS), batch * channels * segments
    launches = [(totals, grid), (scan, grid)][segments == 1 :]
    scratch = TensorInfo((count,), (1,), torch.int64)
    return Plan(launches, [channels, segments, segment_rows], scratch=[scratch], spare_sources=[totals])


def _tensors(problem: Problem) -> tuple[TensorInfo, ...]:
    return (problem.x, *problem.operands, *problem.outputs)
