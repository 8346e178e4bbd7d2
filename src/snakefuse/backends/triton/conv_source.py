"""Prints a convolution's module: its prologue, its epilogue, and an entry point that calls device/conv.py."""

from collections.abc import Sequence

import torch

from snakefuse.backends.contraction import Contraction, View, WeightView
from snakefuse.backends.triton import is_interpreting
from snakefuse.backends.triton.blocks import Target
from snakefuse.backends.triton.device.conv import Geometry, Options, Sizes
from snakefuse.backends.triton.source import Signature, as_tuple, language_for, loads, print_body, print_epilogue
from snakefuse.expr.render import name_of


def print_module(
    work: Contraction,
    weight: WeightView,
    outputs: Sequence[View],
    contraction: str,
    sizes: Sizes,
    geometry: Geometry,
    options: Options,
    target: Target,
) -> tuple[str, list[float]]:
    """The module's text, and the scalars that its entry point takes after its tensors."""
    signature = Signature(options.is_wide)
    arguments = [
        *_tensors(work, weight, outputs, signature),
        _sizes(work, sizes, target.is_rdna and contraction == "dense", signature),
        *(f"conv.{contraction}", "prologue", "epilogue"),
        *(f"{type(each).__name__}{tuple(each)}" for each in (geometry, options)),
    ]
    split, is_shared = work.prologue.operand_count, options.shares_blocks
    before = language_for([work.x.dtype], target.is_nvidia)
    after = language_for([view.dtype if view else torch.float32 for view in work.outputs], target.is_nvidia)
    lines = [
        "from snakefuse.backends.triton.device import conv",
        "from snakefuse.backends.triton.device.conv import Geometry, Inputs, Options, Sizes, Weight",
        "@triton.jit",
        "def prologue(value, at, operands, constants):",
        *print_body(
            before,
            work.prologue,
            loads(work.operands[:split], is_shared),
            f"return {name_of(work.prologue.outputs[0].node)}",
        ),
        *print_epilogue(after, work.epilogue, work.operands[split:], options.sums_down, work.is_ragged, is_shared),
    ]
    return signature.module("fused_conv", lines, [f"conv.conv({', '.join(arguments)})"]), signature.values


def _tensors(work: Contraction, weight: WeightView, outputs: Sequence[View], signature: Signature) -> list[str]:
    """`conv`'s inputs, operands, constants, outputs and lengths."""

    def view(name: str, tensor: View, multiple: int) -> str:
        return signature.view(name, tensor.batch, tensor.row, tensor.column, multiple)

    def multiple(tensor: View | None) -> int:
        return 8 if tensor and tensor.has_aligned_rows else 1

    x = view("x", work.x, multiple(work.x))
    strides = ["1" if stride == 1 else _channel_count(work, stride, signature) for stride in weight[:5]]
    weights = f"Weight({signature.tensor('weight')}, {', '.join(strides)})"
    operands = [view(f"operand{index}", each, multiple(each)) for index, each in enumerate(work.operands)]
    results = [view(f"output{index}", each, multiple(work.outputs[index])) for index, each in enumerate(outputs)]
    lengths = signature.tensor("lengths") if work.is_ragged else "None"
    constants = [signature.real(value) for value in work.constants]
    split, constant_split = work.prologue.operand_count, len(work.prologue.constants)
    inputs = [x, weights, as_tuple(operands[:split]), as_tuple(constants[:constant_split])]
    return [
        f"Inputs{as_tuple(inputs)}",
        as_tuple(operands[split:]),
        as_tuple(constants[constant_split:]),
        as_tuple(results),
        lengths,
    ]


def _sizes(work: Contraction, sizes: Sizes, hides_steps: bool, signature: Signature) -> str:
    """On RDNA the compiler would unroll a short loop of matrix instructions, and spill: hence `hides_steps`."""
    # Triton 3.6's interpreter cannot loop to a bound that is an argument.
    is_known = (work.is_convolution and not hides_steps) or is_interpreting()
    steps = str(sizes.steps) if is_known else signature.integer(sizes.steps)
    rows = [signature.integer(count) for count in (sizes.input_rows, sizes.output_rows)]
    channels = [_channel_count(work, count, signature) for count in (sizes.channels, sizes.columns, sizes.width)]
    counts = map(signature.integer, (sizes.row_blocks, sizes.items))
    return f"Sizes{as_tuple([*rows, *channels, str(sizes.slices), *counts, steps])}"


def _channel_count(work: Contraction, count: int, signature: Signature) -> str:
    """A convolution's are compiled in. A matmul's may well be lengths."""
    return str(count) if work.is_convolution else signature.integer(count, 1 if count % 8 else 8)
