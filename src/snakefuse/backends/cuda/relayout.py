"""Layout copies around the kernel, for tensors whose channels are not adjacent.

Taps need a channels-last input, and every tile of columns would otherwise gather it anew. A transposed convolution
writes one phase at a time, which in a channels-first output is every few samples: one sector for each.
"""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from snakefuse.backends.contraction import conv_of
from snakefuse.backends.cuda.driver import Grid
from snakefuse.backends.cuda.gpu import Gpu
from snakefuse.backends.cuda.source import Source, counts, source_of
from snakefuse.geometry import ceil_div, round_up
from snakefuse.ir.problem import Problem, TensorInfo

_SIDE, _THREADS = 64, 256  # as in kernels/transpose.cu


def with_adjacent_channels(problem: Problem) -> Problem:
    """The problem that the kernel itself is given."""
    operation = conv_of(problem)
    axis = -2 if operation.is_convolution else -1

    def rearranged(info: TensorInfo) -> TensorInfo:
        if info.strides[axis] == 1:
            return info
        row = round_up(info.shape[axis], 8)
        strides = (row * info.shape[-1], 1, row) if operation.is_convolution else (row * info.shape[-2], row, 1)
        return TensorInfo(info.shape, strides[-len(info.shape) :], info.dtype)

    outputs = problem.outputs
    if operation.spec.transposed and operation.spec.stride > 1:
        outputs = tuple(rearranged(info) if len(info.shape) == 3 else info for info in outputs)
    return problem._replace(x=rearranged(problem.x), outputs=outputs)


def transpose_source(dtype: torch.dtype) -> Source:
    word = {1: "unsigned char", 2: "u16", 4: "u32", 8: "u64"}[dtype.itemsize]
    return source_of("transpose", counts(), [f"using Word = {word};"])


def sources(outer: Problem, inner: Problem) -> Sequence[Source]:
    pairs = zip((outer.x, *outer.outputs), (inner.x, *inner.outputs), strict=True)
    return [transpose_source(given.dtype) for given, wanted in pairs if given != wanted]


class Transposer:
    """Copies a tensor like `source` to a fresh one like `target`, in which one of the last two axes has stride 1."""

    def __init__(self, source: TensorInfo, target: TensorInfo, gpu: Gpu) -> None:
        row, column = (-2, -1) if target.strides[-1] == 1 else (-1, -2)
        batch = source.shape[0] if len(source.shape) == 3 else 1
        rows, columns = source.shape[row], source.shape[column]
        strides = source.strides[0], source.strides[row], source.strides[column], target.strides[0], target.strides[row]
        self._fixed = struct.pack("=5q2I", *strides, rows, columns)
        self._target, squares = target, batch * ceil_div(rows, _SIDE) * ceil_div(columns, _SIDE)
        self._launch = gpu.launcher(transpose_source(source.dtype), Grid(squares, _THREADS))

    def __call__(self, source: Tensor) -> Tensor:
        target = self._target.allocate(source.device)
        self._launch(struct.pack("=2Q", source.data_ptr(), target.data_ptr()) + self._fixed)
        return target


class Relayout:
    """The copies between a problem's tensors and those of `with_adjacent_channels`."""

    def __init__(self, outer: Problem, inner: Problem, gpu: Gpu) -> None:
        pairs = [(outer.x, inner.x), *zip(inner.outputs, outer.outputs, strict=True)]
        self._x, *self._outputs = (
            None if source == target else Transposer(source, target, gpu) for source, target in pairs
        )

    def of_input(self, x: Tensor) -> Tensor:
        return self._x(x) if self._x else x

    def of_outputs(self, outputs: list[Tensor]) -> list[Tensor]:
        if not any(self._outputs):
            return outputs
        return [move(output) if move else output for move, output in zip(self._outputs, outputs, strict=True)]
