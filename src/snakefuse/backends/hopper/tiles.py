"""The tile shapes, and the heuristic that picks one. It is a pure function of the problem: nothing is timed."""

from collections.abc import Sequence
from functools import lru_cache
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

    @property
    def octets(self) -> int:
        """A thread's, each eight adjacent columns of one row."""
        return self.blocks * self.columns // 16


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


_BLOCKS = {32: (1, 4), 64: (1, 2), 96: (1, 2, 3), 128: (1, 2), 192: (1,)}
PARTS = tuple(Part(columns, blocks) for columns, counts in _BLOCKS.items() for blocks in counts)
TILES = tuple(Tile(*part, *teams) for part in PARTS for teams in ((1, 2), (2, 1), (3, 1)))


class Layer(NamedTuple):
    """What the cost of a tile depends on, apart from the length and the batch."""

    columns: int
    slices: int  # groups times phases
    channels: int  # padded to whole chunks
    chunks: int
    taps: float  # for one output sample
    runs: int  # how often a tile loads each chunk of the input
    longest_run: int
    row_step: int
    epilogue_instructions: int
    epilogue_loads: int  # operands that differ from row to row
    gather_instructions: int  # 0 where TMA loads the input
    second_channels: int  # of a unit's second product, or 0
    outputs: int
    items: int = 1  # that share a tile. `row_step` counts the rows of them all.

    @property
    def halo(self) -> int:
        return (self.longest_run - 1) * self.row_step


class Costs(NamedTuple):
    """In tensor-core cycles, fitted to an H100 by benchmarks/tiles.py. They rank tiles; singly they mean little."""

    operand_byte: float = 0.00728  # that a wgmma reads from shared memory
    input_byte: float = 0.0188  # that an SM fetches from L2
    weight_byte: float = 0.0161
    memory_byte: float = 0.0006  # to or from device memory
    crowding: float = 0.468  # the share that a main loop slows by when all SMs are at work
    tap: float = 9.37  # of one chunk
    chunk: float = 43.5
    gathered_element: float = 0.0705
    gathered_instruction: float = 0.0176
    epilogue_instruction: float = 0.014  # for each element of the tile
    output: float = 0.00651  # likewise
    lone_warpgroup: float = 1.41  # how much slower its epilogue is, with no other's instructions to fill its stalls
    beside_main_loop: float = 1.52  # and how much slower again while the other team multiplies
    epilogue_load: float = 652  # the wait for one, for each octet of a thread
    tile: float = 299
    launch: float = 2770


COSTS = Costs()


def cycles(tile: Tile, layer: Layer, batch: int, rows: Any, processors: int, costs: Costs = COSTS) -> Any:
    """The modelled time of the whole launch. Any of the numbers may be an array, so nothing here branches."""
    tiles = batch * ceil_div(rows, tile.rows) * ceil_div(layer.columns, tile.columns) * layer.slices
    waves = ceil_div(tiles, processors)

    wgmmas = (layer.taps * layer.channels + layer.second_channels) / 16 * tile.rows / 64
    multiplying = wgmmas * overlapped(tile.columns / 2, 32 * (64 + tile.columns) * costs.operand_byte)
    multiplying += layer.chunks * (layer.runs * costs.chunk + layer.taps * costs.tap)
    inputs = layer.runs * layer.channels * (tile.rows + layer.halo)
    loading = 2 * (inputs * costs.input_byte + layer.taps * layer.channels * tile.columns * costs.weight_byte)
    gathering = inputs * (costs.gathered_element + layer.gather_instructions * costs.gathered_instruction)
    loading += gathering * (layer.gather_instructions > 0)
    main_loop = overlapped(multiplying, loading) * (1 + costs.crowding * tiles / (waves * processors))

    arithmetic = (
        layer.epilogue_instructions * costs.epilogue_instruction * costs.lone_warpgroup ** (tile.team_size == 1)
    )
    epilogue = costs.tile + tile.rows * tile.columns * (arithmetic + layer.outputs * costs.output)
    epilogue += tile.part.octets * layer.epilogue_loads * costs.epilogue_load
    in_turns = overlapped(main_loop, (main_loop + epilogue * costs.beside_main_loop) / 2)
    period = (tile.teams == 1) * (main_loop + epilogue) + (tile.teams == 2) * in_turns
    streaming = 2 * batch * rows * (layer.channels + layer.columns * layer.slices) * costs.memory_byte
    return costs.launch + overlapped(main_loop + epilogue + (waves - 1) * period, streaming)


def overlapped(first: Any, second: Any) -> Any:
    """Two activities at once take as long as the slower, and a little more when they are close."""
    return (first**6 + second**6) ** (1 / 6)


@lru_cache(maxsize=1024)
def ladder(candidates: tuple[Tile, ...], layer: Layer, processors: int) -> tuple[Tile, ...]:
    """The tiles of those parts that are this layer's best at some length.

    A layer's first call compiles them side by side, so that no later length has to wait for a kernel.
    """
    lengths = numpy.geomspace(2**5, 2**19, 337).astype(int)
    winners = numpy.argmin([cycles(tile, layer, 1, lengths, processors) for tile in candidates], axis=0)
    parts = {candidates[index].part for index in set(winners)}
    return tuple(tile for tile in candidates if tile.part in parts)


def pick(tiles: Sequence[Tile], layer: Layer, batch: int, rows: int, processors: int) -> Tile:
    return min(tiles, key=lambda tile: cycles(tile, layer, batch, rows, processors))
