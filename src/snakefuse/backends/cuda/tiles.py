"""The convolution's tile shapes, how each divides shared memory, and the heuristic that picks one.

All is a pure function of the layer, the card's shared memory and its number of processors: nothing is timed.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy

from snakefuse.backends.cuda.gpu import Chip
from snakefuse.geometry import ceil_div, round_up

ROW_BYTES = 64  # of a chunk of channels
_MOST_SHARED_BYTES = 113 * 1024  # so that on Hopper the next kernel can start beside a block


class Part(NamedTuple):
    """What one warp computes: `blocks` blocks of 16 rows, by `columns`."""

    columns: int
    blocks: int

    @property
    def accumulators(self) -> int:
        return self.blocks * self.columns // 2

    @property
    def octets(self) -> int:
        """A thread's, each eight adjacent columns of one row."""
        return self.accumulators // 8

    @property
    def is_small(self) -> bool:
        """Whether its main loop leaves registers for the epilogue's operands."""
        return self.accumulators <= 32


class Tile(NamedTuple):
    """Its warps lie so many down its rows, across its columns and deep along its sum. Each is a kernel of its own."""

    part: Part
    down: int
    across: int
    deep: int
    stages: int  # slabs of weights in shared memory

    @property
    def rows(self) -> int:
        return 16 * self.part.blocks * self.down

    @property
    def columns(self) -> int:
        return self.part.columns * self.across

    @property
    def warps(self) -> int:
        return self.down * self.across * self.deep

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} from {self.down}x{self.across}x{self.deep} warps in {self.stages} stages"


# By part, the warps down, across and deep, and the stages.
_ARRANGEMENTS = {
    Part(32, 1): [(1, 1, 8, 4), (1, 1, 4, 3), (2, 1, 4, 4)],
    Part(32, 2): [(2, 1, 4, 4), (4, 1, 1, 4), (2, 2, 1, 3)],
    Part(32, 4): [(4, 1, 1, 4), (4, 2, 1, 4), (1, 2, 4, 3)],
    Part(64, 2): [(2, 1, 2, 4), (2, 2, 2, 4), (4, 1, 1, 4), (2, 2, 1, 3)],
    Part(64, 4): [(2, 2, 1, 3), (2, 2, 1, 2), (4, 1, 1, 3), (4, 2, 1, 4), (4, 2, 1, 3), (2, 2, 2, 3)],
    Part(96, 2): [(4, 1, 1, 3), (2, 2, 1, 3), (8, 1, 1, 3), (4, 2, 1, 3), (4, 1, 2, 4), (4, 1, 2, 3)],
}
PARTS = tuple(_ARRANGEMENTS)
TILES = tuple(Tile(part, *each) for part, arrangements in _ARRANGEMENTS.items() for each in arrangements)
_TILES_OF_SM_75 = tuple(dict.fromkeys(each._replace(stages=2) for each in TILES))  # one slab waits in registers


class Layer(NamedTuple):
    """What a tile's memory and cost depend on, apart from the length and the batch."""

    columns: int
    slices: int  # groups times phases
    chunks: int
    runs: int  # how often a tile loads each chunk of the input
    shortest_run: int
    longest_run: int
    halo: int
    column_values: int
    instructions: int  # of the epilogue, for one element
    signals: int  # that the epilogue reads or writes
    second_taps: int  # of a unit, or 0
    second_halo: int
    is_step: bool
    uses_tensor_cores: bool
    registers: tuple[tuple[Part, int], ...]  # of a thread, for each part that it can take


class Layout(NamedTuple):
    """Each team's inputs and weights, and then the tables of rows and columns. See kernels/tile.cuh."""

    input_bytes: int
    staged_rows: int
    weights_offset: int
    team_bytes: int
    starts_offset: int
    places_offset: int
    column_values_offset: int
    size: int


