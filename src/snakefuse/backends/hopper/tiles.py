"""The tile shapes, and the heuristic that picks one. It is a pure function of the problem: nothing is timed."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy

from snakefuse.geometry import ceil_div


class Part(NamedTuple):
    """What one warpgroup computes: `blocks` blocks of 64 rows, by `columns`. Each part is a kernel of its own."""

    columns: int
    blocks: int

    @property
    def registers(self) -> int:
        """A thread's accumulators, and the addresses of its rows past the first block."""
        return self.blocks * self.columns // 2 + 3 * (self.blocks - 1)


class Tile(NamedTuple):
    """A part for each of `team_size` warpgroups, one below the other. Two `teams` take turns."""

    columns: int
    blocks: int
    team_size: int
    teams: int

    @property
    def part(self) -> Part:
        return Part(self.columns, self.blocks)

    @property
    def rows(self) -> int:
        return 64 * self.blocks * self.team_size

    @property
    def warpgroups(self) -> int:
        return self.team_size * self.teams


_BLOCKS = {32: (1, 4), 64: (1, 2, 3), 96: (1, 2, 3), 128: (1, 2), 192: (1,), 256: (1,)}
PARTS = tuple(Part(columns, blocks) for columns, counts in _BLOCKS.items() for blocks in counts)
TILES = tuple(Tile(*part, *teams) for part in PARTS for teams in ((1, 2), (2, 1), (3, 1)))

# A layer's first call compiles up to this many parts side by side, so that no later length has to wait for one.
_LADDER_PARTS = 4


class Layer(NamedTuple):
    """What the cost of a tile depends on, apart from the length and the batch."""

    columns: int
    slices: int  # groups times phases
    channels: int  # padded to whole chunks
    taps: float  # for one output sample
    runs: int  # how often a tile loads each chunk of the input
    longest_run: int
    row_step: int
    epilogue_instructions: int
    gather_instructions: int  # 0 where TMA loads the input

    @property
    def halo(self) -> int:
        return (self.longest_run - 1) * self.row_step


def cycles(tile: Tile, layer: Layer, batch: int, rows: Any, processors: int) -> Any:
    """The modelled time of the whole launch. `rows` is a number, or an array of them."""
    tiles = batch * ceil_div(rows, tile.rows) * ceil_div(layer.columns, tile.columns) * layer.slices
    waves = ceil_div(tiles, processors)
    multiplies = layer.taps * layer.channels / 16 * tile.rows / 64
    return waves * (multiplies * max(tile.columns / 2, 16 + tile.columns / 4) + 2000)


@lru_cache(maxsize=1024)
def ladder(candidates: tuple[Tile, ...], layer: Layer, processors: int) -> tuple[Tile, ...]:
    """The tiles of the few parts that between them serve this layer best, from 32 rows to half a million."""
    lengths = numpy.geomspace(2**5, 2**19, 169).astype(int)
    costs: dict[Part, Any] = {}
    for tile in candidates:
        costs[tile.part] = numpy.minimum(cycles(tile, layer, 1, lengths, processors), costs.get(tile.part, numpy.inf))
    parts, table = list(costs), numpy.array(list(costs.values()))
    choices = numpy.array(list(combinations(range(len(parts)), min(_LADDER_PARTS, len(parts)))))
    best = choices[(table[choices].min(1) / table.min(0)).mean(1).argmin()]
    winners = {parts[index] for index in best[table[best].argmin(0)]}
    return tuple(tile for tile in candidates if tile.part in winners)


def pick(tiles: Sequence[Tile], layer: Layer, batch: int, rows: int, processors: int) -> Tile:
    return min(tiles, key=lambda tile: cycles(tile, layer, batch, rows, processors))
