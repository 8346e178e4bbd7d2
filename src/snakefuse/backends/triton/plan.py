"""From a problem to the text of its kernel and that kernel's arguments. Needs no device."""

import math
from typing import NamedTuple

import torch

from snakefuse.backends.contraction import Contraction, OutputBuffers, WeightView, lower
from snakefuse.backends.triton.blocks import Blocks, Target, choose_blocks
from snakefuse.backends.triton.conv_source import print_module
from snakefuse.backends.triton.device.conv import Geometry, Options, Sizes
from snakefuse.geometry import ceil_div, round_up
from snakefuse.ir.problem import Problem, TensorInfo


class Packing(NamedTuple):
    """A copy of the weight as (batch or group, tap, column, channel), with its rows padded to 16 bytes."""

    shape: tuple[int, int, int, int]
    source_strides: tuple[int, int, int, int]
    dtype: torch.dtype
    rounds_to_tf32: bool
    is_depthwise: bool  # then a row is the columns of all groups

    @property
    def strides(self) -> tuple[int, int, int, int]:
        groups, taps, columns, channels = self.shape
        if self.is_depthwise:
            row = round_up(groups * columns, 8)
            return columns, channels * row, 1, row
        row = round_up(channels, 8)
        return taps * columns * row, columns * row, row, 1


class ConvPlan(NamedTuple):
    """The entry point takes x, the weight, the operands, the outputs, any lengths and `scalars`."""

    text: str
    blocks: Blocks
    grid: int
    scalars: list[float]
    packing: Packing | None
    outputs: OutputBuffers


def make_plan(problem: Problem, target: Target) -> ConvPlan:
    work = lower(problem)
    is_dense = not (work.is_depthwise or work.is_narrow)
    uses_tf32 = is_dense and problem.allows_tf32 and target.is_nvidia
    is_packed = is_dense or (work.is_depthwise and problem.weight_is_snapshot)
    packing = _packing(work, uses_tf32, problem.weight_is_snapshot) if is_packed else None
    weight = _packed_view(work, packing) if packing else work.weight
    is_wide = _needs_64_bits(problem, work)
    is_shared = work.has_short_items
    blocks = choose_blocks(work, target, uses_tf32)

    groups = work.spec.groups
    width, slices = (work.columns * groups, 1) if work.is_depthwise else (work.columns, groups)
    together = work.batch if is_shared else 1
    row_blocks, column_blocks = ceil_div(together * work.rows_per_phase, blocks.rows), ceil_div(width, blocks.columns)
    outputs = OutputBuffers(problem, row_blocks * work.phases if work.is_convolution else column_blocks)

    geometry = _geometry(work)
    steps = geometry.run_length * ceil_div(work.channels, blocks.channels)
    has_prologue = not work.prologue.is_identity
    options = Options(
        blocks.rows, blocks.columns, blocks.channels, uses_tf32, is_wide, work.is_convolution, has_prologue, is_shared
    )
    sizes = Sizes(
        work.input_rows, work.output_rows, work.channels, work.columns, width, slices, row_blocks, work.batch, steps
    )
    text, scalars = print_module(work, weight, outputs.views, blocks.contraction, sizes, geometry, options, target)
    grid = work.batch // together * row_blocks * slices * work.phases * column_blocks
    return ConvPlan(text, blocks, grid, scalars, packing, outputs)


def _geometry(work: Contraction) -> Geometry:
    spec = work.spec
    common = math.gcd(work.phases, spec.dilation)
    period = work.phases // common
    return Geometry(
        taps=work.taps,
        run_length=ceil_div(work.taps, period),
        transposed=spec.transposed,
        phases=work.phases,
        input_step=1 if spec.transposed else spec.stride,
        dilation=spec.dilation,
        left=spec.left,
        reflects=spec.padding_mode == "reflect",
        replicates=spec.padding_mode == "replicate",
        wraps=spec.padding_mode == "circular",
        common=common,
        inverse=pow(spec.dilation // common, -1, period),
    )


def _packing(work: Contraction, uses_tf32: bool, is_snapshot: bool) -> Packing | None:
    weight = work.weight
    if work.taps == 1 and weight.dtype == work.x.dtype and not uses_tf32 and not is_snapshot:
        return None
    slabs, slab_stride = (work.batch, weight.batch) if weight.batch else (work.spec.groups, weight.group)
    shape = (slabs, work.taps, work.columns, work.channels)
    strides = (slab_stride, weight.tap, weight.column, weight.channel)
    return Packing(shape, strides, work.x.dtype, uses_tf32, work.is_depthwise)


def _packed_view(work: Contraction, packing: Packing) -> WeightView:
    slab, tap, column, channel = packing.strides
    batch, group = (slab, 0) if work.weight.batch else (0, slab)
    return WeightView(batch, group, tap, column, channel, packing.dtype, is_aligned=True)


def _needs_64_bits(problem: Problem, work: Contraction) -> bool:
    def reach(info: TensorInfo) -> int:
        return sum(size * stride for size, stride in zip(info.shape, info.strides, strict=True) if size > 1)

    # Offsets add up to three such products, and masked rows run past the end.
    tensors = (problem.x, *problem.weights, *problem.operands, *problem.outputs)
    largest = max(*map(reach, tensors), math.prod(problem.shape), work.input_rows + work.spec.span(work.taps))
    return largest + work.spec.left + 1024 * work.spec.stride >= 2**31 - 2**24
