"""A convolution apart from its length, and the pure choices made from it: the register tile, and direct or Winograd."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from snakefuse.backends.contraction import Contraction
from snakefuse.backends.cpu import winograd
from snakefuse.backends.cpu.code.multiply import Tile
from snakefuse.backends.cpu.machine import Machine
from snakefuse.backends.cpu.winograd import Scheme
from snakefuse.forks import cached_property
from snakefuse.geometry import ConvSpec, ceil_div, polyphase, round_up

# Rows by vectors, by the number of registers. The first of those that waste the fewest columns is taken.
_TILES = {32: ((6, 4), (8, 3), (12, 2), (12, 1)), 16: ((6, 2), (4, 3), (12, 1))}

# Costs, in the time of one vector multiply-add, roughly as on Zen 5.
_START_SUM = 4  # to start a sum and store it
_SPREAD, _COLLECT = 12, 8  # one vector of one point
_PACK, _PACK_MIXED = 3, 10  # one number of a packed weight
_LEAST_GAIN = 1.15  # for which Winograd's larger error is accepted
# Short inputs take as long as their weights take to read, so those that overflow the caches may not grow by much.
_CACHED_FLOATS, _MOST_GROWTH = 2**21, 2

# A tile spans its outputs times the dilation, and short inputs would pay for all of it.
_MOST_TAPS, _MOST_DILATION = 64, 32


class Tap(NamedTuple):
    row: int  # of the input, from the first that is read
    index: int  # type: ignore[assignment]


@dataclass(frozen=True)
class Layer:
    """A depthwise layer counts as one group, whose columns each read the channel of their own number."""

    machine: Machine
    spec: ConvSpec  # with no padding
    channels: int
    columns: int
    taps: int
    is_depthwise: bool
    is_step: bool

    @property
    def depth(self) -> int:
        """The channels that one tap of one column reads."""
        return 1 if self.is_depthwise else self.channels

    @property
    def stride(self) -> int:
        return 1 if self.spec.transposed else self.spec.stride

    @cached_property
    def row_step(self) -> int:
        """Between one phase's taps."""
        return polyphase(self.spec, self.taps).row_step if self.spec.transposed else self.spec.dilation

    @cached_property
    def lead(self) -> int:
        """How far before its own row a transposed convolution reads."""
        return (self.spec.span(self.taps) - 1) // self.spec.stride if self.spec.transposed else 0

    @cached_property
    def phases(self) -> list[list[Tap]]:
        """For each output row of one step, its taps in the order of the rows that they read."""
        if not self.spec.transposed:
            return [[Tap(index * self.spec.dilation, index) for index in range(self.taps)]]
        phases: list[list[Tap]] = [[] for _ in range(self.spec.stride)]
        for index in reversed(range(self.taps)):
            delay, phase = divmod(index * self.spec.dilation, self.spec.stride)
            phases[phase].append(Tap(self.lead - delay, index))
        return phases

    @cached_property
    def span(self) -> int:
        return 1 + max(tap.row for taps in self.phases for tap in taps)

    @property
    def places(self) -> int:
        """The taps of a filter, `row_step` apart, that has room for those of any phase."""
        return (self.span - 1) // self.row_step + 1

    @cached_property
    def tile(self) -> Tile:
        lanes = self.machine.lanes
        if self.is_depthwise:
            return Tile("depthwise", 8, lanes)
        if self.columns <= lanes // 4 and self.channels % lanes == 0:
            return Tile("narrow", 8, 1)
        # With one vector, every multiply-add needs a load of its own.
        tiles = [Tile("dense", rows, vectors * lanes) for rows, vectors in _TILES[self.machine.registers]]
        return min(tiles, key=lambda tile: round_up(self.columns, tile.width) * (1.3 if tile.width == lanes else 1))

    @cached_property
    def schemes(self) -> list[Scheme]:
        """Those that can do this layer."""
        is_even = self.stride == 1 and (self.spec.dilation == 1 or not self.spec.transposed)
        is_wide = self.tile.kind == "dense" and self.channels > 1
        is_compact = self.places <= _MOST_TAPS and self.row_step <= _MOST_DILATION
        return [each for each in winograd.SCHEMES if is_even and is_wide and is_compact and each.fits(self.places)]

    def terms(self, scheme: Scheme | None) -> int:
        """The matrices of the packed weight."""
        return len(self.phases) * len(winograd.terms(scheme, self.places)) if scheme else self.taps

    def cost(self, scheme: Scheme | None) -> float:
        """Of one row, in one group."""
        lanes = self.machine.lanes
        vectors = ceil_div(round_up(self.columns, self.tile.width), lanes)
        products = self.terms(scheme) * (self.channels + _START_SUM) * vectors
        if scheme is None:
            return products
        transforms = _SPREAD * ceil_div(self.channels, lanes) + _COLLECT * vectors * len(self.phases)
        return (products + scheme.points * transforms) / scheme.outputs

    @cached_property
    def best_scheme(self) -> Scheme | None:
        """For long inputs. No length changes it, so a snapshot has one packed form, and one set of results."""
        matrix = self.spec.groups * self.channels * self.columns
        growth = 1 if self.is_step and self.spec.transposed else _MOST_GROWTH  # an upsampler has the fewest rows
        most = max(_CACHED_FLOATS, growth * self.taps * matrix)
        best = min((each for each in self.schemes if self.terms(each) * matrix <= most), key=self.cost, default=None)
        return best if self.cost(best) * _LEAST_GAIN <= self.cost(None) else None

    def repays_packing(self, scheme: Scheme, batch: int, rows: int) -> bool:
        """Whether Winograd wins even though the weight is transformed for this one call."""
        matrix, padded = self.channels * self.columns, round_up(rows, scheme.outputs * self.row_step)
        with_winograd = batch * padded * self.cost(scheme) + _PACK_MIXED * self.terms(scheme) * matrix
        return with_winograd * _LEAST_GAIN <= batch * rows * self.cost(None) + _PACK * self.taps * matrix


def layer_of(work: Contraction, machine: Machine) -> Layer:
    spec, groups = work.spec._replace(left=0, right=0, padding_mode="zeros"), work.spec.groups
    if groups > 1 and work.channels == work.columns == 1:
        return _shared(machine, spec._replace(groups=1), groups, groups, work.taps, True, work.is_step)
    return _shared(machine, spec, work.channels, work.columns, work.taps, False, work.is_step)


_shared = lru_cache(maxsize=1024)(Layer)  # with what it has worked out
