"""Prints a kernel's module: its prologue, its epilogue, and an entry point that calls device/conv.py.

The entry point exists to flatten the arguments. Triton recompiles whenever an integer inside a tuple becomes 1 or
a multiple of 16, which lengths do all the time; only plain parameters can opt out.
"""

import hashlib
import linecache
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from snakefuse.backends.contraction import HALVES, Contraction, View, WeightView
from snakefuse.backends.triton import is_interpreting
from snakefuse.backends.triton.device.conv import Geometry, Options, Sizes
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

from snakefuse.backends.triton.device import access, conv, numbers
from snakefuse.backends.triton.device.access import View
from snakefuse.backends.triton.device.conv import Geometry, Inputs, Options, Sizes, Weight
"""


class Signature:
    """Collects the entry point's parameters. Each method returns the expression that stands for its value."""

    def __init__(self, is_wide: bool) -> None:
        self.tensors: list[str] = []
        self.scalars: dict[str, str] = {}  # name -> type
        self.values: list[float] = []
        self._integer = "tl.int64" if is_wide else "tl.int32"

    def tensor(self, name: str) -> str:
        self.tensors.append(name)
        return name

    def integer(self, value: int, multiple: int = 1) -> str:
        """A value that may change with no compile. The compiler sees that it is a multiple, and can widen loads."""
        name = self._scalar(value // multiple, self._integer)
        return name if multiple == 1 else f"{name} * {multiple}"

    def real(self, value: float) -> str:
        return self._scalar(value, "tl.float32")

    def _scalar(self, value: float, type_name: str) -> str:
        name = f"s{len(self.values)}"
        self.scalars[name] = type_name
        self.values.append(value)
        return name


def print_module(
    work: Contraction,
    weight: WeightView,
    outputs: Sequence[View],
    contraction: str,
    sizes: Sizes,
    geometry: Geometry,
    options: Options,
    is_nvidia: bool,
) -> tuple[str, list[float]]:
    """The module's text, and the scalars that its entry point takes after its tensors."""
    signature = Signature(options.is_wide)
    arguments = [
        *_tensors(work, weight, outputs, contraction == "dense_by_descriptor", signature),
        _sizes(work, sizes, signature),
        *(f"conv.{contraction}", "prologue", "epilogue"),
        *(f"{type(each).__name__}{tuple(each)}" for each in (geometry, options)),
    ]
    add_up = "sum_down" if options.sums_down else "sum_across"
    writes = [
        f"access.{add_up if output.is_sum else 'store'}(outputs[{index}], at, share, {name_of(output.node)})"
        for index, output in enumerate(work.epilogue.outputs)
    ]
    split = work.prologue.operand_count
    parameters = [*signature.tensors, *(f"{name}: {kind}" for name, kind in signature.scalars.items())]
    before = _TRITON_FOR_HALVES if is_nvidia and work.x.dtype in HALVES else TRITON
    after = _TRITON_FOR_HALVES if is_nvidia and all(view and view.dtype in HALVES for view in work.outputs) else TRITON
    lines = [
        _IMPORTS,
        "@triton.jit",
        "def prologue(value, at, operands, constants):",
        *_body(before, work.prologue, work.operands[:split], f"return {name_of(work.prologue.outputs[0].node)}"),
        "@triton.jit",
        "def epilogue(value, at, operands, constants, outputs, share):",
        *_body(after, work.epilogue, work.operands[split:], *writes),
        f"@triton.jit(do_not_specialize={list(signature.scalars)})",
        f"def fused_conv({', '.join(parameters)}):",
        f"    conv.conv({', '.join(arguments)})\n",
    ]
    return "\n".join(lines), signature.values


def _tensors(
    work: Contraction, weight: WeightView, outputs: Sequence[View], by_descriptor: bool, signature: Signature
) -> list[str]:
    """`conv`'s inputs, operands, constants and outputs."""

    def view(name: str, tensor: View, multiple: int) -> str:
        # A stride of one is compiled in, since it decides which way threads are laid over a block.
        batch = signature.integer(tensor.batch, multiple)
        row = "1" if tensor.row == 1 else signature.integer(tensor.row, multiple)
        column = "1" if tensor.column == 1 else signature.integer(tensor.column)
        return f"View({signature.tensor(name)}, {batch}, {row}, {column})"

    def multiple(tensor: View | None) -> int:
        return 8 if tensor and tensor.has_aligned_rows else 1

    x = view("x", work.x, multiple(work.x))
    strides = ["1" if stride == 1 else _channel_count(work, stride, signature) for stride in weight[:5]]
    weights = f"Weight({signature.tensor('weight')}, {', '.join(strides)})"
    operands = [view(f"operand{index}", each, multiple(each)) for index, each in enumerate(work.operands)]
    results = [view(f"output{index}", each, multiple(work.outputs[index])) for index, each in enumerate(outputs)]
    descriptors = [signature.tensor(name) for name in ("x_descriptor", "weight_descriptor") if by_descriptor]
    constants = [signature.real(value) for value in work.constants]
    split, constant_split = work.prologue.operand_count, len(work.prologue.constants)
    inputs = [x, weights, _tuple(operands[:split]), _tuple(constants[:constant_split]), _tuple(descriptors)]
    return [f"Inputs{_tuple(inputs)}", _tuple(operands[split:]), _tuple(constants[constant_split:]), _tuple(results)]


def _sizes(work: Contraction, sizes: Sizes, signature: Signature) -> str:
    # Triton 3.6's interpreter cannot loop to a bound that is an argument.
    steps = str(sizes.steps) if work.is_convolution or is_interpreting() else signature.integer(sizes.steps)
    rows = [signature.integer(count) for count in (sizes.input_rows, sizes.output_rows)]
    channels = [_channel_count(work, count, signature) for count in (sizes.channels, sizes.columns, sizes.width)]
    return f"Sizes{_tuple([*rows, *channels, str(sizes.slices), signature.integer(sizes.row_blocks), steps])}"


def _channel_count(work: Contraction, count: int, signature: Signature) -> str:
    """A convolution's are compiled in. A matmul's may well be lengths."""
    return str(count) if work.is_convolution else signature.integer(count, 1 if count % 8 else 8)


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _body(language: Language, program: Program, operands: Sequence[View], *ending: str) -> list[str]:
    def leaf(node: Node) -> str:
        if node.op == "input":
            return "value"
        if node.op == "const":
            return f"access.constant(constants[{node.slot}])"
        view = operands[node.slot]
        load = "load_per_column" if not view.row else "load_full" if view.column else "load_per_row"
        return f"access.{load}(operands[{node.slot}], at)"

    return [f"    {line}" for line in (*language.render(program, leaf), *ending)]


@cache
def entry_point(text: str) -> Any:
    """Run a generated module. Triton reads a kernel's source back, so the text is lodged where `inspect` looks."""
    filename = f"<snakefuse kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(text, filename, "exec"), namespace)
    return namespace["fused_conv"]
