"""Convolutions, transposed convolutions and matrix products, between a pointwise prologue and epilogue."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor
from typing_extensions import Self

from snakefuse.expr.evaluate import evaluate, working_dtype
from snakefuse.expr.program import IDENTITY, Program, parse
from snakefuse.geometry import ConvSpec
from snakefuse.ir.composition import without_autocast
from snakefuse.ir.length import ZERO, Length
from snakefuse.ir.operator import Programmed, Reach, Resizing
from snakefuse.ir.ops.pad import Pad
from snakefuse.ir.ops.pointwise import output_types
from snakefuse.ir.problem import Problem
from snakefuse.ir.types import Type, broadcast, require

UNCHANGED, _ONE_TO_ONE = parse(IDENTITY), ConvSpec()


@dataclass(frozen=True)
class Conv(Programmed, Resizing):
    """epilogue(conv(prologue(x), weight) + bias). In a graph it pads only with zeros, and a product has one tap.

    Its inputs are x, the weight, the prologue's operands, the epilogue's, and last any bias. The weight and the
    prologue's result are rounded to x's dtype, as tensor cores need.
    """

    name: str  # "conv1d", "conv_transpose1d", or only in a call, "matmul" or "linear"
    spec: ConvSpec = _ONE_TO_ONE
    prologue: Program = UNCHANGED
    epilogue: Program = UNCHANGED
    has_bias: bool = False
    is_exact: bool = False  # fp32 at any precision
    extra_rows: Length = ZERO
    # Its weight is a windowed inverse DFT, from the real and then the imaginary parts of a one-sided spectrum, and each
    # tap gives one hop of the frame. So a back end may take an FFT instead.
    is_inverse_dft: bool = False
    weight_count = 1
    takes_epilogue = True

    @property
    def is_convolution(self) -> bool:
        return self.name in ("conv1d", "conv_transpose1d")

    @property
    def program(self) -> Program:
        return self.epilogue

    @property
    def first_operand(self) -> int:
        return 1 + self.weight_count + self.prologue.operand_count

    def with_program(self, program: Program) -> Self:
        return replace(self, epilogue=program)

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        (x, weight, *_), spec = inputs, self.spec
        require(len(inputs) == self.operand_inputs.stop + self.has_bias, "its programs read another number of operands")
        require(len(weight.shape) == 3 and spec.padding_mode == "zeros", "it is no convolution with zero padding")
        whole, grouped = weight.shape[0], weight.shape[1] * spec.groups
        channels, columns = (whole, grouped) if spec.transposed else (grouped, whole)
        require(x.channels == channels, f"its weight takes {channels} channels, got {x.channels}")
        result = Type(x.dtype, columns, self.length(inputs))
        require(broadcast([result, *inputs[self.first_operand :]], x.dtype) == result, "an operand is larger than it")
        return output_types(self.epilogue, result)

    def length(self, inputs: Sequence[Type]) -> Length:
        x, spec, taps = inputs[0].length, self.spec, inputs[1].shape[2]
        if spec.transposed:
            return (x - 1) * spec.stride + spec.output_length(1, taps) + self.extra_rows
        return (x + (spec.left + spec.right - spec.span(taps))) // spec.stride + 1 + self.extra_rows

    def describe(self, inputs: Sequence[Type]) -> str:
        return f"{self.name} {inputs[0].channels}->{self.types(inputs)[0].channels} k{inputs[1].shape[2]}"

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        weight, *rest = operands
        return self.apply(x, weight, rest.pop().reshape(-1) if self.has_bias else None, rest)

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None, operands: Sequence[Tensor]) -> list[Tensor]:
        """The composition, with its arguments as the torch.library op has them."""
        dtype, working = x.dtype, working_dtype(x.dtype)
        split = self.prologue.operand_count
        with without_autocast(x.device):
            if not self.prologue.is_identity:
                (x,) = evaluate(self.prologue, x, operands[:split], dtype)
            x, weight = x.to(dtype).to(working), weight.to(dtype).to(working)
            bias = None if bias is None else bias.to(working)
            if self.is_convolution:
                y = _convolve(self.spec, x, weight, bias)
            else:
                y = F.linear(x, weight, bias) if self.name == "linear" else x @ weight
            return evaluate(self.epilogue, y, operands[split:], dtype)

    def cost(self, problem: Problem) -> int:
        if self.is_convolution:
            batch, _, rows = problem.x.shape if self.spec.transposed else problem.shape
            products = batch * rows * sum(math.prod(each.shape) for each in problem.weights)
        else:
            products = math.prod(problem.shape) * problem.x.shape[-1]
        return 2 * products + super().cost(problem)

    def is_heavy(self, inputs: Sequence[Type]) -> bool:
        return inputs[1].shape[2] > 1 and not self.is_exact

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        stride, left = self.spec.stride, self.spec.left
        right = self.spec.span(inputs[1].shape[2]) - 1 - left
        of_x = Reach(right, left, up=stride) if self.spec.transposed else Reach(left, right, down=stride)
        return [of_x, *[Reach()] * (len(inputs) - 1)]

    def unpadded(self, inputs: Sequence[Type], skipped: int) -> Self:
        left = skipped + self.spec.span(inputs[1].shape[2]) - 1 if self.spec.transposed else 0
        return replace(self, spec=self.spec._replace(left=left, right=0), extra_rows=ZERO)

    def zeros_read(self, inputs: Sequence[Type]) -> int:
        reach = self.reach(inputs)[0]
        last_read = ((self.length(inputs) - 1) * reach.down + reach.future) // reach.up
        return max(0, int((last_read + 1 - inputs[0].length).bounds[1]))

    def overwritable(self) -> Iterator[tuple[int, int]]:
        """An output, and an operand that it is computed from, such as a skip connection."""
        for index, node in enumerate(self.epilogue.nodes):
            for number, output in enumerate(self.epilogue.outputs if node.op == "load" else ()):
                if output.node in self.epilogue.dependents([index]):
                    yield self.first_operand + node.slot, number

    def fit(self, problem: Problem) -> Problem:
        """With as much padding on the right as fills the output."""
        spec, taps = self.spec._replace(right=0), problem.weights[0].shape[2]
        rows, output_rows = problem.x.shape[2], problem.shape[2]
        if spec.transposed:
            right = spec.output_length(rows, taps) - output_rows
        else:
            right = (output_rows - 1) * spec.stride + spec.span(taps) - spec.left - rows
        operation = replace(self, spec=spec._replace(right=right), is_exact=False, extra_rows=ZERO)
        return problem._replace(operation=operation, allows_tf32=problem.allows_tf32 and not self.is_exact)


def _convolve(spec: ConvSpec, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if spec.transposed:
        output_padding = spec.left - spec.right
        if 0 <= output_padding < max(spec.stride, spec.dilation):
            crops = spec.left, output_padding
            return F.conv_transpose1d(x, weight, bias, spec.stride, *crops, spec.groups, spec.dilation)
        whole = F.conv_transpose1d(x, weight, None, spec.stride, 0, 0, spec.groups, spec.dilation)
        cropped = Pad(-spec.left, -spec.right, "zeros").apply(whole)
        return cropped if bias is None else cropped + bias[:, None]
    padding = spec.left
    if spec.left != spec.right or spec.padding_mode != "zeros":
        x, padding = Pad(spec.left, spec.right, spec.padding_mode).apply(x), 0
    return F.conv1d(x, weight, bias, spec.stride, padding, spec.dilation, spec.groups)
