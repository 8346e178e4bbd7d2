"""Conv, transposed conv and matmul in the one form that GPU kernels see.

Every tensor is a strided (batch, row, column) view: a row is a time step and a column is a channel. A matmul is a
convolution with one tap. A bias is one more operand of the epilogue.
"""

import ctypes
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from snakefuse.expr.program import Program
from snakefuse.forks import cached_property
from snakefuse.geometry import ConvSpec, Polyphase, ceil_div, polyphase
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.problem import Problem, TensorInfo

HALVES = (torch.float16, torch.bfloat16)

# Tensor cores take at least 16 channels and 8 columns at a time, so layers this thin would mostly multiply padding.
MAX_DEPTHWISE_CHANNELS = 4
MAX_NARROW_COLUMNS = 2
_FEWEST_SHARING, _MOST_SHARED_ROWS = 4, 64


class View(NamedTuple):
    """Strides in elements, 0 along an axis that is broadcast or has one entry."""

    batch: int
    row: int
    column: int
    dtype: torch.dtype
    is_aligned: bool = True

    @property
    def has_aligned_rows(self) -> bool:
        """Whether columns are adjacent, and each row starts on a multiple of 8 elements and of 16 bytes."""
        return self.column == 1 and self.is_aligned and self.row % 8 == 0 and self.batch % 8 == 0


class WeightView(NamedTuple):
    """Strides in elements. `column` and `channel` count within a group."""

    batch: int
    group: int
    tap: int
    column: int
    channel: int
    dtype: torch.dtype
    is_aligned: bool


class SecondProduct(NamedTuple):
    taps: int
    left: int
    dilation: int

    @property
    def halo(self) -> int:
        return (self.taps - 1) * self.dilation


@dataclass(frozen=True)
class Contraction:
    spec: ConvSpec
    batch: int
    input_rows: int
    output_rows: int
    channels: int  # input channels of one group
    columns: int  # output channels of one group
    taps: int
    x: View
    weight: WeightView
    prologue: Program
    epilogue: Program
    operands: tuple[View, ...]  # the prologue's, then the epilogue's
    outputs: tuple[View | None, ...]  # None for a sum, whose view depends on the tile
    is_convolution: bool  # if so, sums run down the rows; otherwise across the columns
    is_ragged: bool
    is_step: bool
    spare_rows: int
    second: SecondProduct | None  # of a residual unit, whose prologue runs between the two: see cuda/units.py
    gate: Program | None  # makes one result of two of the columns: see cuda/gates.py

    @property
    def is_unit(self) -> bool:
        return self.second is not None

    @cached_property
    def polyphase(self) -> Polyphase:
        return polyphase(self.spec, self.taps)

    @property
    def phases(self) -> int:
        return self.spec.stride if self.spec.transposed else 1

    @property
    def rows_per_phase(self) -> int:
        return ceil_div(self.output_rows, self.phases)

    @property
    def is_depthwise(self) -> bool:
        return self.is_convolution and self.channels <= MAX_DEPTHWISE_CHANNELS

    @property
    def is_narrow(self) -> bool:
        return self.is_convolution and self.columns <= MAX_NARROW_COLUMNS

    @property
    def used_rows_per_phase(self) -> int:
        return ceil_div(self.output_rows - self.spare_rows, self.phases)

    @property
    def are_items_alike(self) -> bool:
        """Whether they can share a tile, which has one weight, one set of column values and one set of sums."""
        has_own_columns = any(view.batch and not view.row for view in self.operands)
        return not (self.weight.batch or has_own_columns or None in self.outputs)

    @property
    def has_short_items(self) -> bool:
        """Whether a tile for each item would be mostly empty, so that items should share them."""
        is_short = self.batch >= _FEWEST_SHARING and self.rows_per_phase <= _MOST_SHARED_ROWS
        return self.is_step and is_short and None not in self.outputs and not self.is_unit

    @property
    def constants(self) -> list[float]:
        """The prologue's, then the epilogue's, rounded to fp32."""
        return [
            ctypes.c_float(value).value for value in self.prologue.constants + (self.gate or self.epilogue).constants
        ]


def is_conv(problem: Problem) -> bool:
    """Whether it is one convolution or product, and not an operator that a back end has made of several."""
    return type(problem.operation) is Conv


def conv_of(problem: Problem) -> Conv:
    assert isinstance(problem.operation, Conv)
    return problem.operation


