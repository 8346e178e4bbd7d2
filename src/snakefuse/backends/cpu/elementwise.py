"""Pointwise programs and padding, on tensors of any rank, bound to the driver in code/elementwise.py."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from snakefuse.backends.contraction import View
from snakefuse.backends.cpu.code.elementwise import ElementwiseArguments, elementwise
from snakefuse.backends.cpu.compiler import address_of
from snakefuse.backends.cpu.launch import Launcher, Outputs, Record, addresses_of
from snakefuse.backends.cpu.machine import Machine
from snakefuse.backends.cpu.stages import COPY, NO_STAGE, Strided, bind_fill, bind_stage, runs_in_time
from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.geometry import PADDING_MODES, ceil_div
from snakefuse.ir.ops.pad import Pad
from snakefuse.ir.ops.pointwise import Pointwise
from snakefuse.ir.problem import Problem, TensorInfo

_BLOCK_FLOATS = 2**14
_LONGEST_RUN = 2**11  # of adjacent elements in one block


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each tensor


class Walk(NamedTuple):
    """A tensor's axes as the driver's three. Any that are left over take a launch for each of their entries."""

    items: Axis
    rows: Axis
    columns: Axis
    others: list[Axis]


def walk_of(shape: Sequence[int], tensors: Sequence[TensorInfo], keeps_time: bool, is_ragged: bool = False) -> Walk:
    """In the first tensor's order in memory. With `keeps_time`, the rows are the last axis and nothing else."""
    strides = zip(*(each.broadcast_strides(len(shape)) for each in tensors), strict=True)
    axes = [Axis(size, each) for size, each in zip(shape, strides, strict=True)]
    if is_ragged:
        return Walk(axes[0], axes[2], axes[1], [])
    time = [axes.pop()] if keeps_time else []
    merged: list[Axis] = []  # innermost first
    for axis in sorted((each for each in axes if each.size > 1), key=lambda each: each.strides[0]):
        if merged and axis.strides == tuple(stride * merged[-1].size for stride in merged[-1].strides):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * axis.size)
        else:
            merged.append(axis)
    single = Axis(1, (0,) * len(tensors))
    columns, *outer = merged or [single]
    rows, *outer = time + outer or [single]
    items, *others = sorted(outer, reverse=True) or [single]
    return Walk(items, rows, columns, others)


class Elementwise(Kernel):
    """A call's addresses are x's, the operands' and the outputs'."""

    def __init__(self, operation: Pointwise | Pad, problem: Problem, machine: Machine) -> None:
        program, pad = (COPY, operation) if isinstance(operation, Pad) else (operation.program, None)
        is_sum = [output.is_sum for output in program.outputs]
        inputs = [problem.x, *problem.operands]
        written = [_slot_of(info) if summed else info for info, summed in zip(problem.outputs, is_sum, strict=True)]
        leader = next((info for info, summed in zip(written, is_sum, strict=True) if not summed), problem.x)
        tensors, keeps_time = [leader, *inputs, *written], pad is not None or any(is_sum)
        items, rows, columns, others = walk_of(leader.shape, tensors, keeps_time, problem.is_ragged)
        leading, *views = map(View, items.strides, rows.strides, columns.strides, (each.dtype for each in tensors))

        is_turned = runs_in_time(leading)
        run = min(rows.size if is_turned else columns.size, _LONGEST_RUN)
        block_rows, block_columns = (run, _BLOCK_FLOATS // run) if is_turned else (_BLOCK_FLOATS // run, run)
        blocks = ceil_div(rows.size, block_rows)
        self._outputs = Outputs(problem.outputs, is_sum, slots=blocks)
        slot_strides = [0] * len(inputs) + [self._outputs.slot_stride * summed for summed in is_sum]
        places = list(map(Strided, itertools.count(), views, slot_strides))
        sources, targets = places[: len(inputs)], places[len(inputs) :]
        stages = [
            bind_stage(machine, program, sources, targets, is_turned),
            bind_fill(machine, pad.value, targets, is_turned) if pad else NO_STAGE,
            bind_fill(machine, 0, targets, is_turned) if problem.is_ragged else NO_STAGE,
        ]
        plan = ElementwiseArguments(
            *(items.size, problem.x.shape[-1] if pad else rows.size, rows.size, columns.size),
            *(block_rows, block_columns, pad.left if pad else 0, PADDING_MODES.index(pad.mode if pad else "zeros")),
            *(each.address for each in stages),
        )
        self._launch = Launcher(
            address_of(elementwise, machine),
            Record(plan, keeps=stages),
            scratch_floats=0,
            units=items.size * blocks * ceil_div(columns.size, block_columns),
            operations=items.size * rows.size * columns.size * (8 + program.instructions(program.dependents([0]))),
        )
        self._pads, self._block = pad is not None, (block_rows, block_columns)
        self._offsets = [  # in bytes, for each launch and each tensor
            [
                info.dtype.itemsize * sum(at * axis.strides[number] for at, axis in zip(entry, others, strict=True))
                for number, info in enumerate(tensors[1:], 1)
            ]
            for entry in itertools.product(*(range(axis.size) for axis in others))
        ]

    @property
    def tiling(self) -> str:
        return "blocks of {} rows by {} columns".format(*self._block)

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        outputs = self._outputs.allocate(ragged)
        addresses = addresses_of(x, *operands, *outputs)
        # A program's x may be broadcast in time, and then has a length of 1.
        lengths = (ragged.lengths, ragged.input_lengths if self._pads else ragged.lengths) if ragged else ()
        for offsets in self._offsets:
            self._launch(map(int.__add__, addresses, offsets), lengths)
        return self._outputs.finish(outputs, ragged)


def _slot_of(total: TensorInfo) -> TensorInfo:
    """A sum's slot, as an output that does not move in time."""
    strides = tuple(math.prod(total.shape[axis + 1 :]) for axis in range(len(total.shape)))
    return TensorInfo((*total.shape, 1), (*strides, 0), torch.float32)
