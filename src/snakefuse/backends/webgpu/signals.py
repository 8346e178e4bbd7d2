"""The kernels of the operators that work along the last axis: programs, padding and the anti-aliased activation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.backends.webgpu.antialias import record_antialias
from snakefuse.backends.webgpu.commands import Commands
from snakefuse.backends.webgpu.elementwise import record_program
from snakefuse.backends.webgpu.gpu import Gpu
from snakefuse.backends.webgpu.launch import COPY, Lengths
from snakefuse.backends.webgpu.memory import Array
from snakefuse.backends.webgpu.round_trip import round_trip
from snakefuse.ir.ops.antialias import Antialias, AntialiasBackward
from snakefuse.ir.ops.moments import SQUARED_DEVIATIONS, TOTAL, Moments
from snakefuse.ir.ops.pad import Pad
from snakefuse.ir.ops.pointwise import Pointwise
from snakefuse.ir.problem import Problem

_MOST_COLUMNS = 2**16  # more become items, since a workgroup's rows must lie in one binding


class SignalKernel(Kernel):
    """The rows are the last axis, the columns the one before, and the items all the others."""

    def __init__(
        self, gpu: Gpu, operation: Pointwise | Moments | Pad | Antialias | AntialiasBackward, problem: Problem
    ) -> None:
        self._gpu, self._operation, self._problem = gpu, operation, problem
        self._has_columns = problem.is_ragged or math.prod(problem.x.shape[-2:-1]) <= _MOST_COLUMNS
        *self._leading, columns, rows = self._with_columns(problem.x.shape)
        self._shape = math.prod(self._leading), rows, columns

    def record(
        self,
        commands: Commands,
        x: Array,
        operands: Sequence[Array],
        outputs: Sequence[Array],
        lengths: Lengths | None = None,
    ) -> None:
        """A sum has one row."""
        x = x._replace(shape=self._shape)
        match operation := self._operation:
            case Pointwise():
                record_program(commands, operation.program, x, operands, outputs, lengths)
            case Moments():
                record_program(commands, TOTAL, x, (), outputs[:1], lengths)
                record_program(commands, SQUARED_DEVIATIONS, x, (outputs[0], *operands), outputs[1:], lengths)
            case Pad():
                record_program(commands, COPY, x, (), outputs, lengths, operation)
            case _:
                record_antialias(commands, operation, x, operands, outputs, lengths)

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        assert ragged is None, "a model's steps are recorded, not run"
        problem, (items, _, columns) = self._problem, self._shape
        inputs = [
            self._as_signal(tensor.detach().as_strided(info.shape, info.strides))
            for tensor, info in zip((x, *operands), (problem.x, *problem.operands), strict=True)
        ]
        outputs = [info.allocate(torch.device("cpu")) for info in problem.outputs]
        # Leading axes in an odd order do not merge into a view.
        dense = [each if each.dim() <= 3 and self._has_columns else each.contiguous() for each in outputs]
        round_trip(self._gpu, self.record, inputs, [each.view(items, columns, -1).mT for each in dense])
        return [each if each is made else each.copy_(made) for each, made in zip(outputs, dense, strict=True)]

    def _as_signal(self, tensor: Tensor) -> Tensor:
        *leading, columns, rows = self._with_columns(tensor.shape)
        if math.prod(leading) > 1:
            tensor = tensor.view(*leading, columns, rows).expand(*self._leading, columns, rows)
        return tensor.reshape(-1, columns, rows).mT

    def _with_columns(self, shape: Sequence[int]) -> list[int]:
        padded = [1, 1, *shape]
        return padded if self._has_columns else [*padded[:-1], 1, padded[-1]]
