"""The tile shapes, and the heuristic that picks one. It is a pure function of the problem: nothing is timed."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from snakefuse.geometry import ceil_div


class Tile(NamedTuple):
    """`teams` teams of `team_size` warpgroups. Each warpgroup takes `blocks` blocks of 64 rows by `columns`."""

    columns: int
    blocks: int
    team_size: int
    teams: int

    @property
    def rows(self) -> int:
        return 64 * self.blocks * self.team_size

    @property
    def warpgroups(self) -> int:
        return self.team_size * self.teams

    @property
    def accumulators(self) -> int:
        return self.blocks * self.columns // 2

    def threads(self, gathers: bool) -> int:
        return 128 * (self.warpgroups + (2 if gathers else 1))

    def registers(self, gathers: bool) -> tuple[int, int] | None:
        """A consumer's and a producer's share of the SM's registers; None if there are too many warps."""
        return (_GATHER_REGISTERS if gathers else _TMA_REGISTERS).get(self.warpgroups)


_TMA_REGISTERS = {2: (232, 40), 3: (160, 32), 4: (112, 32)}
_GATHER_REGISTERS = {2: (152, 104)}

TILES = (
    Tile(32, 1, 1, 2),
    Tile(32, 4, 1, 2),
    Tile(64, 1, 1, 2),
    Tile(64, 1, 2, 1),
    Tile(64, 2, 1, 2),
    Tile(64, 4, 1, 2),
    Tile(96, 1, 3, 1),
    Tile(96, 2, 1, 2),
    Tile(96, 3, 1, 2),
    Tile(128, 1, 2, 1),
    Tile(128, 2, 1, 2),
    Tile(192, 1, 3, 1),
    Tile(192, 1, 2, 1),
    Tile(256, 1, 2, 1),
)

# A layer's first call compiles this many tiles side by side, so that no later length has to wait for one.
LADDER_SIZE = 4


class Layer(NamedTuple):
    """What the cost of a tile depends on, apart from the length and the batch."""

    columns: int
    slices: int  # groups times phases
    channels: int  # padded to whole chunks
    taps: float  # for one output sample
    input_loads: int  # of each chunk, for one tile
    halo: int
    epilogue_instructions: int


def cycles(tile: Tile, layer: Layer, batch: int, rows: int, processors: int) -> float:
    """The modelled time of the whole launch."""
    tiles = batch * ceil_div(rows, tile.rows) * ceil_div(layer.columns, tile.columns) * layer.slices
    waves = ceil_div(tiles, processors)
    multiplies = layer.taps * layer.channels / 16 * tile.rows / 64
    weight_bytes = 2 * layer.taps * layer.channels * tile.columns
    input_bytes = 2 * layer.input_loads * layer.channels * (tile.rows + layer.halo)
    tensor_cores = multiplies * tile.columns / 2
    shared_memory = (multiplies * 32 * (64 + tile.columns) + weight_bytes + input_bytes) / 128
    l2 = (weight_bytes + input_bytes) / 40
    main_loop = max(tensor_cores, shared_memory, l2)
    epilogue = tile.rows * tile.columns * (layer.epilogue_instructions + 4) / 128 + 500
    if tile.teams == 1:
        return waves * (main_loop + epilogue)
    return main_loop + epilogue + (waves - 1) * max(main_loop, (main_loop + epilogue) / 2)


@lru_cache(maxsize=1024)
def ladder(candidates: tuple[Tile, ...], layer: Layer, processors: int) -> tuple[Tile, ...]:
    """The few tiles that between them serve this layer best, from one row to millions."""
    lengths = [round(2 ** (step / 4)) for step in range(20, 84)]
    costs = {tile: [cycles(tile, layer, 1, rows, processors) for rows in lengths] for tile in candidates}
    ideal = [min(column) for column in zip(*costs.values(), strict=True)]

    def regret(tiles: Sequence[Tile]) -> float:
        return sum(min(costs[tile][index] for tile in tiles) / best for index, best in enumerate(ideal)) / len(ideal)

    chosen: list[Tile] = []
    while len(chosen) < LADDER_SIZE and (not chosen or regret(chosen) > 1.002):
        chosen.append(min(candidates, key=lambda tile: regret([*chosen, tile])))
    return tuple(chosen)


def pick(tiles: Sequence[Tile], layer: Layer, batch: int, rows: int, processors: int) -> Tile:
    return min(tiles, key=lambda tile: cycles(tile, layer, batch, rows, processors))