def lay_out(tile: Tile, layer: Layer, shared_rows: int) -> Layout:
    """`shared_rows` are each item's if items share tiles, or else 0."""
    stages = tile.stages
    is_even = not shared_rows or tile.rows % shared_rows == 0 or shared_rows % tile.rows == 0
    items = ceil_div(tile.rows + (0 if is_even else shared_rows - 1), shared_rows or tile.rows)
    staged_rows = round_up(tile.rows + items * layer.halo, 8)
    input_stages = min(layer.runs * ceil_div(layer.chunks, tile.deep), 1 + ceil_div(stages - 1, layer.shortest_run))
    inputs = input_stages * staged_rows * ROW_BYTES
    # A unit's first result takes the inputs' place, and the depths' sums that of all the stages
    weights = max(inputs, 2 * tile.rows * tile.columns * (layer.second_taps > 0))
    team_bytes = weights + stages * tile.columns * ROW_BYTES
    starts = max(tile.deep * team_bytes, 4 * (tile.deep - 1) * tile.rows * tile.columns)
    places = starts + 4 * layer.runs * staged_rows
    column_values = places + 8 * tile.rows
    size = column_values + 4 * layer.column_values * tile.columns
    return Layout(inputs, staged_rows, weights, team_bytes, starts, places, column_values, size)


class Choice(NamedTuple):
    tile: Tile
    shares_tiles: bool
    layout: Layout
    resident: int  # blocks on one processor


def _suits(tile: Tile, layer: Layer) -> bool:
    """A unit's tile spans every channel, in one team."""
    if layer.second_taps:
        return tile.columns == layer.columns and tile.deep == 1 and tile.rows >= 4 * layer.second_halo
    return tile.columns <= round_up(layer.columns, 32)


@lru_cache(maxsize=4096)
def choices(layer: Layer, shared_rows: int, chip: Chip) -> tuple[Choice, ...]:
    registers, found = dict(layer.registers), []
    for tile in TILES if chip.has_async_copies else _TILES_OF_SM_75:
        if tile.part in registers and _suits(tile, layer):
            layout, most = lay_out(tile, layer, shared_rows), 2**16 // (32 * tile.warps * registers[tile.part])
            resident = sum(layout.size <= min(chip.room_for(1 + each), _MOST_SHARED_BYTES) for each in range(most))
            found += [Choice(tile, shared_rows > 0, layout, resident)] * (resident > 0)
    return (*(choices(layer, 0, chip) if shared_rows else ()), *found)


class Costs(NamedTuple):
    """In cycles, fitted to an H100 by benchmarks/cuda_tiles.py. They rank tiles; singly they mean little."""

    # What a block takes of its processor
    mma: float = 1.51
    matrix_load: float = 3.92
    loaded_byte: float = 0.0173
    warp_slab: float = 12.5
    warp: float = 216
    epilogue_instruction: float = 0.00931  # for each element of the tile
    signal: float = 0.0725  # likewise
    # What it takes if it has that to itself
    start: float = 2530
    slab: float = 337
    chunk: float = 305
    copy: float = 6.55  # of a thread's
    warp_mma: float = 3.27
    warp_instruction: float = 0.797
    warp_octet: float = 202
    depth: float = 4.74  # for each sum that a thread fetches
    latency: float = 687  # of a slab, shared among those on their way


COSTS = Costs()


class Counts(NamedTuple):
    """What a block does. Each field is an array, with an entry for each choice."""

    rows: Any
    columns: Any
    warps: Any
    resident: Any
    shares_tiles: Any
    stages: Any
    warp_slabs: Any  # of all its warps
    slab_mmas: Any  # of one warp
    slab_matrix_loads: Any
    loaded_bytes: Any
    team_slabs: Any  # of the busiest
    team_chunks: Any
    warp_octets: Any
    fetched_sums: Any


def counts_of(options: Sequence[Choice], layer: Layer) -> Counts:
    def counted(tile: Tile, shares_tiles: bool, layout: Layout, resident: int) -> Counts:
        part, second = tile.part, layer.second_taps * layer.columns // 32
        slabs, team_chunks = (
            layer.runs * layer.chunks * layer.longest_run + second,
            layer.runs * ceil_div(layer.chunks, tile.deep),
        )
        return Counts(
            *(tile.rows - layer.second_halo, tile.columns, tile.warps, resident, shares_tiles, tile.stages),
            warp_slabs=slabs * tile.down * tile.across,
            slab_mmas=part.blocks * part.columns // 4 * (1 if layer.uses_tensor_cores else 8),
            slab_matrix_loads=2 * part.blocks + part.columns // 8,
            loaded_bytes=ROW_BYTES * (slabs * tile.columns + layer.runs * layer.chunks * layout.staged_rows),
            team_slabs=team_chunks * layer.longest_run + ceil_div(second, tile.deep),
            team_chunks=team_chunks,
            warp_octets=part.octets,
            fetched_sums=tile.deep * part.accumulators * (tile.deep > 1),
        )

    return Counts(*numpy.array([counted(*each) for each in options], dtype=float).T)


