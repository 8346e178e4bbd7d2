"""A convolution or a product, bound to the driver in code/convolution.py."""

import math
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from snakefuse.backends.contraction import Contraction, View, lower
from snakefuse.backends.cpu import winograd
from snakefuse.backends.cpu.code.convolution import ConvolutionArguments, convolution
from snakefuse.backends.cpu.code.levels import Window, screen
from snakefuse.backends.cpu.code.multiply import multiply
from snakefuse.backends.cpu.code.packing import survey
from snakefuse.backends.cpu.code.panels import transpose
from snakefuse.backends.cpu.code.repair import DirectTap, Repair
from snakefuse.backends.cpu.code.transforms import transform
from snakefuse.backends.cpu.compiler import address_of
from snakefuse.backends.cpu.launch import Launcher, Outputs, Record, addresses_of
from snakefuse.backends.cpu.layer import Layer, layer_of
from snakefuse.backends.cpu.layout import Layout, lay_out
from snakefuse.backends.cpu.machine import Machine
from snakefuse.backends.cpu.packing import Packed, Packing
from snakefuse.backends.cpu.stages import COPY, NO_STAGE, Panel, Strided, bind_fill, bind_stage, runs_in_time
from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.forks import cached_property
from snakefuse.geometry import PADDING_MODES, ceil_div
from snakefuse.ir.problem import Problem


class Convolution(Kernel):
    """A call's addresses are the weight's, x's, the operands' and the outputs'; with Winograd, then the original
    weight's and the gains'."""

    def __init__(self, problem: Problem, machine: Machine, allows_winograd: bool) -> None:
        work = lower(problem)
        layer, spec = layer_of(work, machine), work.spec
        scheme = layer.best_scheme if allows_winograd else None
        # They are compiled even if this call is too short for them, so that a longer one compiles nothing.
        matrices = (winograd.spread(scheme), winograd.collect(scheme)) if scheme else ()
        transforms = [address_of(transform, machine, matrix) for matrix in matrices]
        read_weight = _bind_original(work, machine) if scheme else NO_STAGE
        if scheme:
            address_of(screen, machine)
            address_of(survey, machine)
        if scheme and not (problem.weight_is_snapshot or layer.repays_packing(scheme, work.batch, work.rows_per_phase)):
            scheme = None
        self.scheme, self._packing = scheme, Packing.of(work, layer, scheme)
        self.weight_format: Hashable | None = self._packing
        self._problem, self._machine, self._tile = problem, machine, layer.tile

        layout = lay_out(layer, scheme)
        geometry, repair = layout.geometry, _bind_repair(work, layer, layout, read_weight)
        skipped, crop = divmod(spec.left, spec.stride) if spec.transposed else (-spec.left, 0)
        blocks = ceil_div(work.output_rows + crop, geometry.block_rows * geometry.phases)
        strips, bands = (ceil_div(layer.columns, each) for each in (geometry.width, geometry.band_columns))
        is_sum = [view is None for view in work.outputs]
        self._outputs = Outputs(problem.outputs, is_sum, slots=blocks if work.is_convolution else bands)
        prologue, epilogue, zeros = stages = _bind_stages(work, machine, self._outputs.slot_stride)
        spread, collect = transforms if scheme else (0, 0)
        plan = ConvolutionArguments(
            batch=work.batch,
            input_rows=work.input_rows,
            output_rows=work.output_rows,
            origin=skipped - layer.lead,
            crop=crop,
            mode=PADDING_MODES.index(spec.padding_mode),
            before=spec.left,
            after=spec.right,
            item_floats=math.prod(self._packing.shape[1:]) if work.weight.batch else 0,
            sums_rows=int(work.is_convolution),
            prologue=prologue.address,
            epilogue=epilogue.address,
            zeros=zeros.address,
            transpose=address_of(transpose, machine),
            multiply=address_of(multiply, machine, layer.tile, geometry.pitch * layer.stride, layout.depth_step),
            spread=spread,
            collect=collect,
            repair=repair.address,
        )
        rows = work.batch * work.rows_per_phase * geometry.groups
        self._launch = Launcher(
            address_of(convolution, machine),
            Record([*plan, *geometry, *chain(*layout.products)], keeps=[*stages, repair]),
            layout.scratch_floats,
            units=work.batch * blocks * geometry.groups * (strips if work.is_convolution else bands),
            operations=rows * layer.columns * (layer.depth * work.taps + 32),
        )

    @property
    def tiling(self) -> str:
        return f"{self._tile}, Winograd with {self.scheme.points} points" if self.scheme else str(self._tile)

    def pack(self, weights: Sequence[Tensor]) -> Packed:
        return self._packing.pack(*weights)

    def run(self, x: Tensor, operands: Sequence[Any], ragged: Ragged | None = None) -> list[Tensor]:
        weight, *rest = operands
        if self.scheme and weight.gains is None:
            return self._direct.run(x, operands, ragged)
        outputs = self._outputs.allocate(ragged)
        addresses = addresses_of(weight.terms, x, *rest, *outputs)
        if weight.original is not None and weight.gains is not None:
            addresses += [weight.original.data_ptr(), weight.gains.ctypes.data]
        self._launch(addresses, (ragged.lengths, ragged.input_lengths) if ragged else ())
        return self._outputs.finish(outputs, ragged)

    def write(self, outputs: Sequence[Tensor], weight: Packed, x: Tensor, operands: Sequence[Tensor]) -> None:
        """Into tensors that are laid out as the problem's, whatever their shapes and dtypes say."""
        assert self.scheme is None
        self._launch(addresses_of(weight.terms, x, *operands, *outputs))

    @cached_property
    def _direct(self) -> "Convolution":
        """For a weight whose values do not suit Winograd."""
        return Convolution(self._problem, self._machine, allows_winograd=False)


