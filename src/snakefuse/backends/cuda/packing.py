"""Packs a weight as kernels/pack.cu describes."""

import struct
from dataclasses import replace

from torch import Tensor

from snakefuse.backends.contraction import Contraction
from snakefuse.backends.cuda.driver import Grid
from snakefuse.backends.cuda.gates import interleaved
from snakefuse.backends.cuda.gpu import Gpu
from snakefuse.backends.cuda.source import Source, aliases, constants, counts, source_of
from snakefuse.geometry import ceil_div, round_up
from snakefuse.ir.problem import TensorInfo

_THREADS = 256


def pack_source(work: Contraction, chunk: int) -> Source:
    types = aliases(Source=work.weight.dtype, Element=work.x.dtype)
    return source_of("pack", [*constants(kChunk=chunk), *counts()], types)


class Packer:
    def __init__(self, work: Contraction, chunk: int, gpu: Gpu) -> None:
        weight = work.weight
        # Groups and batched weights never meet: one is a convolution's, the other a matmul's.
        slabs, slab_stride = (work.batch, weight.batch) if weight.batch else (work.spec.groups, weight.group)
        chunks, packed_columns = ceil_div(work.channels, chunk), round_up(work.columns, 32)
        self._dtype = work.x.dtype
        self._size = slabs * chunks * work.taps * packed_columns * chunk
        vectors = self._size * self._dtype.itemsize // 16
        self._fixed = struct.pack(
            "=4q6I",
            *(slab_stride, weight.tap, weight.column, weight.channel),
            *(vectors, work.taps, work.columns, packed_columns, work.channels, chunks),
        )
        self._launch = gpu.launcher(pack_source(work, chunk), Grid(ceil_div(vectors, _THREADS), _THREADS))
        self.format = ("pack.cu", self._dtype, chunk, self._fixed)

    def __call__(self, weight: Tensor, *gating: Tensor) -> Tensor:
        weight = interleaved(weight, *gating) if gating else weight
        packed = weight.new_empty(self._size, dtype=self._dtype)
        self._launch(struct.pack("=2Q", weight.data_ptr(), packed.data_ptr()) + self._fixed)
        return packed


def second_product(unit: Contraction, weight: TensorInfo) -> Contraction:
    """As far as packing its weight goes."""
    column, channel, tap = weight.broadcast_strides(3)
    view = unit.weight._replace(tap=tap, column=column, channel=channel)
    return replace(unit, channels=unit.columns, taps=weight.shape[2], weight=view)


def settled(packed: Tensor) -> Tensor:
    """Later launches read it without waiting, so one of torch's, which overlaps nothing, goes between."""
    packed.new_empty(1).fill_(1)
    return packed
