"""The backward pass of conv1d, conv_transpose1d, matmul and linear.

The forward kernel runs again with the epilogue's derivative as its epilogue. That one launch gives the gradients of
the accumulator and of the epilogue's tensors, and nothing had to be saved for it. A derivative that does not depend
on the accumulator, as a skip's or a scale's, needs no product. torch's kernels then give x's and the weight's.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snakefuse.expr.evaluate import working_dtype
from snakefuse.geometry import ConvSpec
from snakefuse.ops import dispatch
from snakefuse.ops.gradients import Gradients, Pullback, sum_to
from snakefuse.ops.pointwise import pointwise
from snakefuse.ops.shapes import check_call
from snakefuse.reference.contraction import Operation
from snakefuse.reference.padding import Pad


def contraction_backward(
    name: str, settings: Sequence[Any], inputs: Sequence[Any], seeds: Gradients, needed: Sequence[bool]
) -> Gradients | None:
    """The gradients of x, the weight, the bias and the operands. None if a derivative is past a program's limits."""
    (prologue, epilogue, *geometry), (x, weight, bias, *operands) = settings, inputs
    operation, _ = dispatch.operation_of(name, *settings)
    shape = check_call(operation, x, weight, bias, operands)
    split = operation.prologue.operand_count
    before, after = operands[:split], operands[split:]
    needs_before, needs_after = [needed[0], *needed[3 : 3 + split]], [any(needed[: 3 + split]), *needed[3 + split :]]
    live = [seed is not None for seed in seeds]
    through_epilogue = Pullback.plan(epilogue, shape, x.dtype, after, live, needs_after)
    through_prologue = Pullback.plan(prologue, x.shape, x.dtype, before, [True], needs_before)
    if through_epilogue is None or through_prologue is None:
        return None

    def differentiate_epilogue(text: str, tensors: list[Tensor]) -> list[Tensor]:
        if through_epilogue.derivative.reads_input:
            op = getattr(torch.ops.snakefuse, name)
            return list(op(x, weight, bias, before + tensors, prologue, text, *geometry))
        # The input is not read; it only gives the shape, the layout and the precision.
        stand_in = tensors[0].expand(shape).to(x.dtype)
        return pointwise(stand_in, tensors, text, "epilogue_backward")

    dy, *d_after = through_epilogue.run(seeds, differentiate_epilogue)
    if dy is None:
        return [*[None] * (3 + split), *d_after]

    activated = x
    if needed[1] and not operation.prologue.is_identity:
        activated = pointwise(x, before, prologue, "prologue")[0].to(x.dtype)
    d_activated, d_weight = _product_gradients(operation, dy, activated, weight, any(needs_before), needed[1])
    d_bias = None
    if needed[2]:
        d_bias = sum_to(dy.mT if operation.is_convolution else dy, bias)
    d_before: Gradients = [None] * (1 + split)
    if d_activated is not None:
        d_before = through_prologue.run(
            [d_activated], lambda text, tensors: pointwise(x, tensors, text, "prologue_backward")
        )
    return [d_before[0], d_weight, d_bias, *d_before[1:], *d_after]


def _product_gradients(
    operation: Operation, dy: Tensor, x: Tensor, weight: Tensor, needs_x: bool, needs_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    if not (needs_x or needs_weight):
        return None, None
    # A GPU accumulates halves in fp32. A CPU may not, and is slow at them.
    dtype = x.dtype if x.is_cuda else working_dtype(x.dtype)
    tensors = dy.to(dtype), x.to(dtype), weight.to(x.dtype).to(dtype)
    if operation.is_convolution:
        dx, d_weight = _convolution_gradients(operation.spec, *tensors, needs_x, needs_weight)
    else:
        dx, d_weight = _matrix_gradients(operation.name == "linear", *tensors, needs_x, needs_weight)
    return None if dx is None else sum_to(dx, x), None if d_weight is None else sum_to(d_weight, weight)


def _convolution_gradients(
    spec: ConvSpec, dy: Tensor, x: Tensor, weight: Tensor, needs_x: bool, needs_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    is_torchs_padding = spec.transposed or (spec.left == spec.right and spec.padding_mode == "zeros")
    pad = None if is_torchs_padding else Pad(spec.left, spec.right, spec.padding_mode)
    # As images one row high, since torch's 1-D convolution copies a channels-last tensor to channels-first.
    dx, d_weight, _ = torch.ops.aten.convolution_backward(
        *(tensor.unsqueeze(2) for tensor in (dy, pad.apply(x) if pad else x, weight)),
        None,
        [1, spec.stride],
        [0, 0 if pad else spec.left],
        [1, spec.dilation],
        spec.transposed,
        [0, spec.left - spec.right if spec.transposed else 0],
        spec.groups,
        [needs_x, needs_weight, False],
    )
    dx = dx.squeeze(2) if needs_x else None
    return pad.adjoint(dx) if pad and dx is not None else dx, d_weight.squeeze(2) if needs_weight else None


def _matrix_gradients(
    is_linear: bool, dy: Tensor, x: Tensor, weight: Tensor, needs_x: bool, needs_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    dx = dy @ (weight if is_linear else weight.mT) if needs_x else None
    if not needs_weight:
        return dx, None
    if weight.dim() == 2:  # one product over the whole batch
        x, dy = x.flatten(0, -2), dy.flatten(0, -2)
    return dx, dy.mT @ x if is_linear else x.mT @ dy
