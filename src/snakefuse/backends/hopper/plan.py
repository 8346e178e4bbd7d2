"""From a problem to its tile, its shared memory and its grid. Needs no device."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from snakefuse.backends.contraction import Contraction
from snakefuse.backends.cuda.runs import MAX_RUNS, short_runs
from snakefuse.backends.hopper import tiles
from snakefuse.backends.hopper.memory import Memory, lay_out
from snakefuse.backends.hopper.registers import register_split
from snakefuse.backends.hopper.tiles import Layer, Part, Tile
from snakefuse.backends.hopper.variant import Variant, variant_of
from snakefuse.geometry import TapRun, ceil_div, round_up

_MAX_HALO = 256
_MOST_SHARING = 256  # TMA's limit


class TilePlan(NamedTuple):
    variant: Variant
    tile: Tile
    items: int  # that share it
    ladder: tuple[Part, ...]  # the kernels that this layer takes at any length
    memory: Memory
    copied_rows: int  # of a box
    runs: tuple[tuple[TapRun, ...], ...]  # equally many for each phase
    row_tiles: int
    column_tiles: int
    tile_count: int
    stages_together: int
    weights_are_settled: bool  # see cuda.packing.settled

    @property
    def threads(self) -> int:
        return 128 * (self.tile.warpgroups + self.variant.producer_warpgroups)

    @property
    def cluster(self) -> int:
        """A matmul is bound by L2. Two blocks of a cluster are neighbours on the chip, and their reads of the same
        input are merged on the way: up to 8% faster, with no multicast. Clusters of four would leave SMs idle."""
        return 2 if self.variant.stacks_chunks and self.column_tiles % 2 == 0 else 1


def obstacle(work: Contraction) -> str | None:
    """Why the kernel cannot do this work, or should not."""
    if work.is_depthwise:
        return f"a group has {work.channels} input channel(s), too few for tensor cores"
    # A ragged input is laid out for TMA, and then even one column of 32 is faster than a kernel without tensor cores.
    if work.is_narrow and not (work.is_ragged and work.spec.groups == 1):
        return f"a group has {work.columns} output channel(s), too few for tensor cores"
    runs, spec = short_runs(work.polyphase, _MAX_HALO), work.spec
    if len(runs) * len(runs[0]) > MAX_RUNS:
        return f"its stride and kernel width need more than {MAX_RUNS} input tiles for each chunk of channels"
    reach = max(work.input_rows, work.output_rows) + spec.left + spec.span(work.taps) + 1024 * spec.stride
    bands = spec.groups * ceil_div(work.columns, 32)
    most_tiles = work.batch * work.phases * ceil_div(work.rows_per_phase, 64) * bands
    weight_octets = (work.batch if work.weight.batch else 1) * bands * work.taps * 4 * round_up(work.channels, 64)
    if max(reach, most_tiles, weight_octets) >= 2**30:
        return "it counts samples, tiles and weights only up to 2³⁰"
    return None


def is_mostly_empty(work: Contraction) -> bool:
    """Whether its items are short, and can share only the tiles of `cuda`."""
    return work.has_short_items and work.are_items_alike and not variant_of(work, True).shares_tiles


def make_plan(work: Contraction, weight_is_snapshot: bool, processors: int) -> TilePlan:
    variant = variant_of(work, weight_is_snapshot)
    layer = layer_of(work, variant)
    ladder = tiles.ladder(candidates(variant, layer), layer, processors)
    if variant.shares_tiles:
        tile, layer = _pick_shared(variant, ladder, layer, work.batch, work.used_rows_per_phase, processors)
    else:
        tile = tiles.pick(ladder, layer, work.batch, work.rows_per_phase, processors)
    memory = lay_out(variant, tile, layer)
    assert memory is not None
    row_tiles, column_tiles = (
        ceil_div(work.rows_per_phase * layer.items, tile.rows),
        ceil_div(work.columns, tile.columns),
    )
    tile_count = ceil_div(work.batch, layer.items) * row_tiles * column_tiles * layer.slices
    parts = tuple(dict.fromkeys(each.part for each in ladder))
    runs = short_runs(work.polyphase, _MAX_HALO)
    together = _stages_together(variant, tile, layer, memory, runs)
    # TMA fills in zeros more slowly than it copies. Rows that no result needs may as well stay stale.
    needed = work.used_rows_per_phase * layer.items + layer.halo
    copied_rows = min(memory.box_rows, needed) if memory.boxes == 1 else memory.box_rows
    grid = row_tiles, column_tiles, tile_count
    return TilePlan(variant, tile, layer.items, parts, memory, copied_rows, runs, *grid, together, weight_is_snapshot)


def _pick_shared(
    variant: Variant, ladder: Sequence[Tile], layer: Layer, batch: int, rows: int, processors: int
) -> tuple[Tile, Layer]:
    """Items that share tiles are like one item, so many times as long and as dilated."""
    counts = (1 << shift for shift in range((min(batch, _MOST_SHARING) - 1).bit_length() + 1))
    layers = (layer._replace(items=each, row_step=layer.row_step * each) for each in counts)
    options = [
        (tile, it) for it in layers for tile in candidates(variant, it) if tile in ladder and tile.rows % it.items == 0
    ]

    def cycles(option: tuple[Tile, Layer]) -> float:
        tile, shared = option
        return float(tiles.cycles(tile, shared, ceil_div(batch, shared.items), rows * shared.items, processors))

    return min(options, key=cycles)


@lru_cache(maxsize=1024)
def candidates(variant: Variant, layer: Layer) -> tuple[Tile, ...]:
    parts = [part for part in tiles.PARTS if part.columns == layer.columns or not variant.is_unit]
    splits = {part: register_split(variant, part) for part in parts}
    return tuple(
        tile
        for tile in tiles.TILES
        if (split := splits.get(tile.part)) and tile.warpgroups <= split.warpgroups and lay_out(variant, tile, layer)
    )


def layer_of(work: Contraction, variant: Variant) -> Layer:
    runs = short_runs(work.polyphase, _MAX_HALO)
    return Layer(
        columns=work.columns,
        slices=work.spec.groups * work.phases,
        channels=round_up(work.channels, variant.chunk),
        chunks=ceil_div(work.channels, variant.chunk),
        taps=work.taps / work.phases,
        runs=len(runs[0]),
        longest_run=max(run.length for phase in runs for run in phase),
        row_step=work.polyphase.row_step,
        epilogue_instructions=variant.epilogue.instructions + work.is_unit * variant.prologue.instructions,
        epilogue_loads=sum(access.registers > 0 for access in variant.epilogue.operands),
        gather_instructions=variant.prologue.instructions if variant.gather else 0,
        second_channels=work.is_unit * work.columns,
        outputs=len(work.outputs),
    )


def _stages_together(
    variant: Variant, tile: Tile, layer: Layer, memory: Memory, runs: Sequence[Sequence[TapRun]]
) -> int:
    """After so many of a tile's stages a team's warpgroups go on one at a time, or with -1 never.

    One that waits holds the stage before, so the rest must fit in the rings beside that. And a ring must hold no more
    than one tile, or the first warpgroup could signal twice before the second has listened.
    """
    if tile.teams > 1 or variant.stacks_chunks or layer.runs > 1 or len({phase[0].length for phase in runs}) > 1:
        return -1
    per_chunk = ceil_div(layer.longest_run, memory.taps_per_stage)
    in_turn = min(memory.weights.stages - 1, (memory.inputs.stages - 1) * per_chunk)
    stages = layer.chunks * per_chunk
    return stages - in_turn if in_turn > 0 and stages >= memory.weights.stages else -1
