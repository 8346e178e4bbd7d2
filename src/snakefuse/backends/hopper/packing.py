"""Packs a weight as cuda/pack.cu describes."""

import struct
from dataclasses import replace

import torch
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


class UnitPacker:
    """The first weight with zeros between its groups, and after it the second, as cuda/unit.cuh reads that."""

    def __init__(self, work: Contraction, chunk: int, device: int) -> None:
        square = work.weight._replace(tap=0, column=work.columns, channel=1)
        self._first = Packer(work, chunk, device)
        self._second = Packer(replace(work, channels=work.columns, taps=1, weight=square), chunk, device)
        self._channels = work.channels
        self.format = self._first.format, self._second.format

    def __call__(self, first: Tensor, second: Tensor) -> Tensor:
        columns, channels, taps = first.shape
        groups = self._channels // channels
        dense = first.new_zeros(groups, columns // groups, groups, channels, taps)
        dense.diagonal(dim1=0, dim2=2).copy_(first.unflatten(0, (groups, -1)).movedim(0, -1))
        # The order that pack.cu gives to columns: in each 32, the four octets take turns, a pair at a time
        permuted = second.reshape(columns, -1, 4, 4, 2).transpose(2, 3).contiguous()
        return torch.cat([self._first(dense), self._second(permuted)])
