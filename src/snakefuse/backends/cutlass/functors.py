"""Prints each output as a functor of the accumulator and all the loads.

Outputs repeat what they have in common. They read the same registers, so the compiler computes it once.
"""

import math
from dataclasses import replace

import numpy
import torch

from snakefuse.backends.contraction import HALVES
from snakefuse.backends.cuda_language import CUDA, CUDA_FOR_HALVES
from snakefuse.backends.cutlass.epilogue import Epilogue
from snakefuse.expr.program import Node, Program
from snakefuse.expr.render import name_of

_ROUNDINGS = {"to_float16": "float(cutlass::half_t({0}))", "to_bfloat16": "float(cutlass::bfloat16_t({0}))"}
_EXACT, _FOR_HALVES = (replace(each, primitives={**each.primitives, **_ROUNDINGS}) for each in (CUDA, CUDA_FOR_HALVES))


def functor(epilogue: Epilogue, index: int) -> list[str]:
    """`Output<index>`, and the formula behind it."""
    program, result = epilogue.program, epilogue.program.outputs[index].node
    language = _FOR_HALVES if all(dtype in HALVES for dtype in epilogue.output_dtypes) else _EXACT
    # The prefix keeps the user's names apart from the values' and the functions'.
    parameters = {slot: f"in_{field.name}" for field in epilogue.loads for slot in field.slots}

    def leaf(node: Node) -> str:
        if node.op == "input":
            return "accumulator"
        return _literal(program.constants[node.slot]) if node.op == "const" else parameters[node.slot]

    needed = _needed_for(program, result)
    used = {leaf(program.nodes[node]) for node in needed if not program.nodes[node].args}
    names = ["accumulator", *dict.fromkeys(parameters.values())]
    signature = ", ".join(f"float {name}" if name in used else "float" for name in names)
    return [
        f"struct Formula{index} {{",
        f"  CUTLASS_HOST_DEVICE static float apply({signature}) {{",
        "    using namespace snakefuse::primitives;",
        *(f"    {line}" for line in language.render(program, leaf, needed)),
        f"    return {name_of(result)};",
        "  }",
        "};",
        "template <class T>",
        f"struct Output{index} : snakefuse::detail::Elementwise<Formula{index}, T> {{}};",
    ]


def _needed_for(program: Program, result: int) -> set[int]:
    needed = {result}
    for index in range(result, 0, -1):
        if index in needed:
            needed.update(program.nodes[index].args)
    return needed


def _literal(constant: float) -> str:
    """Rounded here, since a literal outside fp32's range does not compile."""
    rounded = torch.tensor(constant, dtype=torch.float64, device="cpu").float().item()
    if math.isnan(rounded):
        return "NAN"
    if math.isinf(rounded):
        return "INFINITY" if rounded > 0 else "-INFINITY"
    shortest = numpy.format_float_scientific(numpy.float32(rounded))  # that still rounds to the same fp32
    return f"{float(shortest)!r}f"
