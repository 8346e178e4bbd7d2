"""The backward pass of conv1d, conv_transpose1d, matmul and linear.

The forward kernel runs again with the epilogue's derivative as its epilogue. That one launch gives the gradients of
the accumulator and of the epilogue's tensors, and nothing had to be saved for it. A derivative that does not depend
on the accumulator, as a skip's or a scale's, needs no product. torch's kernels then give x's and the weight's.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse.expr.evaluate import working_dtype
from snakefuse.geometry import ConvSpec
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.ops.pad import Pad
from snakefuse.ops import dispatch
from snakefuse.ops.gradients import Backward, Gradients, Mask, Pullback, broadcast_axes, cast_to, sum_to
from snakefuse.ops.pointwise import pointwise
from snakefuse.ops.shapes import Shape, check_call


def plan_contraction(
    name: str, settings: Sequence[Any], inputs: Sequence[Any], live: Mask, needed: Mask
) -> Backward | None:
    """None if a derivative is past a program's limits."""
    (prologue, epilogue, *_), (x, weight, bias, *operands) = settings, inputs
    operation, channels_last = dispatch.operation_of(name, *settings)
    shape = check_call(operation, x, weight, bias, operands)
    split = operation.prologue.operand_count
    needs_before, needs_after = [needed[0], *needed[3 : 3 + split]], [any(needed[: 3 + split]), *needed[3 + split :]]
    through_epilogue = Pullback.plan(epilogue, shape, x.dtype, operands[split:], live, needs_after)
    through_prologue = Pullback.plan(prologue, x.shape, x.dtype, operands[:split], [True], needs_before)
    if through_epilogue is None or through_prologue is None:
        return None
    # cuDNN would copy the weight into x's layout, which the cast to x's dtype can do on its way.
    is_copied = channels_last and x.is_cuda and operation.spec.groups == 1
    return _BackwardPlan(
        operation,
        settings,
        shape,
        through_epilogue,
        through_prologue=None if operation.prologue.is_identity else through_prologue,
        needs=(any(needs_before), needed[1], needed[2]),
        bias_axes=broadcast_axes((shape[1], 1) if operation.is_convolution else shape[-1:], shape),
        weight_layout=torch.channels_last if is_copied else torch.preserve_format,
    ).run


class _BackwardPlan(NamedTuple):
    operation: Conv
    settings: Sequence[Any]
    shape: Shape
    through_epilogue: Pullback
    through_prologue: Pullback | None  # None if there is no prologue
    needs: tuple[bool, bool, bool]  # a gradient for the prologue's result, the weight and the bias
    bias_axes: list[int]
    weight_layout: torch.memory_format

    def run(self, inputs: Sequence[Any], seeds: Gradients) -> Gradients:
        """The gradients of x, the weight, the bias and the operands."""
        (x, weight, bias, *operands), split = inputs, self.operation.prologue.operand_count
        (_, needs_weight, needs_bias), before = self.needs, operands[:split]
        launch = partial(self._differentiate_epilogue, x, weight, bias, before)
        dy, *d_after = self.through_epilogue.run(seeds, operands[split:], launch)
        if dy is None:
            return [*[None] * (3 + split), *d_after]

        activated = x
        if needs_weight and self.through_prologue:
            activated = pointwise(x, before, self.settings[0], "prologue")[0].to(x.dtype)
        dx, d_weight = self._product_gradients(dy, activated, weight)
        d_bias = sum_to(dy, self.bias_axes, bias) if needs_bias else None
        d_before: Gradients = [None] * split
        if dx is not None and self.through_prologue:
            dx, *d_before = self.through_prologue.run(
                [dx], before, lambda text, tensors: pointwise(x, tensors, text, "prologue_backward")
            )
        return [dx, d_weight, d_bias, *d_before, *d_after]

    def _differentiate_epilogue(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, before: list[Tensor], text: str, tensors: list[Tensor]
    ) -> list[Tensor]:
        if self.through_epilogue.derivative.reads_input:
            op, (prologue, _, *geometry) = getattr(torch.ops.snakefuse, self.operation.name), self.settings
            return list(op(x, weight, bias, before + tensors, prologue, text, *geometry))
        # The input is not read; it only gives the shape, the layout and the precision.
        stand_in = tensors[0].expand(self.shape).to(x.dtype)
        return pointwise(stand_in, tensors, text, "epilogue_backward")

    def _product_gradients(self, dy: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
        operation, (needs_x, needs_weight, _) = self.operation, self.needs
        if not (needs_x or needs_weight):
            return None, None
        # A GPU accumulates halves in fp32. A CPU may not, and is slow at them.
        dtype = x.dtype if x.is_cuda else working_dtype(x.dtype)
        signals = cast_to(dy, dtype), cast_to(x, dtype)
        if not operation.is_convolution:
            rounded = weight.to(x.dtype).to(dtype)
            dx, d_weight = _matrix_gradients(operation.name == "linear", *signals, rounded, needs_x, needs_weight)
            return _unbroadcast(dx, x), _unbroadcast(d_weight, weight)
        image = cast_to(weight.unsqueeze(2).to(x.dtype, memory_format=self.weight_layout), dtype)
        dx, d_weight = _convolution_gradients(operation.spec, *signals, image, needs_x, needs_weight)
        return (
            None if dx is None else cast_to(dx, x.dtype),
            # Autograd and weight norm would each copy a gradient in any other layout.
            None if d_weight is None else d_weight.to(weight.dtype, memory_format=torch.contiguous_format),
        )


def _convolution_gradients(
    spec: ConvSpec, dy: Tensor, x: Tensor, weight: Tensor, needs_x: bool, needs_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    """As images one row high, since torch's 1-D convolution copies a channels-last tensor to channels-first.

    The weight is already one.
    """
    is_torchs_padding = spec.transposed or (spec.left == spec.right and spec.padding_mode == "zeros")
    pad = None if is_torchs_padding else Pad(spec.left, spec.right, spec.padding_mode)
    dx, d_weight, _ = torch.ops.aten.convolution_backward.default(
        dy.unsqueeze(2),
        (pad.apply(x) if pad else x).unsqueeze(2),
        weight,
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


def _unbroadcast(gradient: Tensor | None, tensor: Tensor) -> Tensor | None:
    return None if gradient is None else sum_to(gradient, broadcast_axes(tensor.shape, gradient.shape), tensor)


def _matrix_gradients(
    is_linear: bool, dy: Tensor, x: Tensor, weight: Tensor, needs_x: bool, needs_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    dx = dy @ (weight if is_linear else weight.mT) if needs_x else None
    if not needs_weight:
        return dx, None
    if weight.dim() == 2:  # one product over the whole batch
        x, dy = x.flatten(0, -2), dy.flatten(0, -2)
    return dx, dy.mT @ x if is_linear else x.mT @ dy
