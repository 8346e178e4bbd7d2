"""Packs a weight as cuda/pack.cu describes."""

import struct

from torch import Tensor

from snakefuse.backends.contraction import Contraction
from snakefuse.backends.hopper import driver, modules
from snakefuse.backends.hopper.source import pack_source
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
            "=4q6I",
            *(slab_stride, weight.tap, weight.column, weight.channel),
            *(self._size // 8, work.taps, work.columns, packed_columns, work.channels, chunks),
        )
        function = modules.load(pack_source(work, chunk), device)
        self._launch = driver.Launcher(function, ceil_div(self._size // 8, _THREADS), _THREADS)
        self.format = ("hopper", self._dtype, chunk, self._fixed)

    def __call__(self, weight: Tensor) -> Tensor:
        packed = weight.new_empty(self._size, dtype=self._dtype)
        self._launch(struct.pack("=2Q", weight.data_ptr(), packed.data_ptr()) + self._fixed)
        return packed