def _original_index(work: Contraction) -> int:
    return 2 + len(work.operands) + len(work.outputs)


def _bind_original(work: Contraction, machine: Machine) -> Record:
    """A stage that reads one tap of the original weight, with a row for each channel."""
    weight = work.weight
    view = View(weight.group, weight.channel, weight.column, weight.dtype)
    source = Strided(_original_index(work), view, slot_stride=weight.tap)
    return bind_stage(machine, COPY, [source], [Panel(dtype=work.x.dtype)], runs_in_time(view))


def _bind_repair(work: Contraction, layer: Layer, layout: Layout, read_weight: Record) -> Record:
    if layout.screening is None:
        return NO_STAGE
    windows = [Window(taps[0].row, taps[-1].row + 1) for taps in layer.phases]
    screening = Record([*layout.screening, *chain(*windows)])
    direct = [
        DirectTap(tap.index, tap.row * layout.geometry.pitch, phase * layout.geometry.band_pitch, int(number > 0))
        for phase, taps in enumerate(layer.phases)
        for number, tap in enumerate(taps)
    ]
    plan = Repair(
        taps=len(direct),
        run_rows=layer.tile.rows,
        marks=layout.screening.marks,
        piece=layout.piece,
        read=read_weight.address,
        gains=_original_index(work) + 1,
        screen=address_of(screen, layer.machine),
        screening=screening.address,
    )
    return Record([*plan, *chain(*direct)], keeps=[read_weight, screening])


def _bind_stages(work: Contraction, machine: Machine, slot_stride: int) -> list[Record]:
    """The prologue, the epilogue, and the zeros past a ragged item's end."""
    x, *operands = (Strided(1 + index, view) for index, view in enumerate((work.x, *work.operands)))
    kept = slot_stride // work.batch
    partial_sums = View(kept, 0, 1, torch.float32) if work.is_convolution else View(kept, 1, 0, torch.float32)
    outputs = [
        Strided(index, view) if view else Strided(index, partial_sums, slot_stride)
        for index, view in enumerate(work.outputs, 2 + len(operands))
    ]
    split, is_turned = work.prologue.operand_count, runs_in_time(next(filter(None, work.outputs), work.x))
    # As on the other back ends, a prologue's result is rounded to x's dtype.
    rounded = Panel(dtype=work.x.dtype)
    prologue = bind_stage(machine, work.prologue, [x, *operands[:split]], [rounded], runs_in_time(work.x))
    epilogue = bind_stage(machine, work.epilogue, [Panel(), *operands[split:]], outputs, is_turned, work.is_convolution)
    return [prologue, epilogue, bind_fill(machine, 0, outputs, is_turned) if work.is_ragged else NO_STAGE]
