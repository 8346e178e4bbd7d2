"""Prints the headers that specialise kernels/conv.cu."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from snakefuse.backends.cuda.programs import Access, Reader
from snakefuse.backends.cuda.runs import MAX_RUNS
from snakefuse.backends.cuda.source import Source, block, constants, conv_programs, counts, source_of
from snakefuse.backends.hopper.registers import octets_ahead, register_split, slab_columns
from snakefuse.backends.hopper.tiles import Part
from snakefuse.backends.hopper.variant import Variant, Weights
from snakefuse.geometry import round_up


@lru_cache(maxsize=1024)
def conv_source(variant: Variant, part: Part) -> Source:
    reader = variant.gather or Access(Reader.ALIGNED, variant.dtype)
    programs = conv_programs(
        reader,
        variant.padding_mode,
        variant.prologue,
        variant.epilogue,
        octets_ahead(variant, part),
        variant.sums_over_rows,
    )
    programs += wgmma(variant.dtype, part.columns, transposes_weight=variant.weights is Weights.BY_CHANNEL)
    programs += wgmma(variant.dtype, slab_columns(variant, part), has_rows_in_registers=True)  # a unit's second product
    return source_of("conv", _config(variant, part), programs)._replace(backend="hopper")


def _config(variant: Variant, part: Part) -> list[str]:
    registers = register_split(variant, part)
    assert registers is not None
    return [
        "enum class Weights { kPacked, kByColumn, kByChannel };",
        f"constexpr Weights kWeights = Weights::{variant.weights.value};",
        *constants(
            kColumns=part.columns,
            kBlocks=part.blocks,
            kHoistedColumns=round_up(part.columns, 128),
            kChunk=variant.chunk,
            kUsedChannels=variant.used_channels,
            kWeightBox=variant.weight_box(part.columns),
            kMaxWarpgroups=registers.warpgroups,
            kConsumerRegisters=registers.consumer,
            kProducerRegisters=registers.producer,
            kGathersInput=variant.gather is not None,
            kStacksChunks=variant.stacks_chunks,
            kSumsOverRows=variant.sums_over_rows,
            kIsRagged=variant.is_ragged,
            kSharesTiles=variant.shares_tiles,
            kIsUnit=variant.is_unit,
            kSlabColumns=slab_columns(variant, part),
            kMaxRuns=MAX_RUNS,
        ),
        *counts(variant.prologue, variant.epilogue),
    ]


def wgmma(
    dtype: torch.dtype, columns: int, transposes_weight: bool = False, has_rows_in_registers: bool = False
) -> list[str]:
    count, element = columns // 2, "f16" if dtype == torch.float16 else "bf16"
    if has_rows_in_registers:
        parameter, rows, transposes = "const u32 (&a)[4]", [f'"r"(a[{index}])' for index in range(4)], "0"
    else:
        parameter, rows, transposes = "u64 a", ['"l"(a)'], f"0, {int(transposes_weight)}"
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{element}.{element}"
    *places, b = (f"%{index}" for index in range(count + len(rows) + 1))
    d, a = _vector(places[:count]), _vector(places[count:])
    bindings = ", ".join(f'"+f"(d[{index}])' for index in range(count))
    return block(
        f"inline void wgmma(float (&d)[{count}], {parameter}, u64 b)",
        f'asm volatile("{instruction} {d}, {a}, {b}, 1, 1, 1, {transposes};"',
        f'             : {bindings} : {", ".join(rows)}, "l"(b));',
    )


def _vector(places: Sequence[str]) -> str:
    return places[0] if len(places) == 1 else f"{{{', '.join(places)}}}"
