"""A convolution or a product on kernels/conv.cu: its plan, and that bound to compiled code."""

import copy
import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from snakefuse.backends.contraction import Contraction, OutputBuffers, SecondProduct, View, lower
from snakefuse.backends.cuda import relayout, tiles
from snakefuse.backends.cuda.driver import Grid
from snakefuse.backends.cuda.gpu import Chip, Gpu
from snakefuse.backends.cuda.launch import strides_and_constants, words
from snakefuse.backends.cuda.packing import Packer, pack_source, second_product, settled
from snakefuse.backends.cuda.programs import Reader
from snakefuse.backends.cuda.runs import MAX_RUNS, short_runs
from snakefuse.backends.cuda.source import Source
from snakefuse.backends.cuda.tiles import ROW_BYTES, Choice, Layer
from snakefuse.backends.cuda.variant import Variant, conv_source, variant_of
from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.geometry import Polyphase, ceil_div, round_up
from snakefuse.ir.problem import Problem

_MAX_HALO = 128
_MOST_SHARED_ROWS, _MOST_SHARED_ROWS_IN_A_STEP = 64, 4096  # a step's items all fill their capacity, and others may not


class ConvPlan(NamedTuple):
    problem: Problem  # that the kernel itself is given
    variant: Variant
    layer: Layer
    choice: Choice


