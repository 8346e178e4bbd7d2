"""What the public operators share in preparing a call: dtypes under autocast, and tracing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from snakefuse.expr.program import IDENTITY
from snakefuse.expr.trace import Frame, Traced
from snakefuse.ops.activation import trace_function
from snakefuse.ops.packing import PackedWeight, tensor_of
from snakefuse.ops.shapes import FLOATS, Shape

Pointwise: TypeAlias = Callable[[Tensor], Any]
Weight: TypeAlias = Tensor | PackedWeight


class Call(NamedTuple):
    """A public call as a call of a torch.library op."""

    name: str
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    operands: list[Tensor]
    settings: tuple[Any, ...]  # the op's other arguments: the prologue, the epilogue and the geometry
    returns_tuple: bool
    shape: Shape | None = None  # what the caller expects, if it is not the op's


def checked_tensors(x: Tensor, weight: Weight, bias: Tensor | None, names: Sequence[str]) -> tuple[Tensor, Tensor]:
    """x in the dtype that the op will work in, and the weight's tensor. `names` are what the caller calls them."""
    tensor = tensor_of(weight)
    given = [(names[0], x), (names[1], tensor)] + ([] if bias is None else [("bias", bias)])
    for name, each in given:
        if not isinstance(each, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(each).__name__}")
        if each.dtype not in FLOATS:
            raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got the dtype {each.dtype}")

    if is_autocast(x) and all(each.dtype != torch.float64 for _, each in given):
        # The op rounds the weight as it packs it, so a snapshot stays one.
        return x.to(torch.get_autocast_dtype(x.device.type)), tensor
    for name, each in given:
        if each.dtype != x.dtype:
            raise TypeError(f"{name} has the dtype {each.dtype}, but {names[0]} has {x.dtype}")
    return x, tensor


def is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled("cuda" if x.is_cuda else x.device.type)


def fuse(function: Pointwise | None, shape: Sequence[int], x: Tensor, channel_axis: int, role: str) -> Traced:
    if function is None:
        return Traced(IDENTITY, [], returns_tuple=False)
    return trace_function(function, Frame(tuple(shape), x.dtype, x.device, channel_axis), role)
