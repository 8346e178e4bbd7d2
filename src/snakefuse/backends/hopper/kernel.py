"""A plan bound to its compiled code. A call only fills in addresses."""

import copy
import struct
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from snakefuse.backends.contraction import Contraction, OutputBuffers, lower
from snakefuse.backends.hopper import antialias, driver, modules, relayout, units
from snakefuse.backends.hopper.arguments import TENSOR_MAP_BYTES, fixed_arguments
from snakefuse.backends.hopper.packing import Packer, UnitPacker
from snakefuse.backends.hopper.plan import TilePlan, make_plan
from snakefuse.backends.hopper.source import Source, conv_source, pack_source
from snakefuse.backends.hopper.variant import Weights
from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.geometry import ceil_div
from snakefuse.ir.problem import Problem

_NO_MAP = bytes(TENSOR_MAP_BYTES)


class HopperKernel(Kernel):
    def __init__(self, outer: Problem) -> None:
        problem, plan = _planned(outer)
        work, device, processors = lower(problem), problem.device.index, _processors(problem.device)
        self.plan, variant, packs = plan, plan.variant, plan.variant.weights is Weights.PACKED
        modules.load_all(_sources(outer, problem, plan), device)

        function = modules.load(conv_source(variant, plan.tile.part), device)
        blocks = min(plan.tile_count, processors // plan.cluster * plan.cluster)
        self._launch = driver.Launcher(function, blocks, plan.threads, plan.memory.size, plan.cluster)
        self._packer = (UnitPacker if work.is_unit else Packer)(work, variant.chunk, device) if packs else None
        self.weight_format: Hashable | None = self._packer and self._packer.format
        self._input_map = None if variant.gather else _input_map(work, plan, device)
        self._weight_map = None if packs else _weight_map(work, plan, device)
        self._copy_in = relayout.transposer(outer.x, problem.x, problem.device)
        pairs = zip(problem.outputs, outer.outputs, strict=True)
        self._copies_out = [relayout.transposer(written, wanted, problem.device) for written, wanted in pairs]

        # See `share` in cuda/epilogue.cuh.
        warps = plan.row_tiles * work.phases * 4 * plan.tile.team_size
        self._outputs = OutputBuffers(problem, warps if work.is_convolution else ceil_div(work.columns, 32))
        self._addresses = struct.Struct(f"={3 + len(work.operands) + len(work.outputs)}Q")
        self._work, self._fixed = work, fixed_arguments(work, plan, self._outputs.views)

    def reversed(self) -> "HopperKernel":
        twin = copy.copy(self)
        twin._fixed = fixed_arguments(self._work, self.plan, self._outputs.views, is_reversed=True)
        return twin

    @property
    def tiling(self) -> str:
        return f"{self.plan.tile}, {self.plan.tile_count} tiles"

    def pack(self, weights: Sequence[Tensor]) -> Tensor:
        assert self._packer
        packed = self._packer(*weights)
        if self.plan.weights_are_settled:
            # Later launches read it without waiting, so one of torch's, which overlaps nothing, goes between.
            packed.new_empty(1).fill_(1)
        return packed

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        if self._copy_in:
            x = self._copy_in(x)
        outputs, lengths = ([*ragged.outputs], ragged.lengths.data_ptr()) if ragged else (self._outputs.allocate(), 0)
        addresses = [tensor.data_ptr() for tensor in (x, *operands, *outputs)]
        input_map = self._input_map.at(addresses[0]) if self._input_map else _NO_MAP
        weight_map = self._weight_map.at(addresses[1]) if self._weight_map else _NO_MAP
        self._launch(b"".join((input_map, weight_map, self._addresses.pack(lengths, *addresses), self._fixed)))
        if any(self._copies_out):
            outputs = [move(output) if move else output for move, output in zip(self._copies_out, outputs, strict=True)]
        return self._outputs.finish(outputs)


class AntialiasKernel(Kernel):
    def __init__(self, problem: Problem) -> None:
        source, blocks, self._fixed = antialias.launch_of(problem, _processors(problem.device))
        self._launch = driver.Launcher(modules.load(source, problem.device.index), blocks, antialias.THREADS)
        self._addresses = struct.Struct(f"={3 + len(problem.operands)}Q")
        self._blocks = blocks

    @property
    def tiling(self) -> str:
        return f"{self._blocks} blocks of {antialias.THREADS} threads"

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        assert ragged is not None
        tensors = (ragged.lengths, x, *operands, *ragged.outputs)
        self._launch(self._addresses.pack(*(tensor.data_ptr() for tensor in tensors)) + self._fixed)
        return [*ragged.outputs]


def compile_ahead(problems: Sequence[Problem]) -> None:
    sources = []
    for problem in problems:
        if problem.weights:
            sources += _sources(problem, *_planned(problem))
        else:
            sources.append(antialias.launch_of(problem, _processors(problem.device)).source)
    modules.start_loading(sources, problems[0].device.index)


def _planned(outer: Problem) -> tuple[Problem, TilePlan]:
    is_unit = isinstance(outer.operation, units.ResidualUnit)
    problem = units.ungrouped(outer) if is_unit else relayout.with_adjacent_channels(outer)
    return problem, make_plan(lower(problem), problem.weight_is_snapshot, _processors(problem.device))


def _processors(device: torch.device) -> int:
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count


def _sources(outer: Problem, problem: Problem, plan: TilePlan) -> list[Source]:
    """All that this layer will need, at this length and at any other."""
    variant = plan.variant
    packing = [pack_source(lower(problem), variant.chunk)] if variant.weights is Weights.PACKED else []
    return [*(conv_source(variant, part) for part in plan.ladder), *relayout.sources(outer, problem), *packing]


def _input_map(work: Contraction, plan: TilePlan, device: int) -> driver.TensorMapper:
    # A group is an axis of its own, so that a partial chunk ends in zeros and not in the next group's channels.
    sizes = (work.channels, work.spec.groups, work.input_rows, work.batch if work.x.batch else 1)
    box = (plan.variant.chunk, 1, plan.memory.box_rows, 1)
    return driver.TensorMapper(device, sizes, (work.channels, work.x.row, work.x.batch), box)


def _weight_map(work: Contraction, plan: TilePlan, device: int) -> driver.TensorMapper:
    weight, chunk, columns = work.weight, plan.variant.chunk, plan.variant.weight_box(plan.tile.columns)
    items = work.batch if weight.batch else 1
    if plan.variant.weights is Weights.BY_COLUMN:
        sizes, stride, box = (work.channels, 1, work.columns, items), weight.column, (chunk, 1, columns, 1)
    else:
        sizes, stride, box = (work.columns, 1, work.channels, items), weight.channel, (columns, 1, chunk, 1)
    return driver.TensorMapper(device, sizes, (0, stride, weight.batch), box)
