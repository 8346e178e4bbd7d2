"""What the public operators share in preparing a call: dtypes under autocast, and tracing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from snakefuse.expr.program import IDENTITY
from snakefuse.expr.trace import Frame, Traced
from snakefuse.ops.activation import FusedActivation, trace_function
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


class Chain:
    """The function `rest(step(y, argument))`, for a `step` that depends on nothing but its two arguments.

    Unlike a closure it can be told from the last call's without being traced, if `rest` can. The argument is a tensor,
    or a hashable constant.
    """

    def __init__(self, step: Callable[[Any, Any], Any], argument: Any, rest: Pointwise | None = None) -> None:
        self._step, self._argument, self._rest = step, argument, rest
        signature, tensors = identify(rest)
        if isinstance(argument, Tensor):
            argument, tensors = ..., (argument, *tensors)
        self._signature = None if signature is None else (step, argument, signature)
        self._tensors = tensors

    def __call__(self, y: Tensor) -> Any:
        y = self._step(y, self._argument)
        return y if self._rest is None else self._rest(y)


def identify(function: Any) -> tuple[tuple[Any, ...] | None, tuple[Tensor, ...]]:
    """All that a function's program depends on, and the tensors that it reads. None if only tracing can tell."""
    if function is None:
        return (), ()
    if type(function) is FusedActivation or type(function) is Chain:
        return function._signature, function._tensors
    return None, ()


def checked_tensors(x: Tensor, weight: Weight, bias: Tensor | None, names: Sequence[str]) -> tuple[Tensor, Tensor]:
    """x in the dtype that the op will work in, and the weight's tensor. `names` are what the caller calls them."""
    tensor = tensor_of(weight)
    given = [(names[0], x), (names[1], tensor)] + ([] if bias is None else [("bias", bias)])
    for name, each in given:
        if not isinstance(each, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(each).__name__}")
        if each.dtype not in FLOATS:
            raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got the dtype {each.dtype}")

    dtype = autocast_dtype(x)
    if dtype is not None and all(each.dtype != torch.float64 for _, each in given):
        # The op rounds the weight as it packs it, so a snapshot stays one.
        return x.to(dtype), tensor
    for name, each in given:
        if each.dtype != x.dtype:
            raise TypeError(f"{name} has the dtype {each.dtype}, but {names[0]} has {x.dtype}")
    return x, tensor


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """None if autocast is off on x's device."""
    kind = "cuda" if x.is_cuda else x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def fuse(function: Pointwise | None, shape: Sequence[int], x: Tensor, channel_axis: int, role: str) -> Traced:
    if function is None:
        return Traced(IDENTITY, [], returns_tuple=False)
    return trace_function(function, Frame(tuple(shape), x.dtype, x.device, channel_axis), role)
