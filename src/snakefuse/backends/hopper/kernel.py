"""A plan bound to its compiled code. A call only fills in addresses."""

import copy
import struct
from collections.abc import Hashable, Sequence

from torch import Tensor

from snakefuse.backends.contraction import Contraction, OutputBuffers, lower
from snakefuse.backends.cuda import relayout
from snakefuse.backends.cuda.driver import Grid
from snakefuse.backends.cuda.gpu import Gpu
from snakefuse.backends.cuda.packing import Packer, pack_source, settled
from snakefuse.backends.cuda.source import Source
from snakefuse.backends.cuda.units import ResidualUnit
from snakefuse.backends.hopper import units
from snakefuse.backends.hopper.arguments import fixed_arguments
from snakefuse.backends.hopper.packing import UnitPacker
from snakefuse.backends.hopper.plan import TilePlan, make_plan
from snakefuse.backends.hopper.source import conv_source
from snakefuse.backends.hopper.tensor_maps import TENSOR_MAP_BYTES, TensorMapper
from snakefuse.backends.hopper.variant import Weights
from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.geometry import ceil_div
from snakefuse.ir.problem import Problem

_NO_MAP = bytes(TENSOR_MAP_BYTES)


class HopperKernel(Kernel):
    def __init__(self, outer: Problem, gpu: Gpu) -> None:
        problem, plan = planned(outer, gpu.chip.processors)
        work = lower(problem)
        self.plan, variant, packs = plan, plan.variant, plan.variant.weights is Weights.PACKED
        gpu.load_all(sources_of(outer, problem, plan))

        blocks = min(plan.tile_count, gpu.chip.processors // plan.cluster * plan.cluster)
        grid = Grid(blocks, plan.threads, plan.memory.size, plan.cluster)
        self._launch = gpu.launcher(conv_source(variant, plan.tile.part), grid)
        self._packer = (UnitPacker if work.is_unit else Packer)(work, variant.chunk, gpu) if packs else None
        self.weight_format: Hashable | None = self._packer and (self._packer.format,)
        self._input_map = None if variant.gather else _input_map(work, plan, gpu.index)
        self._weight_map = None if packs else _weight_map(work, plan, gpu.index)
        self._relayout = relayout.Relayout(outer, problem, gpu)

        # See `share` in kernels/patch.cuh.
        warps = plan.row_tiles * work.phases * 4 * plan.tile.team_size
        self._outputs = OutputBuffers(problem, warps if work.is_convolution else ceil_div(work.columns, 32))
        self._addresses = struct.Struct(f"={4 + len(work.operands) + len(work.outputs)}Q")
        self._work, self._fixed = work, fixed_arguments(work, plan, self._outputs.views)

    def reversed(self) -> "HopperKernel":
        twin = copy.copy(self)
        twin._fixed = fixed_arguments(self._work, self.plan, self._outputs.views, is_reversed=True)
        return twin

    @property
    def tiling(self) -> str:
        return f"{self.plan.tile}, {self.plan.tile_count} tiles" + f" of {self.plan.items} items" * (
            self.plan.items > 1
        )

    def pack(self, weights: Sequence[Tensor]) -> Tensor:
        assert self._packer
        packed = self._packer(*weights)
        return settled(packed) if self.plan.weights_are_settled else packed

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        x = self._relayout.of_input(x)
        outputs, lengths = ([*ragged.outputs], ragged.lengths.data_ptr()) if ragged else (self._outputs.allocate(), 0)
        addresses = [tensor.data_ptr() for tensor in (x, *operands, *outputs)]
        input_map = self._input_map.at(addresses[0]) if self._input_map else _NO_MAP
        weight_map = self._weight_map.at(addresses[1]) if self._weight_map else _NO_MAP
        self._launch(b"".join((input_map, weight_map, self._addresses.pack(lengths, 0, *addresses), self._fixed)))
        return self._outputs.finish(self._relayout.of_outputs(outputs))


def planned(outer: Problem, processors: int) -> tuple[Problem, TilePlan]:
    is_unit = isinstance(outer.operation, ResidualUnit)
    problem = units.ungrouped(outer) if is_unit else relayout.with_adjacent_channels(outer)
    return problem, make_plan(lower(problem), problem.weight_is_snapshot, processors)


def sources_of(outer: Problem, problem: Problem, plan: TilePlan) -> list[Source]:
    """All that this layer will need, at this length and at any other."""
    variant = plan.variant
    packing = [pack_source(lower(problem), variant.chunk)] if variant.weights is Weights.PACKED else []
    return [*(conv_source(variant, part) for part in plan.ladder), *relayout.sources(outer, problem), *packing]


def _input_map(work: Contraction, plan: TilePlan, device: int) -> TensorMapper:
    # A group is an axis of its own, so that a partial chunk ends in zeros and not in the next group's channels.
    sizes = (work.channels, work.spec.groups, work.input_rows, work.batch if work.x.batch else 1)
    strides, box = (
        (work.channels, work.x.row, work.x.batch),
        (plan.variant.chunk, 1, plan.copied_rows // plan.items, plan.items),
    )
    if plan.variant.shares_tiles:  # items come before time
        return TensorMapper(device, *((*axes[:-2], axes[-1], axes[-2]) for axes in (sizes, strides, box)))
    return TensorMapper(device, sizes, strides, box)


def _weight_map(work: Contraction, plan: TilePlan, device: int) -> TensorMapper:
    weight, chunk, columns = work.weight, plan.variant.chunk, plan.variant.weight_box(plan.tile.columns)
    items = work.batch if weight.batch else 1
    if plan.variant.weights is Weights.BY_COLUMN:
        sizes, stride, box = (work.channels, 1, work.columns, items), weight.column, (chunk, 1, columns, 1)
    else:
        sizes, stride, box = (work.columns, 1, work.channels, items), weight.channel, (columns, 1, chunk, 1)
    return TensorMapper(device, sizes, (0, stride, weight.batch), box)
