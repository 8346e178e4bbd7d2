"""The operators that kernels/strip.cuh shares out: each sample is read about once, so memory bounds them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from snakefuse.backends.contraction import lower
from snakefuse.backends.cuda.driver import Grid
from snakefuse.backends.cuda.gpu import Chip, Gpu
from snakefuse.backends.cuda.launch import Plan, PlannedKernel, view_of
from snakefuse.backends.cuda.programs import Access, FusedProgram, Reader, full_access, fuse
from snakefuse.backends.cuda.source import (
    Source,
    aliases,
    block,
    constants,
    counts,
    members,
    padding,
    source_of,
    write_outputs,
)
from snakefuse.geometry import ceil_div, round_up
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.ops.lookup import Lookup
from snakefuse.ir.ops.moments import Moments
from snakefuse.ir.ops.pad import Pad
from snakefuse.ir.ops.pointwise import Pointwise
from snakefuse.ir.ops.window import Window
from snakefuse.ir.problem import Problem, TensorInfo

_THREADS, _MOST_ACROSS = 256, 32
_MOST_THREAD_ROWS = 32
_MOST_UNROLLED_TAPS = 8
_ADDING_THREADS, _ADDED_COLUMNS = 1024, 4  # of a block of kernels/add_up.cu


@dataclass(frozen=True)
class Strips:
    batch: int
    columns: int
    rows: int
    wave: int  # blocks that run at once. Each has work of its own to begin with, so there are no more than need be.
    multiple: int = 1  # of which a strip's rows are

    @property
    def across(self) -> int:
        octets = ceil_div(self.columns, 8)
        return ceil_div(octets, ceil_div(octets, _MOST_ACROSS))

    @property
    def column_strips(self) -> int:
        return ceil_div(self.columns, 8 * self.across)

    @property
    def strip_rows(self) -> int:
        down = _THREADS // self.across
        blocks = self.batch * self.column_strips * ceil_div(self.rows, down)
        waves = ceil_div(blocks, _MOST_THREAD_ROWS * self.wave)
        return round_up(down * ceil_div(blocks, waves * self.wave), self.multiple)

    @property
    def row_strips(self) -> int:
        return ceil_div(self.rows, self.strip_rows)

    @property
    def grid(self) -> Grid:
        return Grid(self.batch * self.row_strips * self.column_strips, _THREADS)

    @property
    def numbers(self) -> list[int]:
        return [
            self.columns,
            self.strip_rows,
            1,
            self.across,
            _THREADS // self.across,
            self.column_strips,
            self.row_strips,
        ]


def plan_pointwise(op: Pointwise, problem: Problem, chip: Chip) -> Plan:
    strips, x = _strips(problem, chip, 2), view_of(problem.x)
    pairs = zip(problem.outputs, op.program.outputs, strict=True)
    outputs = tuple(None if output.is_sum else _access(info, strips) for info, output in pairs)
    program = fuse(op.program, [*map(view_of, problem.operands)], strips.columns, outputs)
    reader = full_access(x, strips.columns) if x.column else Access(Reader.ROW_VALUE, x.dtype)
    plan = Plan(
        [(_pointwise_source(program, reader, min(8, strips.columns)), strips.grid)],
        strips.numbers,
        op.program.constants,
    )
    return with_sums(plan, problem, strips.row_strips, [each is None for each in outputs]) if None in outputs else plan


@lru_cache(maxsize=1024)
def _pointwise_source(program: FusedProgram, x: Access, width: int) -> Source:
    rows = max(1, min(4, 24 // (x.registers + program.operand_registers))) if program.is_unrolled else 1
    config = [
        *counts(program, others=1 + (None in program.outputs)),
        *constants(
            kWidth=width,
            kRows=rows,
            kBlocksPerProcessor=2 if program.is_unrolled and len(program.column_values) <= 6 else 1,
        ),
    ]
    return source_of("pointwise", config, [*aliases(InputReader=x), *program_struct(program, 1)])


def plan_moments(op: Moments, problem: Problem, chip: Chip) -> Plan:
    strips = _strips(problem, chip, 2)
    config = [*counts(others=5), *constants(kWidth=min(8, strips.columns), kRows=4)]
    source = source_of("moments", config, aliases(InputReader=_access(problem.x, strips)))
    return with_sums(Plan([(source, strips.grid)], strips.numbers), problem, strips.row_strips, [True, True], True)


def with_sums(plan: Plan, problem: Problem, strips: int, are_sums: Sequence[bool], are_moments: bool = False) -> Plan:
    """Each of an item's strips leaves its share, and a second launch adds them up. Atomics would not give the same
    bits twice. `are_sums` is of the last outputs."""
    batch, columns, _ = problem.shape
    width = sum(are_sums) * columns
    shares = TensorInfo((batch, width, strips), (strips * width, 1, width), torch.float64)
    config = constants(
        kTensors=2 + len(problem.weights[:1]) + len(problem.operands) + len(problem.outputs),
        kConstants=len(plan.constants),
        kKnownPitch=0,
        kOutputs=len(are_sums),
        kSums=_bits(are_sums),
        kIsMoments=are_moments,
    )
    adding = source_of("add_up", config), Grid(batch * ceil_div(columns, _ADDED_COLUMNS), _ADDING_THREADS)
    return plan._replace(launches=[*plan.launches, adding], scratch=[shares])


def plan_copy(op: Pad | Window, problem: Problem, chip: Chip) -> Plan:
    strips, is_window = _strips(problem, chip), isinstance(op, Window)
    config = [*counts(others=2 + len(problem.operands)), *constants(kWidth=min(8, strips.columns), kIsWindow=is_window)]
    types = aliases(InputReader=_access(problem.x, strips), Writer=_access(problem.outputs[0], strips))
    offset, shift = (op.offset, op.shift) if isinstance(op, Window) else (-op.left, 0)
    numbers = [*strips.numbers, problem.x.shape[2], offset, shift, float(op.value)]
    return Plan([(source_of("copy_rows", config, [*types, padding(op.mode)]), strips.grid)], numbers)


def plan_lookup(op: Lookup, problem: Problem, chip: Chip) -> Plan:
    strips, (table, books) = _strips(problem, chip), problem.operands
    types = aliases(TableReader=_access(table, strips), Writer=_access(problem.outputs[0], strips))
    source = source_of("lookup", [*counts(others=4), *constants(kWidth=min(8, strips.columns))], types)
    return Plan([(source, strips.grid)], [*strips.numbers, books.shape[1]])


def plan_direct(op: Conv, problem: Problem, chip: Chip) -> Plan:
    work, strips = lower(problem), _strips(problem, chip, 2)
    spec, outputs = work.spec, tuple(_access(each, strips) for each in problem.outputs)
    program = fuse(work.epilogue, work.operands, strips.columns, outputs)
    is_depthwise = work.channels == work.columns == 1
    is_light = program.is_unrolled and len(program.column_values) <= 3 and work.x.dtype.itemsize == 2
    is_alone = spec.transposed or not is_light or program.operand_registers > 8
    rows = 1 if is_alone else 2 if program.operand_registers else 4
    slides = is_depthwise and rows > 1 and spec.stride == 1 and work.taps <= _MOST_UNROLLED_TAPS
    strips = replace(strips, multiple=rows * spec.dilation) if slides else strips
    config = constants(
        kWidth=min(8, strips.columns),
        kRows=rows if slides else min(rows, 2),
        kSlidingTaps=work.taps * slides,
        kBlocksPerProcessor=2 if is_light else 1,
        kIsDepthwise=is_depthwise,
        kIsGrouped=spec.groups > 1,
        kIsTransposed=spec.transposed,
    )
    weights = Access(Reader.ALIGNED if strips.columns >= 8 else Reader.STRIDED, torch.float32)
    types = aliases(Element=work.x.dtype, InputReader=_access(problem.x, strips), WeightReader=weights)
    source = source_of("direct", [*counts(program), *config], [*types, *program_struct(program, 2)])
    numbers = [work.input_rows, work.channels, work.columns, work.taps, spec.stride, spec.left, spec.dilation]
    return Plan([(source, strips.grid)], [*strips.numbers, *numbers], work.constants)


class DirectKernel(PlannedKernel):
    """With its weight as kernels/direct.cu reads it."""

    def __init__(self, problem: Problem, plan: Plan, gpu: Gpu) -> None:
        work, columns = lower(problem), problem.shape[1]
        self._work, self._pitch = work, round_up(columns, 8) if columns >= 8 else columns
        packed = TensorInfo((1, columns, work.channels * work.taps), (0, 1, self._pitch), torch.float32)
        super().__init__(problem._replace(weights=(packed,)), plan, gpu)
        self.weight_format = "direct.cu", work.x.dtype, work.weight, work.spec.groups

    def pack(self, weights: Sequence[Tensor]) -> Tensor:
        work, view = self._work, self._work.weight
        shape = work.channels, work.taps, work.spec.groups, work.columns
        ordered = weights[0].as_strided(shape, (view.channel, view.tap, view.group, view.column)).flatten(2)
        packed = ordered.new_zeros(*shape[:2], self._pitch, dtype=torch.float32)
        packed[..., : ordered.shape[2]] = ordered.to(work.x.dtype)
        return packed


def _strips(problem: Problem, chip: Chip, resident: int = 4) -> Strips:
    batch, columns, rows = problem.shape
    return Strips(batch, columns, rows, resident * chip.processors)


def _access(info: TensorInfo, strips: Strips) -> Access:
    return full_access(view_of(info), strips.columns)


def program_struct(program: FusedProgram, first_slot: int) -> list[str]:
    return [
        *constants(kSums=_bits([each is None for each in program.outputs])),
        *block(
            "struct Program",
            *constants(kOutputs=len(program.outputs)),
            *members(program, first_slot, 0),
            *write_outputs(program, first_slot + len(program.operands), "sum_in_thread"),
            end=";",
        ),
    ]


def _bits(flags: Sequence[bool]) -> int:
    return sum(flag << place for place, flag in enumerate(flags))
