"""Packs a weight as cuda/pack.cu describes."""

import struct
from functools import cache

import torch
from torch import Tensor

from snakefuse.backends.contraction import Contraction
from snakefuse.backends.hopper import driver, nvrtc, source
from snakefuse.geometry import ceil_div, round_up

_THREADS = 256


class Packer:
    def __init__(self, work: Contraction, chunk: int, device: int) -> None:
        weight = work.weight
        # Groups and batched weights never meet: one is a convolution's, the other a matmul's.
        slabs, slab_stride = (work.batch, weight.batch) if weight.batch else (work.spec.groups, weight.group)
        chunks, packed_columns = ceil_div(work.channels, chunk), round_up(work.columns, 32)
        self._dtype = work.x.dtype
        self._size = slabs * chunks * work.taps * packed_columns * chunk
        self._fixed = struct.pack(
            "=5q5i4x",
            *(slab_stride, weight.tap, weight.column, weight.channel, self._size // 8),
            *(work.taps, work.columns, packed_columns, work.channels, chunks),
        )
        function = _load(weight.dtype, self._dtype, chunk, device)
        self._launch = driver.Launcher(function, ceil_div(self._size // 8, _THREADS), _THREADS)
        self.format = ("hopper", self._dtype, chunk, self._fixed)

    def __call__(self, weight: Tensor) -> Tensor:
        packed = weight.new_empty(self._size, dtype=self._dtype)
        self._launch(struct.pack("=2Q", weight.data_ptr(), packed.data_ptr()) + self._fixed)
        return packed


@cache
def _load(source_dtype: torch.dtype, dtype: torch.dtype, chunk: int, device: int) -> driver.Function:
    return driver.Function(nvrtc.cubin("pack.cu", source.pack_headers(source_dtype, dtype, chunk)), "pack", device)
