"""What the public operators share: autocast, tracing the prologue and epilogue, and the call of the op."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from snakefuse.expr.program import IDENTITY
from snakefuse.expr.trace import Frame, Traced, trace
from snakefuse.ops import dispatch
from snakefuse.ops.activation import FusedActivation, trace_activation
from snakefuse.ops.context import note_composition
from snakefuse.ops.library import OPS
from snakefuse.ops.packing import PackedWeight, tensor_of
from snakefuse.ops.shapes import FLOATS, check_call
from snakefuse.reference import compose

Pointwise: TypeAlias = Callable[[Tensor], Any]
Weight: TypeAlias = Tensor | PackedWeight

NOTHING = Traced(IDENTITY, [], returns_tuple=False)


def checked_tensors(x: Tensor, weight: Weight, bias: Tensor | None, names: Sequence[str]) -> tuple[Tensor, Tensor]:
    """x in the dtype that the op will work in, and the weight's tensor. `names` are what the caller calls them."""
    tensor = tensor_of(weight)
    given = (x, tensor) if bias is None else (x, tensor, bias)
    for name, each in zip((*names, "bias"), given, strict=False):
        if not isinstance(each, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(each).__name__}")
        if each.dtype not in FLOATS:
            raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got the dtype {each.dtype}")

    device_type = x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type) and all(t.dtype != torch.float64 for t in given):
        # The op rounds the weight as it packs it, so a snapshot stays one.
        return x.to(torch.get_autocast_dtype(device_type)), tensor
    for name, each in zip((*names, "bias"), given, strict=False):
        if each.dtype != x.dtype:
            raise TypeError(f"{name} has the dtype {each.dtype}, but {names[0]} has {x.dtype}")
    return x, tensor


def fuse(function: Pointwise | None, shape: Sequence[int], x: Tensor, channel_axis: int, role: str) -> Traced:
    if function is None:
        return NOTHING
    frame = Frame(tuple(shape), x.dtype, x.device, channel_axis)
    if type(function) is FusedActivation and not torch.compiler.is_compiling():
        return trace_activation(function, frame)
    return trace(function, frame, role)


def call_op(
    name: str, x: Tensor, weight: Tensor, bias: Tensor | None, operands: list[Tensor], *settings: Any
) -> list[Tensor]:
    if not torch.compiler.is_compiling() and (
        forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    ):
        # A custom op would drop tangents without a word.
        operation, _ = dispatch.operation_of(name, settings[0], settings[1], settings[2:])
        check_call(operation, x, weight, bias, operands)
        note_composition(name, "torch.func and forward-mode gradients need the torch composition")
        return compose(operation, x, weight, bias, operands)
    outputs: list[Tensor] = OPS[name](x, weight, bias, operands, *settings)
    return outputs


def as_returned(outputs: list[Tensor], epilogue: Traced) -> Any:
    return tuple(outputs) if epilogue.returns_tuple else outputs[0]
