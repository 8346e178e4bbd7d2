"""How a block's shared memory is divided."""

from typing import NamedTuple

from snakefuse.backends.hopper.tiles import Layer, Tile
from snakefuse.backends.hopper.variant import Variant
from snakefuse.geometry import ceil_div, round_up

SHARED_BYTES = 227 * 1024
_MAX_BOX_ROWS = 256  # TMA's limit
_MAX_STAGES = 16
_RING_BARRIER_BYTES = 16 * _MAX_STAGES
_BARRIER_BYTES = 1024  # keeps the rings aligned for the swizzle
# Moving on to the next stage costs a warpgroup about 100 cycles, so a stage should hold much more work than that.
# Past 48 KB there are too few stages to cover L2's latency.
_STAGE_CYCLES = 2400
_STAGE_BYTES = 48 * 1024


class Ring(NamedTuple):
    """RingLayout in kernels/params.cuh."""

    offset: int
    stage_bytes: int
    barrier_offset: int
    stages: int

    @property
    def end(self) -> int:
        return self.offset + self.stages * self.stage_bytes


class Memory(NamedTuple):
    """Barriers, input stages, weight stages, a unit's second weight and hoisted column values, in that order."""

    inputs: Ring
    weights: Ring
    second_weight: Ring
    weights_stay: bool  # their ring holds exactly one tile's, which are every tile's
    size: int
    boxes: int  # TMA copies for one chunk of the input
    box_rows: int
    taps_per_stage: int  # or stacked chunks
    row_step: int  # from one tap to the next


class _Stages(NamedTuple):
    taps: int  # in a stage of weights
    inputs: int
    weights: int


def lay_out(variant: Variant, tile: Tile, layer: Layer) -> Memory | None:
    """None if a ring would have fewer than two stages."""
    boxes = ceil_div(tile.rows + layer.halo, _MAX_BOX_ROWS)
    box_rows = round_up(ceil_div(tile.rows + layer.halo, boxes), max(8, layer.items))
    chunk_bytes = round_up(boxes * box_rows * 2 * variant.chunk, 1024)
    tap_bytes = tile.columns * 2 * variant.chunk
    second_bytes = ceil_div(layer.second_channels, variant.chunk) * tap_bytes
    column_bytes = 4 * variant.column_values * round_up(tile.columns, 128) * tile.warpgroups
    room = SHARED_BYTES - _BARRIER_BYTES - second_bytes - column_bytes

    staying = _staying_stages(tile, layer, room, chunk_bytes, tap_bytes)
    stages = staying or _streamed_stages(variant, tile, layer, room, chunk_bytes, tap_bytes)
    if stages is None:
        return None
    chunks_per_stage = stages.taps if variant.stacks_chunks else 1
    inputs = Ring(_BARRIER_BYTES, chunks_per_stage * chunk_bytes, 0, stages.inputs)
    weights = Ring(inputs.end, stages.taps * tap_bytes, _RING_BARRIER_BYTES, stages.weights)
    second = Ring(weights.end, second_bytes, 2 * _RING_BARRIER_BYTES, 1)
    row_step = boxes * box_rows if variant.stacks_chunks else layer.row_step
    return Memory(
        inputs, weights, second, bool(staying), second.end + column_bytes, boxes, box_rows, stages.taps, row_step
    )


def _staying_stages(tile: Tile, layer: Layer, room: int, chunk_bytes: int, tap_bytes: int) -> _Stages | None:
    """A narrow tile's multiplies take nearly all of shared memory's bandwidth, and fresh weights would take more."""
    if layer.longest_run == 1 or layer.runs * layer.slices > 1 or layer.columns > tile.columns:
        return None
    taps = layer.longest_run if layer.chunks > 1 else ceil_div(layer.longest_run, 2)
    weights = layer.chunks * ceil_div(layer.longest_run, taps)
    inputs = min(_MAX_STAGES, (room - weights * taps * tap_bytes) // chunk_bytes)
    return _Stages(taps, inputs, weights) if inputs >= 3 and weights <= _MAX_STAGES else None


def _streamed_stages(
    variant: Variant, tile: Tile, layer: Layer, room: int, chunk_bytes: int, tap_bytes: int
) -> _Stages | None:
    stacks_chunks = variant.stacks_chunks
    steps = layer.chunks if stacks_chunks else layer.longest_run
    step_bytes = tap_bytes + stacks_chunks * chunk_bytes
    step_cycles = tile.rows * variant.chunk * tile.columns // 2048
    spare = room if stacks_chunks else room - 2 * chunk_bytes
    most = max(1, min(_STAGE_CYCLES // step_cycles, min(_STAGE_BYTES, spare // 3) // step_bytes))
    taps = ceil_div(steps, ceil_div(steps, most))  # evened out
    if stacks_chunks:
        counts = _stage_counts(room, taps * chunk_bytes, taps * tap_bytes, 1)
    else:
        counts = _stage_counts(room, chunk_bytes, taps * tap_bytes, ceil_div(steps, taps))
    return counts and _Stages(taps, *counts)


def _stage_counts(room: int, input_bytes: int, weight_bytes: int, weights_per_input: int) -> tuple[int, int] | None:
    """Fill the room so that both rings run equally far ahead."""
    inputs = weights = 2
    room -= 2 * (input_bytes + weight_bytes)
    while room >= 0:
        can_grow_inputs = inputs < _MAX_STAGES and input_bytes <= room
        can_grow_weights = weights < _MAX_STAGES and weight_bytes <= room
        if can_grow_weights and (not can_grow_inputs or weights - 1 < (inputs - 1) * weights_per_input):
            weights, room = weights + 1, room - weight_bytes
        elif can_grow_inputs:
            inputs, room = inputs + 1, room - input_bytes
        else:
            return inputs, weights
    return None
