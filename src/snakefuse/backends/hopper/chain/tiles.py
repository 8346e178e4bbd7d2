"""A chain's tiles, and the heuristic that picks one. It is a pure function of the problem: nothing is timed."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy

from snakefuse.backends.hopper.memory import SHARED_BYTES
from snakefuse.backends.hopper.tiles import overlapped
from snakefuse.geometry import ceil_div, round_up

ROW_BYTES = 64  # of a band of 32 channels
RING_OFFSET = 1024
_MAX_STAGES, _FEWEST_STAGES, _STAGE_BYTES = 32, 4, 18 * 1024
_MAX_WEIGHT_BYTES = 720 * 1024  # every tile reads them all, which on a short signal takes longer than separate kernels
_LONG, _PROCESSORS = 2**20, 132
# The blocks of 64 rows that a warpgroup may take, by its columns. Each is a kernel of its own.
_BLOCKS = {32: (2, 4), 64: (1, 2), 96: (1,), 128: (1, 2), 192: (1,)}
REGISTERS = {4: 128, 3: 168, 2: 255}  # of a thread, among so many warpgroups


class Layers(NamedTuple):
    """What the cost of a tile depends on, apart from the length and the batch."""

    channels: int
    is_grouped: bool  # the first convolution
    taps: tuple[int, int]  # of each convolution, or 0
    halos: tuple[int, int]
    phases: int  # that a tile may take one of: see `row_step` in kernels/chain_tile.cuh. 0 if it never can.
    instructions: tuple[int, int]  # for an element: before the first convolution, and after it
    bytes: int  # of an element, to and from device memory
    column_values: int
    registers: int  # of a thread, beside its accumulators
    has_many_operands: bool  # more than a skip. ptxas then interleaves their steps, and needs half as much again.

    @property
    def columns(self) -> int:
        return round_up(self.channels, 32)

    @property
    def stage_bands(self) -> int:
        bands = self.columns // 32
        fitting = (each for each in range(bands, 1, -1) if each * self.columns * ROW_BYTES <= _STAGE_BYTES)
        return 1 if self.is_grouped else next((each for each in fitting if bands % each == 0), 1)

    @property
    def stage_bytes(self) -> int:
        return self.stage_bands * self.columns * ROW_BYTES

    @property
    def stages_by_tap(self) -> tuple[int, int]:
        dense = self.columns // 32 // self.stage_bands
        return 1 if self.is_grouped else dense, dense

    @property
    def stages(self) -> int:
        return sum(taps * stages for taps, stages in zip(self.taps, self.stages_by_tap, strict=True))

    def most_warpgroups(self, blocks: int) -> int:
        needed = blocks * self.columns * (2 + self.has_many_operands) // 4 + self.registers
        return next((count for count, registers in REGISTERS.items() if needed <= registers), 0)


class Tile(NamedTuple):
    blocks: int
    warpgroups: int
    phases: int
    weights_stay: bool
    rows: int  # that it keeps
    ring_stages: int
    band_bytes: int  # of a warpgroup's buffer
    buffers_offset: int
    column_values_offset: int
    shared_bytes: int

    @property
    def form(self) -> tuple[int, bool]:
        """What is compiled in."""
        return self.blocks, self.weights_stay

    def count(self, rows: Any) -> Any:
        """For one item."""
        return ceil_div(rows, self.rows * self.phases) * self.phases


@lru_cache(maxsize=1024)
def candidates(layers: Layers) -> tuple[Tile, ...]:
    shapes = product(_BLOCKS.get(layers.columns, ()), sorted({1, layers.phases or 1}))
    return tuple(tile for shape in shapes for tile in _tiles(layers, *shape))


def _tiles(layers: Layers, blocks: int, phases: int) -> Iterator[Tile]:
    rows, band_bytes = 64 * blocks - layers.halos[1], round_up(64 * blocks + max(layers.halos) // phases, 8) * ROW_BYTES
    for warpgroups in range(1, 1 + layers.most_warpgroups(blocks)) if rows >= 32 * blocks else ():
        buffers = warpgroups * layers.columns // 32 * band_bytes
        values = warpgroups * 4 * layers.column_values * round_up(layers.columns, 128)
        stages = min(layers.stages, _MAX_STAGES, (SHARED_BYTES - RING_OFFSET - buffers - values) // layers.stage_bytes)
        if stages >= min(layers.stages, _FEWEST_STAGES):
            offset = RING_OFFSET + stages * layers.stage_bytes
            yield Tile(
                blocks,
                warpgroups,
                phases,
                stages == layers.stages,
                rows,
                stages,
                band_bytes,
                offset,
                offset + buffers,
                offset + buffers + values,
            )


def head_start(layers: Layers, tile: Tile) -> int:
    """The taps by which each warpgroup leads the next. In a ring that is refilled, all must fit with room to spare."""
    room = (tile.ring_stages - 3) // layers.stages_by_tap[0] // max(1, tile.warpgroups - 1)
    return layers.taps[0] - 1 if tile.weights_stay else max(0, min(layers.taps[0] - 1, room))


class Costs(NamedTuple):
    """In tensor-core cycles, fitted to an H100 by benchmarks/chain_tiles.py."""

    multiplying: float = 1.27  # over the tensor cores' own cycles
    instruction: float = 0.00848  # for an element
    element: float = 0.0205
    alone: float = 0.838  # the share of that work which a lone warpgroup waits for
    stage: float = 8.3
    tile: float = 2910
    weight_byte: float = 0.0154  # that an SM fetches from L2
    memory_byte: float = 0.000613  # to or from device memory
    unshared: float = 0.885  # the share of the arithmetic that no multiplies hide
    launch: float = 452


COSTS = Costs()


def cycles(tile: Tile, layers: Layers, batch: int, rows: Any, processors: int, costs: Costs = COSTS) -> Any:
    """The modelled time of the whole launch. Any of the numbers may be an array, so nothing here branches."""
    columns, steps = layers.columns, ceil_div(layers.channels, 16)
    dense = max(columns / 2, 16 + columns / 4)  # a narrow wgmma waits for its operands
    by_step = layers.taps[0] * (24 if layers.is_grouped else dense) + layers.taps[1] * dense
    multiplying = tile.blocks * steps * by_step * costs.multiplying
    before, after = (each * costs.instruction + costs.element for each in layers.instructions)
    arithmetic = columns * ((64 * tile.blocks + layers.halos[0] / tile.phases) * before + 64 * tile.blocks * after)
    alone = multiplying + arithmetic * costs.alone + layers.stages * costs.stage + costs.tile
    weights = layers.stages * layers.stage_bytes * costs.weight_byte
    is_refilled = not tile.weights_stay

    def one_round(warpgroups: Any) -> Any:
        together = warpgroups * overlapped(multiplying + costs.unshared * arithmetic, arithmetic)
        return overlapped(overlapped(together, alone), weights * is_refilled)

    tiles = ceil_div(batch * tile.count(rows), processors)
    rounds = ceil_div(tiles, tile.warpgroups)
    last = one_round(tiles - (rounds - 1) * tile.warpgroups)
    busy = (rounds - 1) * one_round(tile.warpgroups) + overlapped(last + alone - multiplying, weights)
    return costs.launch + overlapped(busy, batch * rows * layers.channels * layers.bytes * costs.memory_byte)


@lru_cache(maxsize=1024)
def ladder(layers: Layers, processors: int) -> tuple[Tile, ...]:
    """The tiles of those kernels that are this chain's best at some length."""
    lengths, tiles = numpy.geomspace(2**5, 2**21, 97).astype(int), candidates(layers)
    winners = numpy.argmin([cycles(tile, layers, 1, lengths, processors) for tile in tiles], axis=0)
    forms = {tiles[index].form for index in set(winners)}
    return tuple(tile for tile in tiles if tile.form in forms)


def pick(layers: Layers, batch: int, rows: int, processors: int) -> Tile:
    return min(ladder(layers, processors), key=lambda tile: cycles(tile, layers, batch, rows, processors))


@lru_cache(maxsize=1024)
def is_worthwhile(layers: Layers) -> bool:
    """Whether, on a long signal, the halos that it computes twice cost less than the traffic that it saves."""

    def best(it: Layers) -> float:
        return min((float(cycles(tile, it, 1, _LONG, _PROCESSORS)) for tile in candidates(it)), default=math.inf)

    saved_bytes = 8 if layers.taps[1] else 4  # each activated signal was written and read
    saved = _LONG * layers.channels * saved_bytes * COSTS.memory_byte
    fits = layers.stages * layers.stage_bytes <= _MAX_WEIGHT_BYTES
    return fits and best(layers) < best(layers._replace(halos=(0, 0))) + saved
