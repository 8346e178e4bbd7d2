"""The op that applies a program by itself, with no convolution before it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snakefuse.backends.protocol import TensorInfo
from snakefuse.expr.program import parse
from snakefuse.ops.audio import AudioOp
from snakefuse.ops.gradients import Gradients, Pullback
from snakefuse.ops.shapes import check_floats, check_operands, describe_outputs
from snakefuse.reference.pointwise import Pointwise


def _describe(operation: Pointwise, x: Tensor, operands: Sequence[Tensor]) -> tuple[TensorInfo, ...]:
    program = operation.program
    check_floats(x, operation.name)
    check_operands(program, operands, x.shape, x.device, operation.name)
    strides = torch.empty_like(x, device="meta").stride()
    return describe_outputs(program, tuple(x.shape), x.dtype, strides)


def _backward(
    settings: Sequence[Any], inputs: Sequence[Tensor], seeds: Gradients, needed: Sequence[bool]
) -> Gradients | None:
    (text, name), (x, *operands) = settings, inputs
    pullback = Pullback.plan(text, x.shape, x.dtype, operands, [seed is not None for seed in seeds], needed)
    return pullback and pullback.run(seeds, lambda text, tensors: pointwise(x, tensors, text, f"{name}_backward"))


pointwise: AudioOp[Pointwise] = AudioOp(
    "pointwise", "str program, str name", lambda text, name: Pointwise(parse(text), name), _describe, backward=_backward
)
