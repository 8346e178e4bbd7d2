"""Prints the two headers that specialise a file in kernels/: `config.h` and `programs.cuh`."""

from collections.abc import Iterable, Sequence
from textwrap import indent
from typing import NamedTuple

import torch

from snakefuse.backends.contraction import HALVES
from snakefuse.backends.cuda.programs import Access, FusedProgram, Reader
from snakefuse.backends.cuda_language import CUDA, CUDA_FOR_HALVES
from snakefuse.expr.program import Node
from snakefuse.expr.render import Language, name_of

TYPES = {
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
_FIRST_OPERAND = 2  # of a convolution's tensors, after x and the weight


class Source(NamedTuple):
    """A file in a back end's kernels/, whose kernel has its name, and the text of the headers that it includes."""

    kernel: str
    config: str
    programs: str
    backend: str = "cuda"


def source_of(kernel: str, config: Iterable[str], programs: Iterable[str] = ()) -> Source:
    """`config` comes before every other header, and `programs` after access.cuh."""
    texts = (["#pragma once", *config, ""], ["#pragma once", '#include "access.cuh"', *programs, ""])
    return Source(kernel, *map("\n".join, texts))


def constants(**values: int) -> list[str]:
    return [f"static constexpr {type(value).__name__} {name} = {str(value).lower()};" for name, value in values.items()]


def aliases(**types: Access | torch.dtype) -> list[str]:
    return [f"using {name} = {type_of(it) if isinstance(it, Access) else TYPES[it]};" for name, it in types.items()]


def padding(mode: str) -> str:
    return f"constexpr Padding kPadding = Padding::k{mode.capitalize()};"


def counts(*programs: FusedProgram, others: int = _FIRST_OPERAND, pitch: int = 0) -> list[str]:
    """The sizes of the arrays in kernels/tensors.cuh, for these programs and so many other tensors.

    `pitch` is the row stride of all that have aligned rows, if it is to be compiled in.
    """
    return constants(
        kTensors=others + sum(len(each.operands) + len(each.outputs) for each in programs),
        kConstants=sum(len((each.gate or each).program.constants) for each in programs),
        kKnownPitch=pitch,
    )


def conv_programs(
    x: Access, padding_mode: str, prologue: FusedProgram, epilogue: FusedProgram, ahead: int, sums_over_rows: bool
) -> list[str]:
    """`ahead` is how many octets before their use the epilogue's operands are loaded."""
    # A thread that gathers holds the samples themselves as well as the operands.
    depth = max(1, min(4, 32 // (x.registers + 2 * prologue.operand_registers))) if prologue.is_unrolled else 1
    first_operand = _FIRST_OPERAND + len(prologue.operands)
    return [
        *aliases(Element=x.dtype, InputReader=x),
        padding(padding_mode),
        *block(
            "struct Prologue",
            *constants(kIsIdentity=prologue.program.is_identity, kRowsInFlight=depth),
            *members(prologue, _FIRST_OPERAND, 0),
            end=";",
        ),
        *(block("struct Gate", *members(epilogue.gate, 0, 0), end=";") if epilogue.gate else ()),
        *block(
            "struct Epilogue",
            *constants(
                kOutputs=len(epilogue.outputs), kIsUnrolled=epilogue.is_unrolled, kAhead=ahead, kGainsGround=False
            ),
            *members(epilogue, first_operand, len(prologue.program.constants)),
            *write_outputs(
                epilogue, first_operand + len(epilogue.operands), "sum_down" if sums_over_rows else "sum_across"
            ),
            end=";",
        ),
    ]


def members(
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
            return f"{type_of(access)}(p, {first_slot + node.slot}, batch, column)"
        return f"operands.operand{node.slot}[e]"

    hoisted = set(range(len(program.nodes))) - fused.per_element
    numbers = {index for index, node in enumerate(program.nodes) if node.op == "const"}
    by_row = {slot: access for slot, access in enumerate(fused.operands) if access.reader is not Reader.COLUMN_VALUE}
    return [
        *constants(kColumnValues=len(fused.column_values)),
        *block(
            "static __forceinline__ void hoist(const Tensors& p, int batch, int column, float* values)",
            *CUDA.render(program, leaf, hoisted),
            *_copies("values", fused.column_values),
        ),
        *block(
            "struct Operands",
            *(f"{type_of(access)} operand{slot};" for slot, access in by_row.items()),
            *block(
                "__forceinline__ void load(const Tensors& p, const Site& at)",
                *(f"operand{slot}.load(p, {first_slot + slot}, at);" for slot in by_row),
            ),
            *block(
                "static __forceinline__ void prefetch(const Tensors& p, const Site& at)",
                *(
                    f"{type_of(access)}::prefetch(p, {first_slot + slot}, at);"
                    for slot, access in by_row.items()
                    if access.reader is Reader.ALIGNED
                ),
            ),
            end=";",
        ),
        *block(
            "static __forceinline__ void apply(const Tensors& p, float input, const float* values, "
            "const Operands& operands, int e, float* results)",
            *(CUDA.assign(node, f"values[{index}]") for index, node in enumerate(fused.column_values)),
            *(for_halves if rounds_to_half else CUDA).render(program, leaf, fused.per_element | numbers),
            *_copies("results", [output.node for output in program.outputs]),
        ),
    ]


def write_outputs(epilogue: FusedProgram, first_slot: int, add_up: str) -> list[str]:
    """`add_up` is the function that takes a sum's terms."""
    store = "store_gated<Gate>" if epilogue.gate else "store"
    return block(
        "static __forceinline__ void write(const Tensors& p, const Site& at, const SumSite& sum, "
        "const Octet* results, Octet* totals)",
        *(
            f"{type_of(access)}::{store}(p, {first_slot + index}, at, results[{index}]);"
            if access
            else f"{add_up}(p, {first_slot + index}, at, sum, results[{index}], totals[{index}]);"
            for index, access in enumerate(epilogue.outputs)
        ),
    )


def type_of(access: Access) -> str:
    return f"{access.reader.value}<{TYPES[access.dtype]}>"


def _copies(array: str, nodes: Sequence[int]) -> list[str]:
    return [f"{array}[{index}] = {name_of(node)};" for index, node in enumerate(nodes)]


def block(head: str, *body: str, end: str = "") -> list[str]:
    return [f"{head} {{", *(indent(line, "  ") for line in body), f"}}{end}"]
