"""What a chain has compiled in, and the headers that say so to kernels/chain.cu. No length is part of it."""

from functools import lru_cache
from typing import NamedTuple

import torch

from snakefuse.backends.cuda.launch import view_of
from snakefuse.backends.cuda.programs import Access, FusedProgram, Reader, full_access, fuse
from snakefuse.backends.cuda.source import Source, aliases, block, constants, counts, members, source_of, write_outputs
from snakefuse.backends.hopper.chain.operator import Chain
from snakefuse.backends.hopper.chain.tiles import REGISTERS, Layers
from snakefuse.backends.hopper.source import wgmma
from snakefuse.geometry import ceil_div, round_up
from snakefuse.ir.problem import Problem

_MOMENT_INSTRUCTIONS, _MOMENT_REGISTERS = 6, 28
_LOOP_REGISTERS = 8


class Variant(NamedTuple):
    dtype: torch.dtype
    x: Access
    activation: FusedProgram
    between: FusedProgram
    epilogue: FusedProgram
    is_pair: bool
    measured: int | None


def variant_of(op: Chain, problem: Problem) -> Variant:
    channels, operands = problem.shape[1], [*map(view_of, problem.operands)]
    epilogue = op.epilogue.after_bias() if op.has_bias else op.epilogue
    split, last = op.prologue.operand_count, op.prologue.operand_count + op.between.operand_count
    outputs = tuple(full_access(view_of(each), channels) for each in problem.outputs[: len(epilogue.outputs)])
    return Variant(
        problem.weights[0].dtype,
        full_access(view_of(problem.x), channels),
        fuse(op.prologue, operands[:split], channels, ()),
        fuse(op.between, operands[split:last], channels, ()),
        fuse(epilogue, operands[last:], channels, outputs),
        op.second is not None,
        op.measured,
    )


def layers_of(op: Chain, problem: Problem, variant: Variant) -> Layers:
    activation, between, epilogue = variant.activation, variant.between, variant.epilogue
    taps = problem.weights[0].shape[2], problem.weights[1].shape[2] if op.second else 0
    is_measured = op.measured is not None
    signals = [variant.x, *epilogue.operands, *filter(None, epilogue.outputs)]
    finishing = (
        epilogue.registers + _fewest_ahead(epilogue) * epilogue.operand_registers + is_measured * _MOMENT_REGISTERS
    )
    return Layers(
        channels=problem.shape[1],
        is_grouped=op.spec.groups > 1,
        taps=taps,
        halos=(op.spec.span(taps[0]) - 1, op.second.span(taps[1]) - 1 if op.second else 0),
        phases=0 if taps[1] > 1 else op.spec.dilation,
        instructions=(
            activation.instructions,
            between.instructions + epilogue.instructions + is_measured * _MOMENT_INSTRUCTIONS,
        ),
        bytes=sum(each.dtype.itemsize for each in signals if each.reader is not Reader.COLUMN_VALUE),
        column_values=sum(len(each.column_values) for each in (activation, between, epilogue)),
        registers=max(between.registers, finishing) + _LOOP_REGISTERS,
        has_many_operands=sum(each.registers > 0 for each in epilogue.operands) > 1,
    )


def _gains_ground(epilogue: FusedProgram) -> bool:
    """See TileEpilogue. With more than a skip to load, that would spill."""
    return epilogue.operand_registers <= 4


def _fewest_ahead(epilogue: FusedProgram) -> int:
    return 1 if _gains_ground(epilogue) else 2


def chain_source(variant: Variant, layers: Layers, blocks: int, weights_stay: bool) -> Source:
    warpgroups, columns, epilogue = layers.most_warpgroups(blocks), layers.columns, variant.epilogue
    spare = REGISTERS[warpgroups] - blocks * columns // 2 - layers.registers
    thirds = 2 if variant.measured is None else 1  # of those, that may hold operands without a spill
    ahead = _fewest_ahead(epilogue) + max(0, spare) * thirds // 3 // max(4, epilogue.operand_registers)
    # The input is loaded in as few turns as the registers allow. A longer halo than usual takes more.
    room = REGISTERS[warpgroups] - variant.activation.registers - _LOOP_REGISTERS - 8
    groups, most = 2 * blocks + (1 if layers.phases else 2), max(1, room // (columns // 32 * variant.x.registers))
    config = constants(
        kChannels=layers.channels,
        kColumns=columns,
        kBlocks=blocks,
        kHoistedColumns=round_up(columns, 128),
        kStageBands=layers.stage_bands,
        kUsualGroups=groups,
        kGroupsInFlight=ceil_div(groups, ceil_div(groups, most)),
        kMayHavePhases=layers.phases > 0,
        kWeightsStay=weights_stay,
        kMaxWarpgroups=warpgroups,
        kIsGrouped=layers.is_grouped,
        kIsPair=variant.is_pair,
        kIsRagged=True,
        kPrefetchesOperands=not variant.is_pair or epilogue.operand_registers > variant.x.registers,  # a skip is there
        kMeasured=-1 if variant.measured is None else variant.measured,
    )
    return _source(variant, tuple(config), layers.channels, min(ahead, blocks * columns // 16))


@lru_cache(maxsize=1024)
def _source(variant: Variant, config: tuple[str, ...], channels: int, ahead: int) -> Source:
    activation, between, epilogue = variant.activation, variant.between, variant.epilogue
    slot, constant = 2 + len(activation.operands), len(activation.program.constants)
    last_slot, last_constant = slot + len(between.operands), constant + len(between.program.constants)
    programs = [
        *aliases(Element=variant.dtype, Input=variant.x.dtype),
        *block("struct Activation", *members(activation, 2, 0), end=";"),
        *block("struct Between", *members(between, slot, constant), end=";"),
        *block(
            "struct Epilogue",
            *constants(
                kOutputs=len(epilogue.outputs),
                kIsUnrolled=True,
                kAhead=ahead,
                kGainsGround=_gains_ground(epilogue),
            ),
            *members(epilogue, last_slot, last_constant),
            *write_outputs(epilogue, last_slot + len(epilogue.operands), "sum_down"),
            end=";",
        ),
        *(line for width in sorted({32, round_up(channels, 32)}) for line in wgmma(variant.dtype, width)),
    ]
    # Moments are two more outputs, and their shares.
    sizes = counts(activation, between, epilogue, others=2 if variant.measured is None else 5, pitch=channels)
    return source_of("chain", [*config, *sizes], programs)._replace(backend="hopper")
