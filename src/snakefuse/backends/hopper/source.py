"""Prints the headers that specialise the kernels in cuda/: `config.h` and `programs.cuh`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from textwrap import indent
from typing import NamedTuple

import torch

from snakefuse.backends.contraction import HALVES, Contraction
from snakefuse.backends.cuda_language import CUDA, CUDA_FOR_HALVES
from snakefuse.backends.hopper.memory import SHARED_BYTES
from snakefuse.backends.hopper.plan import MAX_RUNS
from snakefuse.backends.hopper.registers import octets_ahead, register_split, slab_columns
from snakefuse.backends.hopper.tiles import Part
from snakefuse.backends.hopper.variant import Access, FusedProgram, Reader, Variant, Weights
from snakefuse.expr.program import Node
from snakefuse.expr.render import Language, name_of

_TYPES = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat",
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "i64",
}

_FIRST_OPERAND = 2  # in Params::data

# The hardware reduces an angle to within two ulps of it, and an angle that comes from a filter is no surer than that.
_AFTER_A_FILTER = replace(CUDA, primitives={**CUDA.primitives, "sin_squared": "square(__sinf({0}))"})


class Source(NamedTuple):
    """A file in cuda/, whose kernel has its name, and the text of the headers that it includes."""

    kernel: str
    config: str
    programs: str = ""
    shared_bytes: int = 0  # the most that a launch may ask for


@lru_cache(maxsize=1024)
def conv_source(variant: Variant, part: Part) -> Source:
    return Source("conv", _config(variant, part), _programs(variant, part), SHARED_BYTES)


def pack_source(work: Contraction, chunk: int) -> Source:
    types = f"using Source = {_TYPES[work.weight.dtype]};\nusing Element = {_TYPES[work.x.dtype]};\n"
    return Source("pack", f"{types}constexpr int kChunk = {chunk};\n")


@lru_cache(maxsize=1024)
def antialias_source(activation: FusedProgram, dtype: torch.dtype, blocks_per_processor: int) -> Source:
    config = _constants(
        kTensors=2 + len(activation.operands),
        kConstants=len(activation.program.constants),
        kBlocksPerProcessor=blocks_per_processor,
    )
    programs = [*_preamble(dtype), *_block("struct Activation", *_members(activation, 1, 0, _AFTER_A_FILTER), end=";")]
    return Source("antialias", "\n".join(["#pragma once", *config, ""]), "\n".join([*programs, ""]))


def transpose_source(dtype: torch.dtype) -> Source:
    word = {1: "unsigned char", 2: "u16", 4: "u32", 8: "u64"}[dtype.itemsize]
    return Source("transpose", f"using Word = {word};\n")


def _config(variant: Variant, part: Part) -> str:
    prologue, epilogue = variant.prologue, variant.epilogue
    registers = register_split(variant, part)
    assert registers is not None
    constants = _constants(
        kColumns=part.columns,
        kBlocks=part.blocks,
        kChunk=variant.chunk,
        kWeightBox=variant.weight_box(part.columns),
        kMaxWarpgroups=registers.warpgroups,
        kConsumerRegisters=registers.consumer,
        kProducerRegisters=registers.producer,
        kGathersInput=variant.gather is not None,
        kStacksChunks=variant.stacks_chunks,
        kSumsOverRows=variant.sums_over_rows,
        kIsRagged=variant.is_ragged,
        kIsUnit=variant.is_unit,
        kSlabColumns=slab_columns(variant, part),
        kTensors=_FIRST_OPERAND + len(prologue.operands) + len(epilogue.operands) + len(epilogue.outputs),
        kConstants=len(prologue.program.constants) + len(epilogue.program.constants),
        kMaxRuns=MAX_RUNS,
    )
    return "\n".join(
        [
            "#pragma once",
            "enum class Weights { kPacked, kByColumn, kByChannel };",
            "enum class Padding { kZeros, kReflect, kReplicate, kCircular };",
            f"constexpr Weights kWeights = Weights::{variant.weights.value};",
            f"constexpr Padding kPadding = Padding::{_PADDINGS[variant.padding_mode]};",
            *constants,
            "",
        ]
    )


_PADDINGS = {"zeros": "kZeros", "reflect": "kReflect", "replicate": "kReplicate", "circular": "kCircular"}


def _constants(**values: int) -> list[str]:
    return [f"static constexpr {type(value).__name__} {name} = {str(value).lower()};" for name, value in values.items()]


def _programs(variant: Variant, part: Part) -> str:
    prologue, epilogue = variant.prologue, variant.epilogue
    reader = variant.gather or Access(Reader.ALIGNED, variant.dtype)
    # The gathering warps hold the samples themselves as well as the operands.
    gather_depth = (
        max(1, min(4, 32 // (reader.registers + 2 * prologue.operand_registers))) if prologue.is_unrolled else 1
    )
    first_operand = _FIRST_OPERAND + len(prologue.operands)
    lines = [
        *_preamble(variant.dtype),
        f"using InputReader = {_type(reader)};",
        *_wgmmas(variant, part),
        *_block(
            "struct Prologue",
            *_constants(kIsIdentity=prologue.program.is_identity, kRowsInFlight=gather_depth),
            *_members(prologue, _FIRST_OPERAND, 0),
            end=";",
        ),
        *_block(
            "struct Epilogue",
            *_constants(
                kOutputs=len(epilogue.outputs), kIsUnrolled=epilogue.is_unrolled, kAhead=octets_ahead(variant, part)
            ),
            *_members(epilogue, first_operand, len(prologue.program.constants)),
            *_write(epilogue, first_operand + len(epilogue.operands), variant.sums_over_rows),
            end=";",
        ),
    ]
    return "\n".join(lines) + "\n"


def _preamble(dtype: torch.dtype) -> list[str]:
    return ["#pragma once", '#include "access.cuh"', f"using Element = {_TYPES[dtype]};"]


def _wgmmas(variant: Variant, part: Part) -> list[str]:
    """One takes its rows from shared memory, and the other, for a unit's second product, from registers."""

    def wgmma(columns: int, parameter: str, rows: Sequence[str], tail: str) -> list[str]:
        count = columns // 2
        element = "f16" if variant.dtype == torch.float16 else "bf16"
        instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{element}.{element}"
        *places, b = (f"%{index}" for index in range(count + len(rows) + 1))
        d, a = _vector(places[:count]), _vector(places[count:])
        bindings = ", ".join(f'"+f"(d[{index}])' for index in range(count))
        return _block(
            f"inline void wgmma(float (&d)[{count}], {parameter}, u64 b)",
            f'asm volatile("{instruction} {d}, {a}, {b}, 1, 1, 1, {tail};"',
            f'             : {bindings} : {", ".join(rows)}, "l"(b));',
        )

    transposes_weight = int(variant.weights is Weights.BY_CHANNEL)
    return [
        *wgmma(part.columns, "u64 a", ['"l"(a)'], f"0, {transposes_weight}"),
        *wgmma(slab_columns(variant, part), "const u32 (&a)[4]", [f'"r"(a[{index}])' for index in range(4)], "0"),
    ]


