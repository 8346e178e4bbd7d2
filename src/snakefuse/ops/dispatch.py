"""Runs an op on real tensors: checks and binds a kernel the first time it sees a problem, and reuses it after."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snakefuse import backends
from snakefuse.backends.protocol import Kernel, Problem, TensorInfo
from snakefuse.backends.reference import ReferenceKernel
from snakefuse.expr.program import parse
from snakefuse.geometry import ConvSpec
from snakefuse.ops.context import Launch, forced_backend, note_launch
from snakefuse.ops.packing import packed_form, snapshot_of
from snakefuse.ops.shapes import check_call, describe_outputs
from snakefuse.reference import Operation

# Every length is a new problem, so this must be bounded. Binding again compiles nothing.
_MAX_BOUND = 4096
_bound: dict[tuple[Any, ...], tuple[Kernel, Launch | None]] = {}


def operation_of(name: str, prologue: str, epilogue: str, geometry: Sequence[Any]) -> tuple[Operation, bool]:
    """An op's non-tensor arguments as an Operation, and whether its outputs are channels-last."""
    if not geometry:
        return Operation(name, ConvSpec(), parse(prologue), parse(epilogue)), False
    stride, left, right, dilation, groups, padding_mode, channels_last = geometry
    spec = ConvSpec(stride, left, right, dilation, groups, padding_mode, transposed=name == "conv_transpose1d")
    return Operation(name, spec, parse(prologue), parse(epilogue)), channels_last


def run(
    name: str, x: Tensor, weight: Tensor, bias: Tensor | None, operands: list[Tensor], *settings: Any
) -> list[Tensor]:
    """`settings` are the op's remaining arguments: the prologue, the epilogue and the geometry."""
    snapshot = snapshot_of(weight)
    tensors = (x, weight, *operands) if bias is None else (x, weight, *operands, bias)
    key = (
        name,
        settings,
        bias is None,
        snapshot is None,
        forced_backend.get(),
        _allows_tf32(name, x),
        *[(t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16 == 0) for t in tensors],
    )
    bound = _bound.get(key)
    if bound is None:
        if len(_bound) >= _MAX_BOUND:
            _bound.clear()
        bound = _bound[key] = _bind(describe(name, x, weight, bias, operands, *settings))

    kernel, launch = bound
    if kernel.weight_format is not None:
        weight = kernel.pack(weight) if snapshot is None else packed_form(snapshot, kernel)
    outputs = kernel.run(x, weight, bias, operands)
    if launch:
        note_launch(launch)
    return outputs


def describe(
    name: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    operands: Sequence[Tensor],
    prologue: str,
    epilogue: str,
    *geometry: Any,
) -> Problem:
    operation, channels_last = operation_of(name, prologue, epilogue, geometry)
    shape = check_call(operation, x, weight, bias, operands)
    return Problem(
        operation=operation,
        device=x.device,
        x=_info(x),
        weight=_info(weight),
        bias=None if bias is None else _info(bias),
        operands=tuple(map(_info, operands)),
        shape=shape,
        outputs=describe_outputs(operation.epilogue, shape, x.dtype, channels_last),
        weight_is_snapshot=snapshot_of(weight) is not None,
        allows_tf32=_allows_tf32(name, x),
    )


def _bind(problem: Problem) -> tuple[Kernel, Launch | None]:
    if 0 in problem.shape:
        # There is nothing to compute, so no back end is asked and no launch is recorded.
        return ReferenceKernel(problem), None
    backend = backends.choose(problem, forced_backend.get())
    return backend.bind(problem), Launch(problem.operation.name, backend.name)


def _info(tensor: Tensor) -> TensorInfo:
    return TensorInfo(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.data_ptr() % 16 == 0)


def _allows_tf32(name: str, x: Tensor) -> bool:
    if x.dtype != torch.float32 or not x.is_cuda:
        return False
    switch: Any = torch.backends.cuda.matmul if name in ("matmul", "linear") else torch.backends.cudnn.conv  # type: ignore[attr-defined]
    return bool(switch.fp32_precision == "tf32")