def obstacle(work: Contraction) -> str | None:
    """Why the kernel cannot do this work, or should not."""
    if work.is_depthwise:
        return f"a group has {work.channels} input channel(s), too few for tensor cores"
    # A model's last layer is narrow, and even one column of 32 is then faster, unless it is an inverse DFT in fp32.
    is_exact_upsampler = work.spec.transposed and work.x.dtype == torch.float32
    if work.is_narrow and not (work.is_ragged and work.spec.groups == 1 and not is_exact_upsampler):
        return f"a group has {work.columns} output channel(s), too few for tensor cores"
    runs, spec = short_runs(work.polyphase, _MAX_HALO), work.spec
    if len(runs) * len(runs[0]) > MAX_RUNS:
        return f"its stride and kernel width need more than {MAX_RUNS} input tiles for each chunk of channels"
    reach = max(work.input_rows, work.output_rows) + spec.left + spec.span(work.taps) + 1024 * spec.stride
    bands, rows = spec.groups * ceil_div(work.columns, 32), work.batch * (work.rows_per_phase + 512)
    weight_vectors = (work.batch if work.weight.batch else 1) * bands * work.taps * 8 * round_up(work.channels, 32)
    input_vectors = (work.batch * work.x.batch + work.input_rows * work.x.row) * work.x.dtype.itemsize // 64
    if max(reach, rows, rows * work.phases * bands // 16, weight_vectors, input_vectors) >= 2**30:
        return "it counts samples, tiles and weights only up to 2³⁰"
    return None


def is_worth_fusing(unit: Problem, chip: Chip) -> bool:
    """Whether a residual unit is faster as one kernel. The answer holds at every length and batch size."""
    work = lower(unit)
    if not chip.multiplies(work.x.dtype) or work.spec.groups > 1 or obstacle(work):
        return False
    variant = variant_of(work, False, chip)
    return (
        not variant.gathers_input
        and all(access.reader is Reader.COLUMN_VALUE for access in variant.prologue.operands)
        and variant.prologue.is_unrolled
        and any(
            each.tile.rows >= 128 and each.resident * each.tile.warps >= 8
            for each in tiles.choices(layer_of(work, variant), 0, chip)
        )
    )


def plan_conv(outer: Problem, chip: Chip) -> ConvPlan:
    problem = relayout.with_adjacent_channels(outer)
    work = lower(problem)
    variant = variant_of(work, problem.allows_tf32, chip)
    layer = layer_of(work, variant)
    choice = tiles.pick(layer, work.batch, work.used_rows_per_phase, shared_rows(work), chip)
    return ConvPlan(problem, variant, layer, choice)


def shared_rows(work: Contraction) -> int:
    """Each item's, if they may share tiles, or else 0."""
    is_short = work.rows_per_phase <= (_MOST_SHARED_ROWS_IN_A_STEP if work.is_step else _MOST_SHARED_ROWS)
    return (
        work.rows_per_phase
        if work.batch > 1 and is_short and work.are_items_alike and not (work.second and work.second.halo)
        else 0
    )


def layer_of(work: Contraction, variant: Variant) -> Layer:
    return _layer(variant, work.polyphase, work.channels, work.columns, work.spec.groups, work.second, work.is_step)


@lru_cache(maxsize=1024)
def _layer(
    variant: Variant,
    phases: Polyphase,
    channels: int,
    columns: int,
    groups: int,
    second: SecondProduct | None,
    is_step: bool,
) -> Layer:
    runs, (prologue, epilogue) = short_runs(phases, _MAX_HALO), (variant.prologue, variant.epilogue)
    lengths = [run.length for run in chain.from_iterable(runs) if run.length]
    return Layer(
        columns=columns,
        slices=groups * len(runs),
        chunks=ceil_div(channels * variant.x.dtype.itemsize, ROW_BYTES),
        runs=len(runs[0]),
        shortest_run=min(lengths),
        longest_run=max(lengths),
        halo=(max(lengths) - 1) * phases.row_step,
        column_values=len(epilogue.column_values) + variant.is_unit * len(prologue.column_values),
        instructions=epilogue.instructions + variant.is_unit * prologue.instructions,
        signals=len(epilogue.outputs) + sum(access.registers > 0 for access in epilogue.operands),
        second_taps=second.taps if second else 0,
        second_halo=second.halo if second else 0,
        is_step=is_step,
        uses_tensor_cores=variant.uses_tensor_cores,
        registers=tuple((part, count) for part in tiles.PARTS if (count := variant.registers(part))),
    )


def sources_of(outer: Problem, plan: ConvPlan, chip: Chip) -> list[Source]:
    """All that this layer will need, at this length and at any other."""
    kernels = [conv_source(plan.variant, tile) for tile in tiles.ladder(plan.layer, chip)]
    packing = pack_source(lower(plan.problem), ROW_BYTES // outer.x.dtype.itemsize)
    return [*kernels, *relayout.sources(outer, plan.problem), packing]


class ConvKernel(Kernel):
    def __init__(self, outer: Problem, plan: ConvPlan, gpu: Gpu) -> None:
        gpu.load_all(sources_of(outer, plan, gpu.chip))
        self.plan, work, (tile, shares_tiles, layout, _) = plan, lower(plan.problem), plan.choice
        kept_rows = tile.rows - plan.layer.second_halo
        item_rows = work.rows_per_phase if shares_tiles else round_up(work.rows_per_phase, kept_rows)
        across = plan.layer.slices * ceil_div(work.columns, tile.columns)
        self._grid = Grid(ceil_div(work.batch * item_rows, kept_rows) * across, 32 * tile.warps, layout.size)
        self._launch = gpu.launcher(conv_source(plan.variant, tile), self._grid)

        products = [work, second_product(work, outer.weights[1])] if work.is_unit else [work]
        self._packers = [Packer(each, ROW_BYTES // work.x.dtype.itemsize, gpu) for each in products]
        self.weight_format = tuple(each.format for each in self._packers)
        self._relayout = relayout.Relayout(outer, plan.problem, gpu)

        # See `share` in kernels/patch.cuh.
        warps = item_rows // (16 * tile.part.blocks) * work.phases
        self._outputs = OutputBuffers(plan.problem, warps if work.is_convolution else ceil_div(work.columns, 32))
        views = [work.x, View(work.weight.batch, 0, 0, work.weight.dtype), *work.operands, *self._outputs.views]
        self._addresses = struct.Struct(f"={2 + len(views)}Q")
        self._tensors, self._numbers = strides_and_constants(views, work.constants), _numbers(work, plan, item_rows)
        self._fixed = self._tensors + words([False, *self._numbers])

    def reversed(self) -> "ConvKernel":
        twin = copy.copy(self)
        twin._fixed = self._tensors + words([True, *self._numbers])
        return twin

    @property
    def tiling(self) -> str:
        choice = self.plan.choice
        return f"{choice.tile}, {self._grid.blocks} tiles" + " that items share" * choice.shares_tiles

    def pack(self, weights: Sequence[Tensor]) -> Tensor:
        first, *second = self._packers
        packed = torch.cat([first(weights[0]), second[0](weights[1])]) if second else first(*weights)
        return settled(packed) if self.plan.problem.weight_is_snapshot else packed

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        x = self._relayout.of_input(x)
        outputs, lengths = ([*ragged.outputs], ragged.lengths.data_ptr()) if ragged else (self._outputs.allocate(), 0)
        self._launch(self._addresses.pack(lengths, 0, *map(Tensor.data_ptr, (x, *operands, *outputs))) + self._fixed)
        return self._outputs.finish(self._relayout.of_outputs(outputs))


def _numbers(work: Contraction, plan: ConvPlan, item_rows: int) -> list[int]:
    """See kernels/tile.cuh."""
    (tile, shares_tiles, layout, _), layer, phases = plan.choice, plan.layer, work.polyphase
    runs = chain.from_iterable(short_runs(phases, _MAX_HALO))
    table = [each for run in runs for each in run]
    return [
        plan.problem.weight_is_snapshot,
        *(work.batch, work.input_rows, work.output_rows, work.channels, work.columns, round_up(work.columns, 32)),
        *(work.spec.groups, work.taps, layer.chunks),
        *(work.phases, layer.runs, phases.tap_step, phases.row_step, phases.input_step, layer.halo),
        *(work.second or (0, 0, 0)),
        *(tile.rows - layer.second_halo, ceil_div(work.columns, tile.columns), item_rows, shares_tiles, *layout[:-1]),
        *table,
        *[0] * (3 * MAX_RUNS - len(table)),
    ]