def cycles(of: Counts, layer: Layer, batch: Any, rows: Any, processors: int, costs: Costs = COSTS) -> Any:
    """The modelled time of the whole launch, for each choice."""
    row_tiles = numpy.where(of.shares_tiles, numpy.ceil(batch * rows / of.rows), batch * numpy.ceil(rows / of.rows))
    turns = numpy.ceil(row_tiles * numpy.ceil(layer.columns / of.columns) * layer.slices / processors)

    slab = costs.warp_slab + _overlapped(of.slab_mmas * costs.mma, of.slab_matrix_loads * costs.matrix_load)
    main_loop = _overlapped(of.warp_slabs * slab, of.loaded_bytes * costs.loaded_byte)
    per_element = layer.instructions * costs.epilogue_instruction + layer.signals * costs.signal
    busy = main_loop + of.warps * costs.warp + of.rows * of.columns * per_element

    alone = of.team_slabs * _overlapped(costs.slab + of.slab_mmas * costs.warp_mma, costs.latency / (of.stages - 1))
    alone += (
        of.team_chunks * costs.chunk + of.loaded_bytes / (512 * of.warps) * costs.copy + of.fetched_sums * costs.depth
    )
    alone += costs.start + of.warp_octets * (
        8 * layer.instructions * costs.warp_instruction + layer.signals * costs.warp_octet
    )
    return _overlapped(turns * busy, numpy.ceil(turns / of.resident) * alone)


def _overlapped(first: Any, second: Any) -> Any:
    """Two activities at once take as long as the slower, and more when they are close."""
    return (first**3 + second**3) ** (1 / 3)


@lru_cache(maxsize=1024)
def ladder(layer: Layer, chip: Chip) -> tuple[Tile, ...]:
    """A few tiles, of which one is near this layer's best at any length.

    A layer's first call compiles them side by side, so that no later length has to wait for a kernel.
    """
    lengths = numpy.geomspace(2, 2**19, 37)[:, None].astype(int)
    batches = [(rows, numpy.geomspace(4, 256, 7)[:, None].astype(int)) for rows in (2, 4, 32, 160)]
    can_share = layer.is_step and not layer.second_halo
    found = [
        _losses(layer, 0, 1, lengths, chip),
        *(_losses(layer, rows, it, rows, chip) for rows, it in batches * can_share),
    ]
    losses = {tile: numpy.concatenate([each[tile] for each in found]) for tile in found[0]}
    chosen: list[Tile] = []
    least: Any = numpy.inf
    while numpy.mean(least) > 1.025:
        chosen.append(min(losses, key=lambda tile: numpy.minimum(least, losses[tile]).mean()))
        least = numpy.minimum(least, losses[chosen[-1]])
    return tuple(chosen)


def _losses(layer: Layer, shared_rows: int, batch: Any, rows: Any, chip: Chip) -> dict[Tile, Any]:
    """Each tile's time over the best one's, at each of these sizes."""
    options = choices(layer, shared_rows, chip)
    times = cycles(counts_of(options, layer), layer, batch, rows, chip.processors)
    return {tile: times[:, [each.tile == tile for each in options]].min(1) / times.min(1) for tile, *_ in options}


def pick(layer: Layer, batch: int, rows: int, shared_rows: int, chip: Chip) -> Choice:
    options, counts = _on_the_ladder(layer, shared_rows, chip)
    return options[int(cycles(counts, layer, batch, rows, chip.processors).argmin())]


@lru_cache(maxsize=4096)
def _on_the_ladder(layer: Layer, shared_rows: int, chip: Chip) -> tuple[Sequence[Choice], Counts]:
    options = tuple(each for each in choices(layer, shared_rows, chip) if each.tile in ladder(layer, chip))
    return options, counts_of(options, layer)
