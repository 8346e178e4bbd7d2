"""A weight in the order that `multiply` reads it: fp32 (item, group, strip, term, channel, column of the strip)."""

from typing import NamedTuple

import torch
from torch import Tensor

from snakefuse.backends.contraction import Contraction
from snakefuse.backends.cpu import winograd
from snakefuse.backends.cpu.layer import Layer
from snakefuse.backends.cpu.winograd import Scheme
from snakefuse.geometry import ceil_div

_MIXED_AT_ONCE = 2**17  # numbers, so that their float64 copies stay in the cache


class Packing(NamedTuple):
    layer: Layer
    scheme: Scheme | None
    items: int
    strides: tuple[int, int, int, int, int]  # of the weight, by item, group, tap, channel and column
    dtype: torch.dtype  # x's, which the weight is rounded to

    @staticmethod
    def of(work: Contraction, layer: Layer, scheme: Scheme | None) -> "Packing":
        weight = work.weight
        group, column = (0, weight.group) if layer.is_depthwise else (weight.group, weight.column)
        strides = weight.batch, group, weight.tap, weight.channel, column
        return Packing(layer, scheme, work.batch if weight.batch else 1, strides, work.x.dtype)

    def pack(self, weight: Tensor) -> Tensor:
        layer, width = self.layer, self.layer.tile.width
        shape = self.items, layer.spec.groups, layer.taps, layer.depth, layer.columns
        source = weight.detach().as_strided(shape, self.strides).to(self.dtype)
        whole, rest = divmod(layer.columns, width)
        strips = ceil_div(layer.columns, width)
        packed = source.new_empty(*shape[:2], strips, layer.terms(self.scheme), layer.depth, width, dtype=torch.float32)
        self._fill(packed[:, :, :whole], source[..., : whole * width].unflatten(-1, (whole, width)).movedim(-2, 2))
        if rest:
            packed[:, :, whole, ..., rest:].zero_()
            self._fill(packed[:, :, whole:, ..., :rest], source[:, :, None, ..., whole * width :])
        return packed

    def _fill(self, packed: Tensor, taps: Tensor) -> None:
        """`taps` has the packed axes, with the taps in place of the terms."""
        if self.scheme:
            mix = self._mix(self.scheme)
            step = max(1, _MIXED_AT_ONCE // max(1, packed[:, :, :1].numel()))
            for target, source in zip(packed.split(step, 2), taps.split(step, 2), strict=True):
                exact = source.to(torch.float64, memory_format=torch.contiguous_format)
                target.copy_((mix @ exact.flatten(-2)).view(target.shape))
        elif self.layer.spec.transposed:
            packed.copy_(taps[:, :, :, [tap.index for phase in self.layer.phases for tap in phase]])
        else:
            packed.copy_(taps)

    def _mix(self, scheme: Scheme) -> Tensor:
        """Terms by taps."""
        lines = []
        for phase in self.layer.phases:
            places = {tap.index: tap.row // self.layer.row_step for tap in phase}
            for term in winograd.terms(scheme, self.layer.places):
                lines.append([term.mix[places[tap]] if tap in places else 0 for tap in range(self.layer.taps)])
        return torch.tensor(lines, dtype=torch.float64, device="cpu")
