"""The part of a kernel's `Params` that follows the addresses, and is the same on every call."""

import struct
from collections.abc import Sequence
from itertools import chain

from snakefuse.backends.contraction import Contraction, View
from snakefuse.backends.cuda.launch import strides_and_constants
from snakefuse.backends.cuda.runs import MAX_RUNS
from snakefuse.backends.hopper.plan import TilePlan
from snakefuse.geometry import TapRun, ceil_div, round_up

_ALIGNMENT = 64


def fixed_arguments(work: Contraction, plan: TilePlan, outputs: Sequence[View], is_reversed: bool = False) -> bytes:
    """See kernels/params.cuh."""
    weight = View(work.weight.batch, 0, 0, work.weight.dtype)
    views = [work.x, weight, *work.operands, *outputs]
    memory, phases = plan.memory, work.polyphase
    integers = [
        *memory.inputs,
        *memory.weights,
        *memory.second_weight,
        memory.second_weight.end,
        *(work.input_rows, work.output_rows, work.channels, work.columns, round_up(work.columns, 32)),
        *(work.spec.groups, work.taps, ceil_div(work.channels, plan.variant.chunk)),
        *(work.phases, len(plan.runs[0]), phases.tap_step if work.taps > 1 else 1, memory.row_step, phases.input_step),
        *(plan.tile.teams, plan.tile.team_size, plan.tile.rows, work.batch, plan.items.bit_length() - 1),
        *(memory.box_rows, plan.copied_rows, memory.boxes, memory.taps_per_stage, memory.weights_stay),
        *(plan.weights_are_settled, plan.stages_together, is_reversed),
        *(plan.tile_count // plan.row_tiles, plan.column_tiles, plan.row_tiles),
    ]
    packed = strides_and_constants(views, work.constants) + struct.pack(f"={len(integers)}i", *integers)
    packed += b"".join(_run(run, work, plan) for run in chain.from_iterable(plan.runs)).ljust(16 * MAX_RUNS, b"\0")
    return packed + bytes(-(8 * (2 + len(views)) + len(packed)) % _ALIGNMENT)


def _run(run: TapRun, work: Contraction, plan: TilePlan) -> bytes:
    memory, chunks = plan.memory, ceil_div(work.channels, plan.variant.chunk)
    inputs = (run.length > 0) * (ceil_div(chunks, memory.taps_per_stage) if plan.variant.stacks_chunks else chunks)
    weights = inputs * ceil_div(run.length, memory.taps_per_stage)
    return struct.pack("=3i2H", *run, inputs % (2 * memory.inputs.stages), weights % (2 * memory.weights.stages))
