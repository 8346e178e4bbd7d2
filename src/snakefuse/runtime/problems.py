"""What a plan's steps ask of a back end at one batch size and one capacity, wherever their buffers lie."""

from dataclasses import replace

import torch

from snakefuse.backends.protocol import AudioProblem, Problem, TensorInfo
from snakefuse.frontends.torch.arguments import Size
from snakefuse.frontends.torch.length import ONE, Length
from snakefuse.frontends.torch.steps import Buffer, Operand, Step, Window
from snakefuse.ops.dispatch import info
from snakefuse.reference.contraction import Operation
from snakefuse.reference.padding import Pad
from snakefuse.reference.pointwise import Pointwise
from snakefuse.runtime import memory
from snakefuse.runtime.plan import Plan


class Problems:
    def __init__(self, plan: Plan, size: Size) -> None:
        self.plan, self.size = plan, size
        # One row would read as no time axis, and compile other kernels.
        self.rows = {each: 1 if each == ONE else max(2, each.at_most(size.frames)) for each in plan.margins}
        self._places: dict[Window, tuple[TensorInfo, int]] = {}

    def layout(self, buffer: Buffer) -> TensorInfo:
        return memory.lay_out(buffer, self.size.batch, self.rows[buffer.length])

    def locate(self, window: Window) -> tuple[TensorInfo, int]:
        """With its offset in its buffer, in elements."""
        if window not in self._places:
            _, strides, dtype, _ = self.layout(window.buffer)
            shape = self.size.batch, window.channels, self.rows[window.length]
            offset = window.row * strides[2] + window.start
            self._places[window] = TensorInfo(shape, strides, dtype, offset * dtype.itemsize % 16 == 0), offset
        return self._places[window]

    def of(self, step: Step) -> Problem | AudioProblem:
        operation, device = step.operation, self.plan.arguments.device
        x, operands, outputs = self._info(step.x), (*map(self._info, step.operands),), (*map(self._info, step.outputs),)
        shape = (*outputs[0].shape[:2], self.rows[step.length])
        if isinstance(operation, Operation):
            assert step.weight is not None
            spec, taps = operation.spec._replace(right=0), step.weight.shape[2]
            if spec.transposed:
                right = spec.output_length(x.shape[2], taps) - shape[2]
            else:
                right = (shape[2] - 1) * spec.stride + spec.span(taps) - spec.left - x.shape[2]
            return Problem(
                *(operation._replace(spec=spec._replace(right=right)), device, x, info(step.weight)),
                *(None if step.bias is None else info(step.bias), operands, shape, outputs),
                weight_is_snapshot=True,
                allows_tf32=self.plan.precision == "tf32" and not step.is_exact,
                is_ragged=True,
                is_unit=step.second_weight is not None,
            )
        if isinstance(operation, Pad):
            operation = replace(operation, right=shape[2] - x.shape[2] - operation.left)
        elif isinstance(operation, Pointwise):
            x = x if x.shape == shape else x._replace(shape=shape, strides=x.broadcast_strides(3))
            if operation.program.outputs[0].is_sum:
                outputs = tuple(each._replace(shape=each.shape[:2], strides=each.strides[:2]) for each in outputs)
        return AudioProblem(operation, device, x, operands, outputs, is_ragged=True)

    def _info(self, operand: Operand) -> TensorInfo:
        if isinstance(operand, Length):
            return TensorInfo((self.size.batch, 1, 1), (1, 1, 1), torch.int32, is_aligned=False)
        return self.locate(operand)[0] if isinstance(operand, Window) else info(operand)
