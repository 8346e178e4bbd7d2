"""A program by itself: `snake`, `clamp`, a `FusedActivation` called on a tensor, and the derivative of each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snakefuse.expr.evaluate import evaluate, output_dtype, working_dtype
from snakefuse.expr.program import Program
from snakefuse.ir.composition import zero_tails
from snakefuse.ir.length import ONE, Length
from snakefuse.ir.operator import Programmed, Reach, UnstreamableError
from snakefuse.ir.ops.sum import NEEDS_WHOLE_SIGNAL
from snakefuse.ir.problem import Problem
from snakefuse.ir.types import Type, broadcast, require


@dataclass(frozen=True)
class Pointwise(Programmed):
    """Its inputs are x and the program's operands. In a graph x broadcasts too."""

    program: Program
    name: str = "pointwise"

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        require(len(inputs) == 1 + self.program.operand_count, "its program reads another number of operands")
        return output_types(self.program, broadcast(inputs, inputs[0].dtype))

    def length(self, inputs: Sequence[Type]) -> Length:
        return broadcast(inputs, torch.float32).length

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        return evaluate(self.program, x, operands, x.dtype)

    def compose_ragged(self, x: Tensor, operands: Sequence[Tensor], ends: Tensor, output_ends: Tensor) -> list[Tensor]:
        outputs = self.program.outputs
        terms = (each._replace(is_sum=False, dtype=working_dtype(x.dtype)) if each.is_sum else each for each in outputs)
        values = evaluate(replace(self.program, outputs=tuple(terms)), x, operands, x.dtype)
        values = [zero_tails(value, output_ends) for value in values]
        return [value.sum(-1) if output.is_sum else value for value, output in zip(values, outputs, strict=True)]

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        if any(each.is_sum for each in self.program.outputs):
            raise UnstreamableError(NEEDS_WHOLE_SIGNAL)
        return [Reach()] * len(inputs)

    def fit(self, problem: Problem) -> Problem:
        """x is expanded to the result's shape, and a sum has no time axis."""
        x, shape = problem.x, problem.shape
        outputs = (
            info._replace(shape=info.shape[:2], strides=info.strides[:2]) if output.is_sum else info
            for info, output in zip(problem.outputs, self.program.outputs, strict=True)
        )
        x = x if x.shape == shape else x._replace(shape=shape, strides=x.broadcast_strides(3))
        return problem._replace(x=x, outputs=tuple(outputs))


def output_types(program: Program, x: Type) -> list[Type]:
    """Of a program that runs over x."""
    return [Type(output_dtype(each, x.dtype), x.channels, ONE if each.is_sum else x.length) for each in program.outputs]
