"""Runs an op on real tensors: checks and binds a kernel the first time it sees a problem, and reuses it after."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse import backends
from snakefuse.backends.protocol import Kernel, Problem, TensorInfo
from snakefuse.backends.reference import ReferenceKernel
from snakefuse.expr.program import parse
from snakefuse.geometry import ConvSpec
from snakefuse.ops.context import Launch, forced_backend, note_launch
from snakefuse.ops.gradients import Plans
from snakefuse.ops.packing import packed_form, snapshot_of
from snakefuse.ops.shapes import check_call, dense_strides, describe_outputs
from snakefuse.reference.contraction import Operation


class BoundKernel(NamedTuple):
    kernel: Kernel
    launch: Launch | None
    name: str
    settings: tuple[Any, ...]
    plans: Plans
    returns_tuple: bool = False  # for a public call that is remembered whole

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None, operands: Sequence[Tensor]) -> list[Tensor]:
        kernel = self.kernel
        if kernel.weight_format is not None:
            snapshot = snapshot_of(weight)
            weight = kernel.pack(weight) if snapshot is None else packed_form(snapshot, kernel)
        outputs = kernel.run(x, weight, bias, operands)
        if self.launch:
            note_launch(self.launch)
        return outputs


# Every length is a new problem, so this must be bounded. Binding again compiles nothing.
_MAX_BOUND = 8192
bound_kernels: dict[Hashable, Any] = {}  # the audio operators' too


def remember(key: Hashable, bound: Any) -> None:
    if len(bound_kernels) >= _MAX_BOUND:
        bound_kernels.clear()
    bound_kernels[key] = bound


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


def bind(
    name: str, x: Tensor, weight: Tensor, bias: Tensor | None, operands: Sequence[Tensor], *settings: Any
) -> BoundKernel:
    """`settings` are the op's remaining arguments: the prologue, the epilogue and the geometry."""
    key = (name, settings, signature(x, weight, bias, operands))
    bound: BoundKernel | None = bound_kernels.get(key)
    if bound is None:
        problem = describe(name, x, weight, bias, operands, *settings)
        if 0 in problem.shape:
            # There is nothing to compute, so no back end is asked and no launch is recorded.
            bound = BoundKernel(ReferenceKernel(problem), None, name, settings, plans={})
        else:
            backend = backends.choose(problem, forced_backend.get())
            bound = BoundKernel(backend.bind(problem), Launch(name, backend.name), name, settings, plans={})
        remember(key, bound)
    return bound


def run(
    name: str, x: Tensor, weight: Tensor, bias: Tensor | None, operands: list[Tensor], *settings: Any
) -> list[Tensor]:
    return bind(name, x, weight, bias, operands, *settings).run(x, weight, bias, operands)


def operation_of(name: str, prologue: str, epilogue: str, *geometry: Any) -> tuple[Operation, bool]:
    """An op's non-tensor arguments as an Operation, and whether its outputs are channels-last."""
    if not geometry:
        return Operation(name, ConvSpec(), parse(prologue), parse(epilogue)), False
    stride, left, right, dilation, groups, padding_mode, channels_last = geometry
    spec = ConvSpec(stride, left, right, dilation, groups, padding_mode, transposed=name == "conv_transpose1d")
    return Operation(name, spec, parse(prologue), parse(epilogue)), channels_last


def describe(
    name: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    operands: Sequence[Tensor],
    *settings: Any,
) -> Problem:
    operation, channels_last = operation_of(name, *settings)
    shape = check_call(operation, x, weight, bias, operands)
    return Problem(
        operation=operation,
        device=x.device,
        x=info(x),
        weight=info(weight),
        bias=None if bias is None else info(bias),
        operands=tuple(map(info, operands)),
        shape=shape,
        outputs=describe_outputs(operation.epilogue, shape, x.dtype, dense_strides(shape, channels_last)),
        weight_is_snapshot=snapshot_of(weight) is not None,
        allows_tf32=_tf32_switches(x)[operation.is_convolution],
    )


def info(tensor: Tensor) -> TensorInfo:
    return TensorInfo(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.data_ptr() % 16 == 0)


def _tf32_switches(x: Tensor) -> tuple[bool, bool]:
    """Whether torch allows TF32 for this tensor, in matmuls and in convolutions."""
    if x.dtype != torch.float32 or not x.is_cuda:
        return False, False
    switches: Any = torch.backends
    return switches.cuda.matmul.fp32_precision == "tf32", switches.cudnn.conv.fp32_precision == "tf32"
