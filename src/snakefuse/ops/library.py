"""The torch.library ops. `torch.export` saves calls to them, so their schemas can only gain optional arguments.

An op rounds the weight to x's dtype, and adds the bias in fp32.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snakefuse.ops import dispatch
from snakefuse.ops.shapes import check_call, describe_outputs
from snakefuse.reference import compose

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
    return [info.allocate(x.device) for info in describe_outputs(operation.epilogue, shape, x.dtype, channels_last)]


def _save_inputs(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    x, weight, bias, operands, *ctx.settings = inputs
    ctx.save_for_backward(x, weight, bias, *operands)


def _backward(name: str, ctx: Any, output_gradients: list[Tensor]) -> tuple[Any, ...]:
    """Run the composition again and differentiate that, so that the forward pass saves only its inputs."""
    operation, _ = dispatch.operation_of(name, *ctx.settings)
    needed = [*ctx.needs_input_grad[:3], *ctx.needs_input_grad[3]]
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [_stand_in(t, need, keeps_graph) for t, need in zip(ctx.saved_tensors, needed, strict=True)]
        outputs = compose(operation, inputs[0], inputs[1], inputs[2], inputs[3:])
    pairs = [pair for pair in zip(outputs, output_gradients, strict=True) if pair[0].requires_grad]
    wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
    ends, seeds = [end for end, _ in pairs], [seed for _, seed in pairs]
    found = iter(torch.autograd.grad(ends, wanted, seeds, create_graph=keeps_graph, allow_unused=True) if ends else ())
    gradients = [next(found, None) if need else None for need in needed]
    return (*gradients[:3], gradients[3:], *[None] * len(ctx.settings))


def _stand_in(tensor: Any, needs_gradient: bool, keeps_graph: bool) -> Any:
    """A tensor of its own for each input, so that one that is passed twice, as x and as a skip, is counted twice."""
    if tensor is None:
        return None
    return tensor.view_as(tensor) if keeps_graph else tensor.detach().requires_grad_(needs_gradient)


_library = torch.library.Library("snakefuse", "DEF")
for _name, _parameters in _PARAMETERS.items():
    _library.define(f"{_name}({_parameters}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(_name, partial(dispatch.run, _name), "CompositeExplicitAutograd")
    torch.library.register_fake(f"snakefuse::{_name}", partial(_fake, _name), lib=_library)
    torch.library.register_autograd(
        f"snakefuse::{_name}", partial(_backward, _name), setup_context=_save_inputs, lib=_library
    )

OPS = {name: getattr(torch.ops.snakefuse, name).default for name in _PARAMETERS}
