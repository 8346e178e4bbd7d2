"""The convolution's tile shapes, how each divides shared memory, and the heuristic that picks one.

All is a pure function of the layer, the card's shared memory and its number of processors: nothing is timed.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy

from snakefuse.backends.cuda.gpu import Chip
from snakefuse.geometry import ceil_div, round_up

ROW_BYTES = 64  # of a chunk of channels
_MOST_SHARED_BYTES = 113 * 1024  # so that on Hopper the next kernel can start beside a block


class Part(NamedTuple):
    """What one warp computes: `blocks` blocks of 16 rows, by `columns`. Each part is a kernel of its own."""

    columns: int
    blocks: int

    @property
    def accumulators(self) -> int:
        return self.blocks * self.columns // 2

    @property
    def octets(self) -> int:
        """A thread's, each eight adjacent columns of one row."""
        return self.accumulators // 8


class Tile(NamedTuple):
    """Its warps lie so many down its rows, across its columns and deep along its sum."""

    part: Part
    down: int
    across: int
    deep: int
    resident: int  # blocks on one processor, among which its shared memory is divided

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
        return f"{self.rows}x{self.columns} from {self.down}x{self.across}x{self.deep} warps, {self.resident} resident"


PARTS = (Part(32, 1), Part(32, 2), Part(32, 4), Part(64, 2), Part(64, 4), Part(96, 2), Part(96, 3))
TILES = tuple(
    Tile(part, down, across, warps // (down * across), resident)
    for part in PARTS
    for warps in (4, 8)
    for down in (1, 2, 4, 8)
    for across in (1, 2)
    for resident in (1, 2, 3, 4)
    if down * across <= warps and resident * warps <= 16
)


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
    is_unit: bool
    uses_tensor_cores: bool
    registers: tuple[tuple[Part, int], ...]  # of a thread, for each part that it can take


class Layout(NamedTuple):
    """Input stages, weight stages, and the tables of rows and columns, in that order. See kernels/tile.cuh."""

    chunks_per_stage: int
    taps_per_stage: int
    input_stages: int
    staged_rows: int
    chunk_bytes: int
    weights_offset: int
    weight_stage_bytes: int
    starts_offset: int
    places_offset: int
    column_values_offset: int
    size: int

    def stages(self, layer: Layer) -> int:
        return (
            layer.runs
            * ceil_div(layer.chunks, self.chunks_per_stage)
            * ceil_div(layer.longest_run, self.taps_per_stage)
        )


def lay_out(tile: Tile, layer: Layer, shared_rows: int, chip: Chip) -> Layout | None:
    """With the largest stages that fit, if any do. `shared_rows` are each item's if items share tiles, or else 0."""
    is_even = not shared_rows or tile.rows % shared_rows == 0 or shared_rows % tile.rows == 0
    items = ceil_div(tile.rows + (0 if is_even else shared_rows - 1), shared_rows or tile.rows)
    staged_rows = tile.rows + items * layer.halo
    chunk_bytes, slab_bytes = round_up(staged_rows, 8) * ROW_BYTES, tile.columns * ROW_BYTES
    starts_bytes, places_bytes = round_up(4 * layer.runs * staged_rows, 16), 8 * tile.rows
    tables = starts_bytes + places_bytes + 4 * layer.column_values * 2 * tile.part.columns
    room = min(chip.room_for(tile.resident), _MOST_SHARED_BYTES) - tables

    # What takes the stages' place once they are done with
    reused = 4 * (tile.deep - 1) * tile.rows * tile.columns
    reused = max(reused, layer.is_unit * 2 * tile.columns * (tile.rows + tile.columns))
    ahead = 2 if chip.has_async_copies else 0
    for chunks, taps in _stage_sizes(layer.chunks, layer.longest_run) if reused <= room else ():
        loads = layer.runs * ceil_div(layer.chunks, chunks)  # of the input
        input_stages = min(loads, 1 + ceil_div(ahead, ceil_div(layer.shortest_run, taps)))
        weight_stages = min(loads * ceil_div(layer.longest_run, taps), 1 + ahead)
        inputs, weight_stage = input_stages * chunks * chunk_bytes, chunks * taps * slab_bytes
        if (end := max(inputs + weight_stages * weight_stage, reused)) <= room:
            offsets = (end, end + starts_bytes, end + starts_bytes + places_bytes, end + tables)
            return Layout(chunks, taps, input_stages, staged_rows, chunk_bytes, inputs, weight_stage, *offsets)
    return None


@lru_cache(maxsize=1024)
def _stage_sizes(chunks: int, taps: int) -> list[tuple[int, int]]:
    """Chunks and taps, from the most. They divide the whole as evenly as can be."""

    def shares(whole: int) -> list[int]:
        return sorted({ceil_div(whole, parts) for parts in range(1, whole + 1)}, reverse=True)

    return [*((each, taps) for each in shares(chunks)), *((1, each) for each in shares(taps)[1:])]


class Choice(NamedTuple):
    tile: Tile
    shares_tiles: bool
    layout: Layout


@lru_cache(maxsize=4096)
def choices(layer: Layer, shared_rows: int, chip: Chip) -> tuple[Choice, ...]:
    def fitting() -> Iterator[Choice]:
        registers = dict(layer.registers)
        for tile in TILES:
            if 32 * tile.warps * tile.resident * registers.get(tile.part, 2**16) > 2**16:
                continue
            if tile.columns != layer.columns if layer.is_unit else tile.columns > round_up(layer.columns, 32):
                continue
            if layout := lay_out(tile, layer, shared_rows, chip):
                yield Choice(tile, shared_rows > 0, layout)

    return (*(choices(layer, 0, chip) if shared_rows else ()), *fitting())


class Costs(NamedTuple):
    """In cycles, fitted to an H100 by benchmarks/cuda_tiles.py. They rank tiles; singly they mean little."""

    # What a block takes of its processor
    mma: float = 1.7
    matrix_load: float = 4.0
    loaded_byte: float = 0.03
    epilogue_instruction: float = 0.01  # for each element of the tile
    signal: float = 0.1  # likewise
    # What it takes if it has that to itself
    start: float = 3000
    stage: float = 150
    copy: float = 15  # of a thread's
    slab: float = 50
    warp_mma: float = 7
    warp_instruction: float = 2
    warp_octet: float = 100
    depth: float = 3  # for each sum that a thread fetches
    latency: float = 800  # of a stage, shared among those on their way


COSTS = Costs()


class Counts(NamedTuple):
    """What a block does. Each field is an array, with an entry for each choice."""

    rows: Any
    blocks_across: Any
    resident: Any
    shares_tiles: Any
    mmas: Any
    matrix_loads: Any
    loaded_bytes: Any
    elements: Any
    stages: Any
    warp_slabs: Any
    warp_mmas: Any
    warp_octets: Any
    threads: Any
    fetched_sums: Any


@lru_cache(maxsize=4096)
def counts_of(options: tuple[Choice, ...], layer: Layer) -> Counts:
    def counted(tile: Tile, shares_tiles: bool, layout: Layout) -> Counts:
        part, stages = tile.part, layout.stages(layer)
        slabs = layer.runs * layer.chunks * layer.longest_run + layer.is_unit * layer.columns // 32
        warp_slabs = stages * ceil_div(ceil_div(slabs, stages), tile.deep)
        slab_mmas = part.blocks * part.columns // 4 * (1 if layer.uses_tensor_cores else 8)
        return Counts(
            *(tile.rows, ceil_div(layer.columns, tile.columns) * layer.slices, tile.resident, shares_tiles),
            mmas=slabs * slab_mmas * tile.down * tile.across,
            matrix_loads=slabs * (2 * part.blocks + part.columns // 8) * tile.down * tile.across,
            loaded_bytes=ROW_BYTES * (slabs * tile.columns + layer.runs * layer.chunks * layout.staged_rows),
            elements=tile.rows * tile.columns,
            stages=stages,
            warp_slabs=warp_slabs,
            warp_mmas=warp_slabs * slab_mmas,
            warp_octets=part.octets,
            threads=32 * tile.warps,
            fetched_sums=tile.deep * part.accumulators * (tile.deep > 1),
        )

    return Counts(*numpy.array([counted(*each) for each in options], dtype=float).T)


def cycles(of: Counts, layer: Layer, batch: int, rows: Any, processors: int, costs: Costs = COSTS) -> Any:
    """The modelled time of the whole launch, for each choice."""
    row_tiles = numpy.where(of.shares_tiles, numpy.ceil(batch * rows / of.rows), batch * numpy.ceil(rows / of.rows))
    turns = numpy.ceil(row_tiles * of.blocks_across / processors)

    main_loop = _overlapped(
        of.mmas * costs.mma, of.matrix_loads * costs.matrix_load, of.loaded_bytes * costs.loaded_byte
    )
    epilogue = of.elements * (layer.instructions * costs.epilogue_instruction + layer.signals * costs.signal)
    issuing = of.stages * costs.stage + of.loaded_bytes / (16 * of.threads) * costs.copy
    issuing = issuing + of.warp_slabs * costs.slab + of.warp_mmas * costs.warp_mma
    alone = costs.start + _overlapped(issuing, of.stages * costs.latency / 2) + of.fetched_sums * costs.depth
    alone = alone + of.warp_octets * (
        8 * layer.instructions * costs.warp_instruction + layer.signals * costs.warp_octet
    )
    return _overlapped(turns * _overlapped(main_loop, epilogue), numpy.ceil(turns / of.resident) * alone)


def _overlapped(*times: Any) -> Any:
    """Activities at once take as long as the slowest, and more when they are close."""
    return sum(each**3 for each in times) ** (1 / 3)


@lru_cache(maxsize=1024)
def ladder(layer: Layer, chip: Chip) -> tuple[Part, ...]:
    """A few parts, of which one is near this layer's best at any length.

    A layer's first call compiles them side by side, so that no later length has to wait for a kernel.
    """
    options, lengths = choices(layer, 0, chip), numpy.geomspace(2, 2**19, 73)[:, None].astype(int)
    times = cycles(counts_of(options, layer), layer, 1, lengths, chip.processors)
    parts = dict.fromkeys(each.tile.part for each in options)
    losses = {part: times[:, [each.tile.part == part for each in options]].min(1) / times.min(1) for part in parts}
    chosen: list[Part] = []
    least = numpy.full(len(lengths), numpy.inf)
    while least.max() > 1.1:
        chosen.append(min(parts, key=lambda part: numpy.minimum(least, losses[part]).mean()))
        least = numpy.minimum(least, losses[chosen[-1]])
    return tuple(chosen)


def pick(layer: Layer, batch: int, rows: int, may_share: bool, chip: Chip) -> Choice:
    options, counts = _on_the_ladder(layer, rows if may_share else 0, chip)
    return options[int(cycles(counts, layer, batch, rows, chip.processors).argmin())]


@lru_cache(maxsize=4096)
def _on_the_ladder(layer: Layer, shared_rows: int, chip: Chip) -> tuple[Sequence[Choice], Counts]:
    options = tuple(each for each in choices(layer, shared_rows, chip) if each.tile.part in ladder(layer, chip))
    return options, counts_of(options, layer)