@lru_cache(maxsize=16)
def lower(problem: Problem) -> Contraction:
    operation, shape, weight_info = conv_of(problem), problem.shape, problem.weights[0]
    epilogue = operation.epilogue.after_bias() if operation.has_bias else operation.epilogue

    def view(info: TensorInfo) -> View:
        batch, middle, last = info.broadcast_strides(3)
        row, column = (last, middle) if operation.is_convolution else (middle, last)
        return View(batch, row, column, info.dtype, info.is_aligned)

    groups = operation.spec.groups
    first, middle, last = weight_info.broadcast_strides(3)
    gate = getattr(operation, "gate", None)
    if operation.is_convolution:
        channels, columns, taps = problem.x.shape[1] // groups, shape[1] // groups, weight_info.shape[2]
        input_rows, output_rows = problem.x.shape[2], shape[2]
        per_group = first * (weight_info.shape[0] // groups)
        column, channel = (middle, first) if operation.spec.transposed else (first, middle)
        weight = (0, per_group, last, column, channel)
    else:
        channels, columns, taps = problem.x.shape[-1], shape[-1], 1
        input_rows = output_rows = shape[-2]
        column, channel = (middle, last) if operation.name == "linear" else (last, middle)
        weight = (first, 0, 0, column, channel)

    if gate:  # its two weights come interleaved
        columns, weight = 2 * columns, (0, 0, 0, channels, 1)

    contraction = Contraction(
        spec=operation.spec,
        batch=shape[0] if len(shape) == 3 else 1,
        input_rows=input_rows,
        output_rows=output_rows,
        channels=channels,
        columns=columns,
        taps=taps,
        x=view(problem.x),
        weight=WeightView(*weight, weight_info.dtype, weight_info.is_aligned),
        prologue=operation.prologue,
        epilogue=epilogue,
        operands=tuple(map(view, problem.operands)),
        outputs=tuple(
            None if output.is_sum else view(info)
            for output, info in zip(epilogue.outputs, problem.outputs, strict=True)
        ),
        is_convolution=operation.is_convolution,
        is_ragged=problem.is_ragged,
        is_step=problem.is_step,
        spare_rows=problem.spare_rows,
        second=_second_product(problem),
        gate=gate,
    )
    return contraction if operation.is_convolution else _fold_batch(contraction)


def _second_product(problem: Problem) -> SecondProduct | None:
    spec = getattr(problem.operation, "second", None)
    return spec and SecondProduct(problem.weights[1].shape[2], spec.left, spec.dilation)


def _fold_batch(product: Contraction) -> Contraction:
    """Make a batch that shares its weight one tall matrix, so that short items do not each waste a tile."""
    rows = product.output_rows
    views = [product.x, *product.operands, *filter(None, product.outputs)]
    if product.weight.batch or (rows > 1 and any(view.batch != view.row * rows for view in views)):
        return product

    def fold(view: View) -> View:
        return view._replace(batch=0, row=view.row if rows > 1 else view.batch)

    return replace(
        product,
        batch=1,
        input_rows=product.batch * rows,
        output_rows=product.batch * rows,
        x=fold(product.x),
        operands=tuple(map(fold, product.operands)),
        outputs=tuple(view and fold(view) for view in product.outputs),
    )


def unsupported_by_kernels(problem: Problem) -> str | None:
    """What no GPU kernel takes."""
    if torch.float64 in (problem.x.dtype, *(output.dtype for output in problem.outputs)):
        return "float64 runs on the reference back end"
    if 0 in problem.x.shape or 0 in problem.shape:
        return "there is nothing to multiply"
    return None


class OutputBuffers:
    """Allocates what a kernel writes, and turns that into the operator's outputs.

    For a sum the kernel writes `slots` partial sums, which are added afterwards. Atomics would be one launch fewer,
    but would not give the same bits on every run.
    """

    def __init__(self, problem: Problem, slots: int) -> None:
        work = lower(problem)
        kept = work.columns * work.spec.groups if work.is_convolution else work.output_rows
        partials = TensorInfo((work.batch, slots, kept), (slots * kept, kept, 1), torch.float32)
        self._device = problem.device
        self._sum_shape = problem.shape[:-1]
        self._sums = [index for index, view in enumerate(work.outputs) if view is None]
        self._buffers = [partials if index in self._sums else info for index, info in enumerate(problem.outputs)]
        self.views = [view or View(slots * kept, kept, 1, torch.float32) for view in work.outputs]

    def allocate(self) -> list[Tensor]:
        return [info.allocate(self._device) for info in self._buffers]

    def finish(self, buffers: list[Tensor]) -> list[Tensor]:
        for index in self._sums:
            buffers[index] = buffers[index].sum(1).view(self._sum_shape).detach()  # as no view, it may be changed
        return buffers
