"""The phase of a complex signal, such as an STFT's bins."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snakefuse.ir.graph import GraphBuilder, Value
from snakefuse.ir.operator import Operator, Reach
from snakefuse.ir.ops.primitive import Primitive
from snakefuse.ir.ops.sources import Scalar
from snakefuse.ir.types import Type, broadcast


@dataclass(frozen=True)
class Angle(Operator):
    """Its inputs are the real and the imaginary part. On the negative real axis it jumps from π to -π."""

    name = "angle"

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        real, imaginary = inputs
        return [broadcast([real, imaginary], torch.float32)]

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        return [torch.complex(x.float(), operands[0].float()).angle()]

    def decompose(self, build: GraphBuilder, inputs: Sequence[Value]) -> Sequence[Value]:
        def apply(name: str, *args: Value | float) -> Value:
            return build.add(Primitive(name), *(it if isinstance(it, Value) else build.add(Scalar(it)) for it in args))

        x, y = (build.add(Exactly("detach"), each) for each in inputs)
        half_turn = apply("where", apply("lt", y, 0.0), -math.pi, math.pi)
        is_steep = apply("lt", apply("abs", x), apply("abs", y))
        smaller, larger = apply("where", is_steep, x, y), apply("where", is_steep, y, x)
        within = apply("atan", apply("div", smaller, apply("where", larger, larger, 1.0)))
        steep = apply("sub", apply("mul", half_turn, 0.5), within)
        flat = apply("add", within, apply("where", apply("lt", x, 0.0), half_turn, 0.0))
        return [apply("where", is_steep, steep, flat)]

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        return [Reach()] * 2


@dataclass(frozen=True)
class Exactly(Primitive):
    """A quiet bin's phase magnifies the rounding of all that leads to it."""

    needs_exact_input = True
