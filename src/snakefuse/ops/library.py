"""The torch.library ops of the convolutions and products.

An op rounds the weight to x's dtype, and adds the bias in fp32.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from snakefuse.ops import dispatch, gradients
from snakefuse.ops.contraction_backward import plan_contraction
from snakefuse.ops.gradients import Composition, Gradients, Mask
from snakefuse.ops.schemas import define
from snakefuse.ops.shapes import check_call, dense_strides, describe_outputs

_COMMON = "Tensor x, Tensor weight, Tensor? bias, Tensor[] operands, str prologue, str epilogue"
_GEOMETRY = "int stride, SymInt left, SymInt right, int dilation, int groups, str padding_mode, bool channels_last"
_PARAMETERS = {
    "conv1d": f"{_COMMON}, {_GEOMETRY}",
    "conv_transpose1d": f"{_COMMON}, {_GEOMETRY}",
    "matmul": _COMMON,
    "linear": _COMMON,
}


def _fake(
    name: str, x: Tensor, weight: Tensor, bias: Tensor | None, operands: list[Tensor], *settings: Any
) -> list[Tensor]:
    operation, channels_last = dispatch.operation_of(name, *settings)
    shape = check_call(operation, x, weight, bias, operands)
    outputs = describe_outputs(operation.epilogue, shape, x.dtype, dense_strides(shape, channels_last))
    return [info.allocate(x.device) for info in outputs]


def _save_inputs(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    x, weight, bias, operands, *settings = inputs
    gradients.save(ctx, (x, weight, bias, *operands), settings, plans={})


def differentiate(name: str, ctx: Any, seeds: Gradients, needed: Mask) -> Gradients:
    """The gradients of x, the weight, the bias and the operands."""
    return gradients.backward(ctx, seeds, needed, partial(plan_contraction, name), partial(_compose, name))


def _compose(name: str, settings: Sequence[Any]) -> Composition:
    operation, _ = dispatch.operation_of(name, *settings)
    return Composition(name, lambda x, weight, bias, *operands: operation.apply(x, weight, bias, operands))


def _backward(name: str, ctx: Any, seeds: Gradients) -> tuple[Any, ...]:
    found = differentiate(name, ctx, seeds, (*ctx.needs_input_grad[:3], *ctx.needs_input_grad[3]))
    return (*found[:3], list(found[3:]), *[None] * len(ctx.settings))


OPS = {
    name: define(
        name, parameters, partial(dispatch.run_conv, name), partial(_fake, name), _save_inputs, partial(_backward, name)
    )
    for name, parameters in _PARAMETERS.items()
}
