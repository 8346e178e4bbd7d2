"""Convolutions and products. The weight and the prologue's result are rounded to x's dtype, as tensor cores need."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from snakefuse.expr.evaluate import evaluate, working_dtype
from snakefuse.expr.program import Program
from snakefuse.geometry import ConvSpec
from snakefuse.reference import without_autocast
from snakefuse.reference.padding import Pad


class Operation(NamedTuple):
    """A fused operator apart from its tensors. The operands of a call are the prologue's, then the epilogue's."""

    name: str
    spec: ConvSpec
    prologue: Program
    epilogue: Program

    @property
    def is_convolution(self) -> bool:
        return self.name in ("conv1d", "conv_transpose1d")


def compose(
    operation: Operation, x: Tensor, weight: Tensor, bias: Tensor | None, operands: Sequence[Tensor]
) -> list[Tensor]:
    """epilogue(op(prologue(x), weight, bias))"""
    dtype, working = x.dtype, working_dtype(x.dtype)
    split = operation.prologue.operand_count
    with without_autocast(x.device):
        if not operation.prologue.is_identity:
            (x,) = evaluate(operation.prologue, x, operands[:split], dtype)
        x, weight = x.to(dtype).to(working), weight.to(dtype).to(working)
        bias = None if bias is None else bias.to(working)
        if operation.is_convolution:
            y = _convolve(operation.spec, x, weight, bias)
        else:
            y = F.linear(x, weight, bias) if operation.name == "linear" else x @ weight
        return evaluate(operation.epilogue, y, operands[split:], dtype)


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
