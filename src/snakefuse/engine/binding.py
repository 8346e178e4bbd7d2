"""A plan's kernels and buffers for one batch size and one capacity. It serves every length up to that."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse import backends
from snakefuse.backends.protocol import AudioProblem, Backend, CompilesAhead, Problem, TensorInfo
from snakefuse.engine import memory
from snakefuse.engine.plan import Plan
from snakefuse.graph.arguments import Size
from snakefuse.graph.length import ONE, Length
from snakefuse.graph.steps import Operand, Step, Window
from snakefuse.ops.context import Launch, with_helpers
from snakefuse.ops.dispatch import info
from snakefuse.reference.contraction import Operation
from snakefuse.reference.padding import Pad
from snakefuse.reference.pointwise import Pointwise


class Bound(NamedTuple):
    step: Step
    problem: Problem | AudioProblem
    kernel: Any  # a Kernel or an AudioKernel, as the problem is
    weight: Any  # packed for it
    launch: Launch


class Binder:
    """Makes a plan's bindings. They share their packed weights, also with those of a plan that it is derived from."""

    def __init__(self, plan: Plan, backend: str | None, parent: "Binder | None" = None) -> None:
        self.plan, self.lives = plan, memory.lifetimes(plan.stages)
        self._backend = with_helpers(backend)
        self._packed: dict[tuple[int, Hashable], Any] = parent._packed if parent else {}

    def backend_for(self, problem: Problem | AudioProblem) -> Backend:
        return backends.choose(problem, self._backend)

    def packed(self, weight: Tensor | None, kernel: Any) -> Any:
        if weight is None or kernel.weight_format is None:
            return weight
        key = id(weight), kernel.weight_format
        if key not in self._packed:
            self._packed[key] = kernel.pack(weight)
        return self._packed[key]


class Binding:
    def __init__(self, binder: Binder, size: Size) -> None:
        self._binder, self.plan, self.size = binder, binder.plan, size
        # One row would read as no time axis, and compile other kernels.
        self.rows = {each: 1 if each == ONE else max(2, each.at_most(size.frames)) for each in self.plan.margins}
        self.infos = {each: memory.lay_out(each, size.batch, self.rows[each.length]) for each in binder.lives.moments}
        self._offsets, self.bytes = memory.place(self.infos, binder.lives)
        self._places: dict[Window, tuple[TensorInfo, int]] = {}
        self._problems = [[self._problem(step) for step in stage.steps] for stage in self.plan.stages]
        self._backends = {problem: binder.backend_for(problem) for stage in self._problems for problem in stage}

    def compile_ahead(self) -> None:
        for backend in set(self._backends.values()):
            if isinstance(backend, CompilesAhead):
                ours = [each for each, chosen in self._backends.items() if chosen is backend]
                backend.compile_ahead([each for each in ours if isinstance(each, Problem)])

    @cached_property
    def stages(self) -> list[list[Bound]]:
        kernels = {
            problem: backend.bind(problem) if isinstance(problem, Problem) else backend.bind_audio(problem)
            for problem, backend in self._backends.items()
        }

        def bound(step: Step, problem: Problem | AudioProblem) -> Bound:
            launch = Launch(problem.operation.name, self._backends[problem].name)
            return Bound(step, problem, kernels[problem], self._binder.packed(step.weight, kernels[problem]), launch)

        return [
            list(map(bound, stage.steps, each)) for stage, each in zip(self.plan.stages, self._problems, strict=True)
        ]

    def locate(self, window: Window) -> tuple[TensorInfo, int]:
        """With its offset in the arena, in elements."""
        if window not in self._places:
            _, strides, dtype, _ = self.infos[window.buffer]
            shape = self.size.batch, window.channels, self.rows[window.length]
            offset = self._offsets[window.buffer] // dtype.itemsize + window.row * strides[2] + window.start
            self._places[window] = TensorInfo(shape, strides, dtype, offset * dtype.itemsize % 16 == 0), offset
        return self._places[window]

    def _info(self, operand: Operand) -> TensorInfo:
        if isinstance(operand, Length):
            return TensorInfo((self.size.batch, 1, 1), (1, 1, 1), torch.int32, is_aligned=False)
        return self.locate(operand)[0] if isinstance(operand, Window) else info(operand)

    def _problem(self, step: Step) -> Problem | AudioProblem:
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
            )
        if isinstance(operation, Pad):
            operation = replace(operation, right=shape[2] - x.shape[2] - operation.left)
        elif isinstance(operation, Pointwise):
            x = x if x.shape == shape else x._replace(shape=shape, strides=x.broadcast_strides(3))
            if operation.program.outputs[0].is_sum:
                outputs = tuple(each._replace(shape=each.shape[:2], strides=each.strides[:2]) for each in outputs)
        return AudioProblem(operation, device, x, operands, outputs, is_ragged=True)
