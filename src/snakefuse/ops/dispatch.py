"""Runs a call on real tensors: checks and binds a kernel the first time it sees a problem, and reuses it after."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse import backends, debug
from snakefuse.backends.bound import BoundKernel
from snakefuse.expr.program import parse
from snakefuse.geometry import ConvSpec
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.problem import Problem, TensorInfo
from snakefuse.ops.context import forced_backend, note_launch
from snakefuse.ops.gradients import Plans
from snakefuse.ops.packing import packed_form, snapshot_of
from snakefuse.ops.shapes import Shape, check_call, dense_strides, describe_outputs


class BoundCall(NamedTuple):
    """A kernel, and what the backward pass and a repeated public call need beside it."""

    bound: BoundKernel
    settings: tuple[Any, ...]
    plans: Plans
    shapes: Sequence[Shape] | None = None  # the operands' as the op takes them, if they may come in others
    returns_tuple: bool = False

    def run(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        """`operands` are all the operator's inputs after x."""
        kernel, _, launch = self.bound
        if kernel.weight_format is not None:
            snapshot = snapshot_of(operands[0])
            operands = [kernel.pack(operands[:1]) if snapshot is None else packed_form(snapshot, kernel), *operands[1:]]
        outputs = (self.bound.timed()(kernel.run) if debug.level else kernel.run)(x, operands)
        if launch:
            note_launch(launch)
        return outputs


# Every length is a new problem, so this must be bounded. Binding again compiles nothing.
_MAX_BOUND = 8192
bound_calls: dict[Hashable, BoundCall] = {}


def bind(
    key: Hashable, problem: Problem, settings: tuple[Any, ...], shapes: Sequence[Shape] | None = None
) -> BoundCall:
    return remember(key, BoundCall(backends.bind(problem, forced_backend.get()), settings, {}, shapes))


def remember(key: Hashable, call: BoundCall) -> BoundCall:
    if len(bound_calls) >= _MAX_BOUND:
        bound_calls.clear()
    bound_calls[key] = call
    return call


def signature(x: Tensor, weight: Tensor, bias: Tensor | None, operands: Sequence[Tensor]) -> Hashable:
    """All that a kernel depends on in these tensors, and in the caller's settings."""
    tensors = (x, weight, *operands) if bias is None else (x, weight, *operands, bias)
    return (
        bias is None,
        snapshot_of(weight) is None,
        forced_backend.get(),
        _tf32_switches(x),
        *map(traits, tensors),
    )


def traits(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16 == 0


def addresses(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]


def bind_conv(
    name: str, x: Tensor, weight: Tensor, bias: Tensor | None, operands: Sequence[Tensor], *settings: Any
) -> BoundCall:
    """`settings` are the op's remaining arguments: the prologue, the epilogue and the geometry."""
    key = (name, settings, signature(x, weight, bias, operands))
    return bound_calls.get(key) or bind(key, _conv_problem(name, x, weight, bias, operands, *settings), settings)


def conv_operands(weight: Tensor, bias: Tensor | None, *operands: Tensor) -> tuple[Tensor, ...]:
    """From the op's order to the operator's."""
    return (weight, *operands) if bias is None else (weight, *operands, bias)


def run_conv(
    name: str, x: Tensor, weight: Tensor, bias: Tensor | None, operands: list[Tensor], *settings: Any
) -> list[Tensor]:
    return bind_conv(name, x, weight, bias, operands, *settings).run(x, conv_operands(weight, bias, *operands))


def operation_of(name: str, prologue: str, epilogue: str, *geometry: Any) -> tuple[Conv, bool]:
    """An op's non-tensor arguments as an operator, and whether its outputs are channels-last."""
    if not geometry:
        return Conv(name, ConvSpec(), parse(prologue), parse(epilogue)), False
    stride, left, right, dilation, groups, padding_mode, channels_last = geometry
    spec = ConvSpec(stride, left, right, dilation, groups, padding_mode, transposed=name == "conv_transpose1d")
    return Conv(name, spec, parse(prologue), parse(epilogue)), channels_last


def _conv_problem(
    name: str, x: Tensor, weight: Tensor, bias: Tensor | None, operands: Sequence[Tensor], *settings: Any
) -> Problem:
    conv, channels_last = operation_of(name, *settings)
    shape = check_call(conv, x, weight, bias, operands)
    if bias is not None:
        operands = [*operands, bias[:, None] if conv.is_convolution else bias]
    return Problem(
        operation=replace(conv, has_bias=bias is not None),
        device=x.device,
        x=TensorInfo.of(x),
        operands=tuple(map(TensorInfo.of, operands)),
        outputs=describe_outputs(conv.epilogue, shape, x.dtype, dense_strides(shape, channels_last)),
        shape=shape,
        weights=(TensorInfo.of(weight),),
        weight_is_snapshot=snapshot_of(weight) is not None,
        allows_tf32=_tf32_switches(x)[conv.is_convolution],
    )


def _tf32_switches(x: Tensor) -> tuple[bool, bool]:
    """Whether torch allows TF32 for this tensor, in matmuls and in convolutions."""
    if x.dtype != torch.float32 or not x.is_cuda:
        return False, False
    switches: Any = torch.backends
    return switches.cuda.matmul.fp32_precision == "tf32", switches.cudnn.conv.fp32_precision == "tf32"
