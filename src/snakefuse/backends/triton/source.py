"""What every generated module is printed with: the primitives' spellings, and the entry point's parameters.

The entry point exists to flatten the arguments. Triton recompiles whenever an integer inside a tuple becomes 1 or
a multiple of 16, which lengths do all the time; only plain parameters can opt out.
"""

import ctypes
import hashlib
import linecache
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from snakefuse import debug
from snakefuse.backends.contraction import HALVES, View
from snakefuse.expr.program import Node, Program
from snakefuse.expr.render import Language, name_of

TRITON = Language(
    "{name} = {value}",
    {
        "neg": "{0} * -1.0",  # Triton's minus is 0 - x, which loses the sign of zero
        "abs": "tl.abs({0})",
        "floor": "tl.floor({0})",
        "round": "numbers.round_to_even({0})",
        "sqrt": "tl.sqrt_rn({0})",
        "exp": "tl.exp({0})",
        "expm1": "numbers.expm1({0})",
        "log": "tl.log({0})",
        "log1p": "numbers.log1p({0})",
        "sin": "numbers.sine({0})",
        "cos": "numbers.cosine({0})",
        "sin_squared": "numbers.sine_squared({0})",
        "atan": "numbers.atan({0})",
        "tanh": "numbers.tanh({0})",
        "sigmoid": "1 / (1 + tl.exp(-{0}))",
        "erf": "tl.erf({0})",
        "to_float16": "{0}.to(tl.float16).to(tl.float32)",
        "to_bfloat16": "{0}.to(tl.bfloat16).to(tl.float32)",
        "detach": "{0}",
        "add": "{0} + {1}",
        "sub": "{0} - {1}",
        "mul": "{0} * {1}",
        "div": "{0} / {1}",
        "pow": "numbers.power({0}, {1})",
        "min": "numbers.minimum({0}, {1})",
        "max": "numbers.maximum({0}, {1})",
        "lt": "({0} < {1}).to(tl.float32)",
        "le": "({0} <= {1}).to(tl.float32)",
        "eq": "({0} == {1}).to(tl.float32)",
        "where": "tl.where({0} != 0, {1}, {2})",
    },
)
_TRITON_FOR_HALVES = replace(TRITON, primitives={**TRITON.primitives, "sin_squared": "numbers.fast_sine_squared({0})"})

_IMPORTS = """\
import triton
import triton.language as tl

from snakefuse.backends.triton.device import access, numbers
from snakefuse.backends.triton.device.access import View
"""


class Signature:
    """Collects the entry point's parameters. Each method returns the expression that stands for its value."""

    def __init__(self, is_wide: bool) -> None:
        self.tensors: list[str] = []
        self.scalars: dict[str, str] = {}  # name -> type
        self.values: list[float] = []
        self.is_wide = is_wide
        self._integer = "tl.int64" if is_wide else "tl.int32"

    def tensor(self, name: str) -> str:
        self.tensors.append(name)
        return name

    def lengths(self, is_ragged: bool) -> tuple[str, str]:
        """Those of an audio operator's outputs, and of its input."""
        return (self.tensor("lengths"), self.tensor("input_lengths")) if is_ragged else ("None", "None")

    def integer(self, value: int, multiple: int = 1) -> str:
        """A value that may change with no compile. The compiler sees that it is a multiple, and can widen loads."""
        name = self._scalar(value // multiple, self._integer)
        return name if multiple == 1 else f"{name} * {multiple}"

    def stride(self, value: int, multiple: int = 1) -> str:
        """A stride of one is compiled in, since it decides which way threads are laid over a block."""
        return "1" if value == 1 else self.integer(value, multiple)

    def view(self, name: str, batch: int, row: int, column: int, multiple: int) -> str:
        """A tensor whose batch and row strides are multiples of `multiple`."""
        strides = self.integer(batch, multiple), self.stride(row, multiple), self.stride(column)
        return f"View({self.tensor(name)}, {', '.join(strides)})"

    def real(self, value: float) -> str:
        return self._scalar(ctypes.c_float(value).value, "tl.float32")

    def module(self, name: str, definitions: Sequence[str], body: Sequence[str]) -> str:
        """The whole text. It ends in the entry point, which takes the tensors and then `values`."""
        parameters = [*self.tensors, *(f"{each}: {kind}" for each, kind in self.scalars.items())]
        header = [f"@triton.jit(do_not_specialize={list(self.scalars)})", f"def {name}({', '.join(parameters)}):"]
        return "\n".join([_IMPORTS, *definitions, *header, *(f"    {line}" for line in ("begin()", *body)), ""])

    def _scalar(self, value: float, type_name: str) -> str:
        name = f"s{len(self.values)}"
        self.scalars[name] = type_name
        self.values.append(value)
        return name


def language_for(rounded_to: Iterable[torch.dtype], is_nvidia: bool) -> Language:
    """The spellings for a program whose results end in these dtypes."""
    return _TRITON_FOR_HALVES if is_nvidia and all(dtype in HALVES for dtype in rounded_to) else TRITON


def as_tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def loads(operands: Sequence[View], is_shared: bool = False) -> list[str]:
    """How a program reads each of these for its block, which several items may share."""

    def kind(view: View) -> str:
        if view.row:
            return "load_full" if view.column else "load_per_row"
        return "load_for_all_items" if is_shared and not view.batch else "load_per_column"

    return [f"access.{kind(view)}(operands[{slot}], at)" for slot, view in enumerate(operands)]


def print_body(language: Language, program: Program, operands: Sequence[str], *ending: str) -> list[str]:
    """The program over `value`, `constants` and these expressions for its operands."""

    def leaf(node: Node) -> str:
        if node.op == "input":
            return "value"
        return f"access.constant(constants[{node.slot}])" if node.op == "const" else operands[node.slot]

    return [f"    {line}" for line in (*language.render(program, leaf), *ending)]


def print_epilogue(
    language: Language,
    program: Program,
    operands: Sequence[View],
    sums_down: bool,
    is_ragged: bool,
    is_shared: bool = False,
) -> list[str]:
    """A function that applies the program to a block, and writes its outputs."""
    add_up = "sum_down" if sums_down else "sum_across"
    results = [name_of(output.node) for output in program.outputs]
    if is_ragged:
        results = [f"access.zero_tail(lengths, at, {result})" for result in results]
    writes = [
        f"access.{add_up if output.is_sum else 'store'}(outputs[{index}], at, share, {results[index]})"
        for index, output in enumerate(program.outputs)
    ]
    header = ["@triton.jit", "def epilogue(value, at, operands, constants, outputs, share, lengths):"]
    return header + print_body(language, program, loads(operands, is_shared), *writes)


@cache
def entry_point(text: str, overlaps: bool) -> Any:
    """Run a generated module. Triton reads a kernel's source back, so the text is lodged where `inspect` looks."""
    begin = "follow_previous_kernel" if overlaps else "start_at_once"
    text = f"from snakefuse.backends.triton.device.overlap import {begin} as begin\n{text}"
    debug.show_source("triton", ".py", text)
    filename = f"<snakefuse kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(text, filename, "exec"), namespace)
    return list(namespace.values())[-1]
