"""A weight in the order that `multiply` reads it: fp32 (item or group, strip, term, channel, column of the strip)."""

from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from snakefuse.backends.contraction import Contraction, View
from snakefuse.backends.cpu import winograd
from snakefuse.backends.cpu.code.packing import PackingArguments, mix, packing, survey
from snakefuse.backends.cpu.code.panels import spare_floats, transpose
from snakefuse.backends.cpu.compiler import address_of
from snakefuse.backends.cpu.launch import CPU, Launcher, Record, Scratch, addresses_of, word_of
from snakefuse.backends.cpu.layer import Layer
from snakefuse.backends.cpu.stages import COPY, Panel, Strided, bind_stage, runs_in_time
from snakefuse.backends.cpu.survey import gains_of
from snakefuse.backends.cpu.winograd import Scheme
from snakefuse.geometry import ceil_div, round_up

_BLOCK_ROWS = 128  # taps of channels


class Packed(NamedTuple):
    terms: Tensor
    # Only in Winograd's form, for the rows that are computed directly.
    original: Tensor | None = None
    gains: NDArray[numpy.float32] | None = None


class Packing(NamedTuple):
    layer: Layer
    scheme: Scheme | None
    matrices: int
    strides: tuple[int, int, int, int]  # of the weight, by matrix, channel, tap and column
    stored: torch.dtype
    rounded: torch.dtype  # x's, as on the other back ends

    @staticmethod
    def of(work: Contraction, layer: Layer, scheme: Scheme | None) -> "Packing":
        weight = work.weight
        matrices, matrix = (work.batch, weight.batch) if weight.batch else (layer.spec.groups, weight.group)
        strides = matrix, weight.channel, weight.tap, weight.group if layer.is_depthwise else weight.column
        return Packing(layer, scheme, matrices, strides, weight.dtype, work.x.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        layer, width = self.layer, self.layer.tile.width
        return self.matrices, ceil_div(layer.columns, width), layer.terms(self.scheme), layer.depth, width

    def pack(self, weight: Tensor) -> Packed:
        """In the direct path's form, whatever the scheme, if the weight's values do not suit Winograd."""
        terms = torch.empty(self.shape, dtype=torch.float32, device=CPU)
        if self.scheme is None:
            _launcher(self)(addresses_of(terms, weight))
            return Packed(terms)
        layer, (matrix, channel, tap, column) = self.layer, self.strides
        peaks, zeros = numpy.empty((2, *self.shape[:2], layer.channels), numpy.float32)
        _launcher(self)([*addresses_of(terms, weight), peaks.ctypes.data, zeros.ctypes.data])
        shape = self.matrices, layer.columns, layer.channels, layer.taps
        original = weight.detach().as_strided(shape, (matrix, column, channel, tap))
        gains = gains_of(original, peaks, zeros)
        return self._replace(scheme=None).pack(weight) if gains is None else Packed(terms, original, gains)


@lru_cache(maxsize=1024)
def _launcher(form: Packing) -> Launcher:
    layer, machine, (matrix, channel, tap, column) = form.layer, form.layer.machine, form.strides
    _, strips, terms, depth, width = form.shape
    block_channels, pitch = max(1, _BLOCK_ROWS // layer.taps), round_up(width, machine.lanes)
    is_one_run = layer.taps == 1 or channel == layer.taps * tap
    view = View(matrix, channel if layer.taps == 1 else tap, column, form.stored)
    read = bind_stage(machine, COPY, [Strided(1, view, channel)], [Panel(dtype=form.rounded)], runs_in_time(view))
    scratch, rows = Scratch(), block_channels * layer.taps
    scratch.take((rows + machine.lanes) * pitch)
    mixes = _mixes(layer, form.scheme)
    plan = PackingArguments(
        *(form.matrices, depth, layer.columns, layer.taps, width, terms, len(mixes[0])),
        *(block_channels, block_channels if is_one_run else 1, pitch, scratch.take(spare_floats(rows))),
        *(read.address, address_of(transpose, machine), address_of(mix, machine)),
        survey=address_of(survey, machine) if form.scheme else 0,
    )
    pairs = [(tap, word_of(factor)) for each in mixes for tap, factor in each]
    return Launcher(
        address_of(packing, machine),
        Record([*plan, *chain(*pairs)], keeps=[read]),
        scratch.floats,
        units=form.matrices * strips * ceil_div(depth, block_channels),
        operations=form.matrices * strips * terms * depth * width * 32,
    )


def _mixes(layer: Layer, scheme: Scheme | None) -> list[list[tuple[int, float]]]:
    """For each term, its taps and their factors. All are as long as the longest."""
    if scheme is None:
        return [[(tap.index, 1)] for phase in layer.phases for tap in phase]
    mixes = [
        [(tap.index, factor) for tap in phase if (factor := term.mix[tap.row // layer.row_step])]
        for phase in layer.phases
        for term in winograd.terms(scheme, layer.places)
    ]
    return [each + [(0, 0)] * (max(map(len, mixes)) - len(each)) for each in mixes]
