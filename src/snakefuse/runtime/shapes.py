"""A graph's buffers and problems at one batch size and one capacity, wherever the buffers lie."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from snakefuse.ir.graph import Value
from snakefuse.ir.length import ONE, Length, Size
from snakefuse.ir.operator import Operator
from snakefuse.ir.ops.sources import RowCount, Weight
from snakefuse.ir.problem import Problem, TensorInfo
from snakefuse.passes import memory
from snakefuse.passes.storage import Storage


class Target(NamedTuple):
    """Where and how a graph is to run."""

    device: torch.device  # of the tensors that go in and come out
    backend: str | None  # the key of the one that is forced
    allows_tf32: bool
    example: Size  # what calls will be like
    is_step: bool = False  # see Problem


class Shapes:
    def __init__(self, storage: Storage, weights: Mapping[str, Tensor], target: Target, size: Size) -> None:
        self._storage, self._weights, self._target, self._batch = storage, weights, target, size.batch
        self._frames = size.frames
        # One row would read as no time axis, and compile other kernels.
        frames = {each: max(size.frames, 2 if each.slope == 1 else 1) for each in storage.margins}
        self.rows = {each: 1 if each == ONE else max(2, each.at_most(frames[each])) for each in storage.margins}
        states = {*storage.states, *storage.states.values()}
        self.buffers = {
            each: memory.lay_out(each, size.batch, self.rows[each.length], each in states) for each in storage.buffers
        }
        self._located: dict[Value, tuple[TensorInfo, int]] = {}

    def locate(self, value: Value) -> tuple[TensorInfo, int]:
        """With its offset in its buffer, in elements."""
        if value not in self._located:
            buffer, channel, row = self._storage.homes[value]
            _, strides, dtype, _ = self.buffers[buffer]
            shape, offset = (self._batch, value.channels, self.rows[value.length]), row * strides[2] + channel
            self._located[value] = TensorInfo(shape, strides, dtype, offset * dtype.itemsize % 16 == 0), offset
        return self._located[value]

    def problem(self, op: Operator, inputs: Sequence[Value], outputs: Sequence[Value], length: Length) -> Problem:
        """`length` is what the operator computes, before any sum."""
        x, *others = map(self._info, inputs)
        problem = Problem(
            operation=op,
            device=self._target.device,
            x=x,
            operands=tuple(others[op.weight_count :]),
            outputs=tuple(map(self._info, outputs)),
            shape=(self._batch, outputs[0].channels, self.rows[length]),
            weights=tuple(others[: op.weight_count]),
            weight_is_snapshot=True,
            allows_tf32=self._target.allows_tf32,
            is_ragged=True,
            is_step=self._target.is_step,
            spare_rows=self.rows[length] - max(1, length.at_most(self._frames)),
        )
        return op.fit(problem)

    def _info(self, value: Value) -> TensorInfo:
        if isinstance(value.op, RowCount):  # in the table of lengths, after the extent
            return TensorInfo((self._batch, 1, 1), (1, 1, 1), torch.int32, is_aligned=False)
        return TensorInfo.of(self._weights[value.op.key]) if isinstance(value.op, Weight) else self.locate(value)[0]
