"""The op that applies a program by itself, with no convolution before it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snakefuse.expr.program import parse
from snakefuse.ir.ops.pointwise import Pointwise
from snakefuse.ir.problem import TensorInfo
from snakefuse.ops.audio import AudioOp
from snakefuse.ops.gradients import Backward, Gradients, Mask, Pullback
from snakefuse.ops.shapes import check_floats, check_operands, describe_outputs


def _describe(operation: Pointwise, x: Tensor, operands: Sequence[Tensor]) -> tuple[TensorInfo, ...]:
    program = operation.program
    check_floats(x, operation.name)
    check_operands(program, operands, x.shape, x.device, operation.name)
    strides = torch.empty_like(x, device="meta").stride()
    return describe_outputs(program, tuple(x.shape), x.dtype, strides)


def _plan(settings: Sequence[Any], inputs: Sequence[Tensor], live: Mask, needed: Mask) -> Backward | None:
    (text, name), (x, *operands) = settings, inputs
    pullback = Pullback.plan(text, x.shape, x.dtype, operands, live, needed)
    return pullback and partial(_gradients, pullback, f"{name}_backward")


def _gradients(pullback: Pullback, name: str, inputs: Sequence[Tensor], seeds: Gradients) -> Gradients:
    x, *operands = inputs
    return pullback.run(seeds, operands, lambda text, tensors: pointwise(x, tensors, text, name))


pointwise: AudioOp[Pointwise] = AudioOp(
    "pointwise", "str program, str name", lambda text, name: Pointwise(parse(text), name), _describe, backward=_plan
)
