"""Tensors of one shape and any strides as tiles of rows by columns, with the columns adjacent in memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from snakefuse.backends.contraction import View
from snakefuse.backends.triton.blocks import cover, least_padding
from snakefuse.backends.triton.source import Signature
from snakefuse.geometry import ceil_div
from snakefuse.ir.problem import TensorInfo


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each tensor
    has_time: bool  # it is the shape's last axis, or was merged with it


class Tiling:
    """The first tensor's strides order the axes. The innermost two are a tile's, and any others lead.

    With `keeps_time` the shape's last axis is merged with no other, and is either the rows or the columns. A
    ragged problem's rows are always time, and its columns channels.
    """

    def __init__(
        self, shape: Sequence[int], tensors: Sequence[TensorInfo], elements: int, keeps_time: bool, is_ragged: bool
    ) -> None:
        self._tensors, self._is_ragged = tensors, is_ragged
        axes = (
            [_axes(shape, tensors)[each] for each in (0, 2, 1)]
            if is_ragged
            else _merged_axes(shape, tensors, keeps_time)
        )
        is_flat = len(axes) < 2
        # Always a leading axis, so that a batch of one compiles nothing new.
        axes = [Axis(1, (0,) * len(tensors), False)] * (3 - len(axes)) + axes
        *self._leading, self._rows, self._columns = axes
        self.has_time_in_rows = self._rows.has_time

        is_per_column = any(c and not r for r, c in zip(self._rows.strides, self._columns.strides, strict=True))
        if is_flat:
            self._width = elements
        elif self._columns.has_time and (keeps_time or not is_per_column):
            self._width = 256  # whatever the length
        else:
            size = self._columns.size
            self._width = cover(size, 128) if size <= 128 else least_padding(size, (256, 128, 64))
        self.height = elements // self._width
        self._row_blocks = ceil_div(self._rows.size, self.height)
        self._column_blocks = ceil_div(self._columns.size, self._width)
        self._vector = 1 if self._columns.size % 8 else 8

    @property
    def grid(self) -> int:
        return math.prod(axis.size for axis in self._leading) * self._row_blocks * self._column_blocks

    @property
    def time_blocks(self) -> int:
        return self._row_blocks if self.has_time_in_rows else self._column_blocks

    def without_vectors(self) -> None:
        """Compile nothing for the lengths that happen to be multiples of 8."""
        self._vector = 1

    def strides(self, tensor: int) -> View:
        return View(0, self._rows.strides[tensor], self._columns.strides[tensor], self._tensors[tensor].dtype)

    def locate(self, signature: Signature) -> list[str]:
        """The entry point's first lines. They define `at`, `row_block` and `column_block`."""
        sizes = f"{signature.integer(self._rows.size)}, {signature.integer(self._columns.size, self._vector)}"
        tile = f"{self.height}, {self._width}, {signature.is_wide}"
        lines = [f"at, row_block, column_block, index0 = tiles.locate({sizes}, {tile})"]
        if self._is_ragged:
            lines.append("at = tiles.within_extent(at, index0, lengths)")
        for depth, axis in enumerate(self._leading[1:][::-1]):
            size = signature.integer(axis.size)
            lines.append(f"index{len(self._leading) - 1 - depth}, index0 = index0 % {size}, index0 // {size}")
        return lines

    def start(self, name: str, tensor: int, signature: Signature) -> str:
        """The tensor's address at this tile's leading indices."""
        if self._is_ragged:
            return signature.tensor(name)  # `at` has the item
        multiple = self._multiple(tensor)
        steps = [
            f"index{depth} * ({signature.integer(axis.strides[tensor], multiple)})"
            for depth, axis in enumerate(self._leading)
        ]
        return f"{signature.tensor(name)} + ({' + '.join(steps)})"

    def view(self, name: str, tensor: int, signature: Signature) -> str:
        _, row, column, *_ = self.strides(tensor)
        start = self.start(name, tensor, signature)
        batch = self.batch_stride(tensor, signature)
        return f"View({start}, {batch}, {signature.stride(row, self._multiple(tensor))}, {signature.stride(column)})"

    def batch_stride(self, tensor: int, signature: Signature) -> str:
        return signature.integer(self._leading[0].strides[tensor], self._multiple(tensor)) if self._is_ragged else "0"

    def _multiple(self, tensor: int) -> int:
        is_aligned = all(axis.strides[tensor] % 8 == 0 for axis in (*self._leading, self._rows))
        return self._vector if is_aligned and self._columns.strides[tensor] == 1 else 1


def _axes(shape: Sequence[int], tensors: Sequence[TensorInfo]) -> list[Axis]:
    last = len(shape) - 1
    strides = zip(*(info.broadcast_strides(len(shape)) for info in tensors), strict=True)
    return [Axis(size, each, index == last) for index, (size, each) in enumerate(zip(shape, strides, strict=True))]


def _merged_axes(shape: Sequence[int], tensors: Sequence[TensorInfo], keeps_time: bool) -> list[Axis]:
    """Outermost first. Neighbours that every tensor walks as one axis become one."""
    axes = [axis for axis in _axes(shape, tensors) if axis.size > 1 or (keeps_time and axis.has_time)]
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: -(axis.strides[0] or math.inf)):
        outer = merged[-1] if merged else None
        has_time = axis.has_time or bool(outer and outer.has_time)
        if (
            outer
            and outer.strides == tuple(axis.size * each for each in axis.strides)
            and not (keeps_time and has_time)
        ):
            merged[-1] = Axis(outer.size * axis.size, axis.strides, has_time)
        else:
            merged.append(axis)
    for index, axis in enumerate(merged[:-2] if keeps_time else []):
        if axis.has_time:
            merged.insert(-1, merged.pop(index))
    return merged
