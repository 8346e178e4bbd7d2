"""Packs a residual unit's two weights."""

import torch
from torch import Tensor

from snakefuse.backends.contraction import Contraction
from snakefuse.backends.cuda.gpu import Gpu
from snakefuse.backends.cuda.packing import Packer, second_product
from snakefuse.ir.problem import TensorInfo


class UnitPacker:
    """The first weight with zeros between its groups, and after it the second, as kernels/unit.cuh reads that."""

    def __init__(self, work: Contraction, chunk: int, gpu: Gpu) -> None:
        self._first = Packer(work, chunk, gpu)
        square = TensorInfo((work.columns, work.columns, 1), (work.columns, 1, 1), work.weight.dtype)
        self._second = Packer(second_product(work, square), chunk, gpu)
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