def _vector(places: Sequence[str]) -> str:
    return places[0] if len(places) == 1 else f"{{{', '.join(places)}}}"


def _members(
    fused: FusedProgram, first_slot: int, first_constant: int, for_halves: Language = CUDA_FOR_HALVES
) -> list[str]:
    """`hoist` runs once for a column, `Operands::load` once for an octet, and `apply` for each element."""
    program = fused.program
    rounds_to_half = all(out and out.dtype in HALVES for out in fused.outputs)

    def leaf(node: Node) -> str:
        if node.op == "input":
            return "input"
        if node.op == "const":
            return f"p.constants[{first_constant + node.slot}]"
        access = fused.operands[node.slot]
        if access.reader is Reader.COLUMN_VALUE:
            return f"{_type(access)}(p, {first_slot + node.slot}, batch, column)"
        return f"operands.operand{node.slot}[e]"

    hoisted = set(range(len(program.nodes))) - fused.per_element
    constants = {index for index, node in enumerate(program.nodes) if node.op == "const"}
    by_row = {slot: access for slot, access in enumerate(fused.operands) if access.reader is not Reader.COLUMN_VALUE}
    return [
        *_constants(kColumnValues=len(fused.column_values)),
        *_block(
            "static __forceinline__ void hoist(const Tensors& p, int batch, int column, float* values)",
            *CUDA.render(program, leaf, hoisted),
            *_copies("values", fused.column_values),
        ),
        *_block(
            "struct Operands",
            *(f"{_type(access)} operand{slot};" for slot, access in by_row.items()),
            *_block(
                "__forceinline__ void load(const Tensors& p, const Site& at)",
                *(f"operand{slot}.load(p, {first_slot + slot}, at);" for slot in by_row),
            ),
            *_block(
                "static __forceinline__ void prefetch(const Tensors& p, const Site& at)",
                *(
                    f"{_type(access)}::prefetch(p, {first_slot + slot}, at);"
                    for slot, access in by_row.items()
                    if access.reader is Reader.ALIGNED
                ),
            ),
            end=";",
        ),
        *_block(
            "static __forceinline__ void apply(const Tensors& p, float input, const float* values, "
            "const Operands& operands, int e, float* results)",
            *(CUDA.assign(node, f"values[{index}]") for index, node in enumerate(fused.column_values)),
            *(for_halves if rounds_to_half else CUDA).render(program, leaf, fused.per_element | constants),
            *_copies("results", [output.node for output in program.outputs]),
        ),
    ]


def _write(epilogue: FusedProgram, first_slot: int, sums_over_rows: bool) -> list[str]:
    add_up = "sum_down" if sums_over_rows else "sum_across"
    return _block(
        "static __forceinline__ void write(const Tensors& p, const Site& at, const SumSite& sum, "
        "const Octet* results, Octet* totals)",
        *(
            f"{_type(access)}::store(p, {first_slot + index}, at, results[{index}]);"
            if access
            else f"{add_up}(p, {first_slot + index}, at, sum, results[{index}], totals[{index}]);"
            for index, access in enumerate(epilogue.outputs)
        ),
    )


def _type(access: Access) -> str:
    return f"{access.reader.value}<{_TYPES[access.dtype]}>"


def _copies(array: str, nodes: Sequence[int]) -> list[str]:
    return [f"{array}[{index}] = {name_of(node)};" for index, node in enumerate(nodes)]


def _block(head: str, *body: str, end: str = "") -> list[str]:
    return [f"{head} {{", *(indent(line, "  ") for line in body), f"}}{end}"]
