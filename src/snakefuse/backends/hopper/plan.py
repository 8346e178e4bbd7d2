"""From a problem to its tile, its shared memory and its grid. Needs no device."""

from functools import lru_cache
from typing import NamedTuple

from snakefuse.backends.contraction import Contraction
from snakefuse.backends.hopper import tiles
from snakefuse.backends.hopper.tiles import Layer, Tile
from snakefuse.backends.hopper.variant import Variant, variant_of
from snakefuse.geometry import Polyphase, TapRun, ceil_div, round_up

SHARED_BYTES = 227 * 1024
MAX_RUNS = 32
_MAX_HALO = 256
_MAX_BOX_ROWS = 256  # TMA's limit
_MAX_STAGES = 16
_BARRIER_BYTES = 1024  # keeps the rings aligned for the swizzle


class Ring(NamedTuple):
    """RingLayout in cuda/params.cuh."""

    offset: int
    stage_bytes: int
    barrier_offset: int
    stages: int

    @property
    def end(self) -> int:
        return self.offset + self.stages * self.stage_bytes


class Memory(NamedTuple):
    """Shared memory holds barriers, input stages, weight stages and hoisted column values, in that order."""

    inputs: Ring
    weights: Ring
    size: int
    boxes: int  # TMA copies in one input stage
    box_rows: int


class Plan(NamedTuple):
    variant: Variant
    tile: Tile
    ladder: tuple[Tile, ...]  # the tiles that this layer takes at any length
    memory: Memory
    runs: tuple[tuple[TapRun, ...], ...]  # equally many for each phase
    row_tiles: int
    column_tiles: int
    tile_count: int


def obstacle(work: Contraction, weight_is_snapshot: bool) -> str | None:
    """Why the kernel cannot do this work, or should not."""
    if work.is_depthwise:
        return f"a group has {work.channels} input channel(s), too few for tensor cores"
    if work.is_narrow:
        return f"a group has {work.columns} output channel(s), too few for tensor cores"
    runs = _short_runs(work.polyphase)
    if len(runs) * len(runs[0]) > MAX_RUNS:
        return f"its stride and kernel width need more than {MAX_RUNS} input tiles for each chunk of channels"
    reach = max(work.input_rows, work.output_rows) + work.spec.left + work.spec.span(work.taps) + 1024 * work.spec.stride
    most_tiles = work.batch * work.spec.groups * work.phases * ceil_div(work.rows_per_phase, 64) * ceil_div(work.columns, 32)
    if max(reach, most_tiles, work.spec.groups * max(work.columns, work.channels)) >= 2**30:
        return "it counts samples, channels and tiles only up to 2³⁰"
    variant = variant_of(work, weight_is_snapshot)
    if not _candidates(variant, _layer(work, variant)):
        return "its prologue or epilogue holds more values than fit in registers"
    return None


def make_plan(work: Contraction, weight_is_snapshot: bool, processors: int) -> Plan:
    variant = variant_of(work, weight_is_snapshot)
    layer = _layer(work, variant)
    ladder = tiles.ladder(_candidates(variant, layer), layer, processors)
    tile = tiles.pick(ladder, layer, work.batch, work.rows_per_phase, processors)
    memory = _lay_out(variant, tile, layer)
    assert memory is not None
    row_tiles, column_tiles = ceil_div(work.rows_per_phase, tile.rows), ceil_div(work.columns, tile.columns)
    tile_count = work.batch * row_tiles * column_tiles * layer.slices
    return Plan(variant, tile, ladder, memory, _short_runs(work.polyphase), row_tiles, column_tiles, tile_count)


def fits_registers(variant: Variant, tile: Tile) -> bool:
    shares = tile.registers(variant.gather is not None)
    if shares is None:
        return False
    consumer, producer = shares
    gathering = variant.prologue.registers + 2 * variant.gather.registers if variant.gather else 0
    return tile.accumulators + variant.epilogue.registers <= consumer and gathering <= producer + 16


@lru_cache(maxsize=1024)
def _candidates(variant: Variant, layer: Layer) -> tuple[Tile, ...]:
    return tuple(tile for tile in tiles.TILES if fits_registers(variant, tile) and _lay_out(variant, tile, layer))


@lru_cache(maxsize=1024)
def _short_runs(phases: Polyphase) -> tuple[tuple[TapRun, ...], ...]:
    """Cut runs until their halos fit in a stage, and pad every phase to equally many with empty ones."""
    most = _MAX_HALO // phases.row_step + 1
    cut = [
        [
            TapRun(
                run.first_tap + start * phases.tap_step,
                min(most, run.count - start),
                run.offset + start * phases.row_step * phases.input_step,
            )
            for run in runs
            for start in range(0, run.count, most)
        ]
        for runs in phases.phases
    ]
    longest = max(map(len, cut))
    return tuple((*runs, *[TapRun(0, 0, 0)] * (longest - len(runs))) for runs in cut)


def _layer(work: Contraction, variant: Variant) -> Layer:
    runs = _short_runs(work.polyphase)
    return Layer(
        columns=work.columns,
        slices=work.spec.groups * work.phases,
        channels=round_up(work.channels, variant.chunk),
        taps=work.taps / work.phases,
        input_loads=len(runs[0]),
        halo=(max(run.count for phase in runs for run in phase) - 1) * work.polyphase.row_step,
        epilogue_instructions=variant.epilogue.instructions,
    )


def _lay_out(variant: Variant, tile: Tile, layer: Layer) -> Memory | None:
    """Share the memory so that both rings run equally far ahead. None if either would have under two stages."""
    boxes = ceil_div(tile.rows + layer.halo, _MAX_BOX_ROWS)
    box_rows = round_up(ceil_div(tile.rows + layer.halo, boxes), 8)
    input_bytes = round_up(boxes * box_rows * 2 * variant.chunk, 1024)
    weight_bytes = tile.columns * 2 * variant.chunk
    column_bytes = 4 * len(variant.epilogue.column_values) * tile.columns * tile.warpgroups
    free = SHARED_BYTES - _BARRIER_BYTES - column_bytes - 2 * (input_bytes + weight_bytes)
    if free < 0:
        return None

    taps_per_input = layer.taps / layer.input_loads
    input_stages = weight_stages = 2
    while True:
        can_grow_inputs = input_stages < _MAX_STAGES and input_bytes <= free
        can_grow_weights = weight_stages < _MAX_STAGES and weight_bytes <= free
        if can_grow_weights and (not can_grow_inputs or weight_stages - 1 <= (input_stages - 1) * taps_per_input):
            weight_stages, free = weight_stages + 1, free - weight_bytes
        elif can_grow_inputs:
            input_stages, free = input_stages + 1, free - input_bytes
        else:
            break
    inputs = Ring(_BARRIER_BYTES, input_bytes, 0, input_stages)
    weights = Ring(inputs.end, weight_bytes, _BARRIER_BYTES // 2, weight_stages)
    return Memory(inputs, weights, weights.end + column_bytes, boxes, box_rows)
