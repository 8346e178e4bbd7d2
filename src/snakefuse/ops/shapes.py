"""What an op's tensors must satisfy, and what it returns. Sizes may be symbolic."""

import operator
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from snakefuse.expr.evaluate import output_dtype
from snakefuse.expr.program import DTYPE_NAMES, Program
from snakefuse.geometry import PADDING_MODES, ConvSpec
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.problem import TensorInfo

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
Shape = tuple[int, ...]


def conv_shape(x: Shape, weight: Shape, spec: ConvSpec) -> Shape:
    """The result's shape for a batched input."""
    if len(weight) != 3 or 0 in weight:
        layout = "in_channels, out_channels / groups" if spec.transposed else "out_channels, in_channels / groups"
        raise ValueError(f"weight must have the shape ({layout}, kernel_size), none of them 0, got {tuple(weight)}")
    if min(spec.stride, spec.dilation, spec.groups) < 1:
        raise ValueError(
            f"stride, dilation and groups must be positive, got {spec.stride}, {spec.dilation} and {spec.groups}"
        )
    (batch, channels, length), (first, second, taps) = x, weight
    if first % spec.groups:
        raise ValueError(
            f"groups={spec.groups} must divide the first axis of the weight, whose shape is {tuple(weight)}"
        )
    expected, columns = (first, second * spec.groups) if spec.transposed else (second * spec.groups, first)
    if channels != expected:
        raise ValueError(
            f"x has {channels} channels, but a weight of shape {tuple(weight)} "
            f"with groups={spec.groups} takes {expected}"
        )
    if length == 0:
        raise ValueError("x has no samples: its time axis is empty")
    _check_padding(spec, length)

    output_length = spec.output_length(length, taps)
    if output_length < 1 and spec.transposed:
        raise ValueError(f"padding={spec.left} crops all of the {output_length + 2 * spec.left} output samples")
    if output_length < 1:
        raise ValueError(
            f"the kernel is longer than the input: {taps} taps at dilation {spec.dilation} span {spec.span(taps)} "
            f"samples, and the input's length is {length + spec.left + spec.right} with its padding"
        )
    return batch, columns, output_length


def _check_padding(spec: ConvSpec, length: int) -> None:
    if spec.padding_mode not in (("zeros",) if spec.transposed else PADDING_MODES):
        raise ValueError(f"padding_mode must be one of {', '.join(PADDING_MODES)}, got {spec.padding_mode!r}")
    if spec.left < 0 or (spec.right < 0 and not spec.transposed):
        raise ValueError(f"padding must not be negative, got {min(spec.left, spec.right)}")
    if spec.transposed and not 0 <= spec.left - spec.right < max(spec.stride, spec.dilation):
        raise ValueError(
            f"output_padding must be at least 0 and smaller than stride ({spec.stride}) or dilation "
            f"({spec.dilation}), got {spec.left - spec.right}"
        )
    check_padding_fits(spec.padding_mode, spec.left, spec.right, length)


def check_padding_fits(mode: str, left: int, right: int, length: int) -> None:
    if mode != "zeros" and length == 0:
        raise ValueError(f"{mode} padding needs at least one sample, but the time axis is empty")
    if mode in ("reflect", "circular"):
        widest = length - 1 if mode == "reflect" else length
        if left > widest or right > widest:
            raise ValueError(
                f"{mode} padding of ({left}, {right}) is too wide for an input of "
                f"{length} samples: each side can be at most {widest}"
            )


def product_shape(name: str, a: Shape, b: Shape) -> Shape:
    """The shape of `a @ b`, or for `linear` of `a @ b.T`. Both have at least two axes."""
    inner, columns = (b[-1], b[-2]) if name == "linear" else (b[-2], b[-1])
    if a[-1] != inner:
        raise ValueError(
            f"{name} cannot multiply the shapes {tuple(a)} and {tuple(b)}: the inner sizes are {a[-1]} and {inner}"
        )
    rank = max(len(a), len(b))
    batch = []
    for axis in range(-rank, -2):
        left, right = a[axis] if len(a) >= -axis else 1, b[axis] if len(b) >= -axis else 1
        if left != right and left != 1 and right != 1:
            raise ValueError(f"the batch axes of the shapes {tuple(a)} and {tuple(b)} do not broadcast")
        batch.append(right if left == 1 else left)
    return (*batch, a[-2], columns)


def check_broadcasts(operand: Tensor, shape: Shape, role: str) -> None:
    sizes = operand.shape
    if len(sizes) > len(shape) or any(
        size != 1 and size != wanted for size, wanted in zip(sizes, shape[len(shape) - len(sizes) :], strict=True)
    ):
        raise ValueError(
            f"the {role} uses a tensor of shape {tuple(sizes)}, which does not broadcast to {tuple(shape)}, "
            "the shape of its argument"
        )


def check_call(operation: Conv, x: Tensor, weight: Tensor, bias: Tensor | None, operands: Sequence[Tensor]) -> Shape:
    """Check everything that a kernel relies on, and return the shape that the epilogue is applied to."""
    name, prologue = operation.name, operation.prologue
    if operation.is_convolution and x.dim() == 3:
        shape = conv_shape(x.shape, weight.shape, operation.spec)
    elif name in ("matmul", "linear") and x.dim() in (2, 3) and weight.dim() in ((2,) if name == "linear" else (2, 3)):
        shape = product_shape(name, x.shape, weight.shape)
    else:
        raise ValueError(f"the {name} op cannot take tensors of the shapes {tuple(x.shape)} and {tuple(weight.shape)}")
    columns = shape[1 if operation.is_convolution else -1]
    if bias is not None and (name == "matmul" or bias.shape != (columns,)):
        raise ValueError(
            f"bias must have the shape ({columns},), one value per output channel, got {tuple(bias.shape)}"
        )

    for label, tensor in (("x", x), ("weight", weight), ("bias", bias)):
        if tensor is not None:
            _check_readable(tensor, label, FLOATS, x.device)

    if len(prologue.outputs) != 1 or prologue.outputs[0].is_sum:
        raise ValueError("a prologue must return exactly one tensor, and no sum")
    if not (operation.is_convolution or prologue.is_identity):
        raise ValueError(f"{name} takes no prologue")
    check_operands(prologue, operands[: prologue.operand_count], x.shape, x.device, "prologue")
    check_operands(operation.epilogue, operands[prologue.operand_count :], shape, x.device, "epilogue")
    return shape


def check_operands(program: Program, operands: Sequence[Tensor], shape: Shape, device: torch.device, role: str) -> None:
    if len(operands) != program.operand_count:
        raise ValueError(f"the programs do not read the {len(operands)} tensors that came with them")
    for operand in operands:
        _check_readable(operand, "a fused tensor", DTYPE_NAMES, device)
        check_broadcasts(operand, shape, role)


def _check_readable(tensor: Tensor, label: str, dtypes: Container[torch.dtype], device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{label} is on the device {tensor.device}, but the input is on {device}")
    if tensor.dtype not in dtypes or tensor.layout != torch.strided:
        raise TypeError(f"{label} must be a dense tensor of real floats, got the dtype {tensor.dtype}")


def check_dense(x: Tensor, name: str) -> None:
    """`name` is the operator's."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} needs a tensor, got {type(x).__name__}")
    if x.layout != torch.strided:
        raise TypeError(f"{name} needs a dense tensor, got the layout {x.layout}")


def check_floats(x: Tensor, name: str) -> None:
    check_dense(x, name)
    if x.dtype not in FLOATS:
        raise TypeError(f"{name} needs float16, bfloat16, float32 or float64, got the dtype {x.dtype}")


def as_integer(value: Any, name: str) -> int:
    """An integer, or a sequence of one as torch's modules hold them."""
    if type(value) is int:
        return value
    if isinstance(value, (tuple, list)) and len(value) == 1:
        value = value[0]
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer or a tuple of one, got {value!r}")
    return operator.index(value)


def describe_outputs(program: Program, shape: Shape, dtype: torch.dtype, strides: Shape) -> tuple[TensorInfo, ...]:
    return tuple(
        TensorInfo(shape[:-1], dense_strides(shape[:-1], False), output_dtype(output, dtype))
        if output.is_sum
        else TensorInfo(shape, strides, output_dtype(output, dtype))
        for output in program.outputs
    )


def dense_strides(shape: Shape, channels_last: bool) -> Shape:
    """Row-major, or for `channels_last` with the last two axes exchanged."""
    if channels_last:
        *outer, time, channel = dense_strides((*shape[:-2], shape[-1], shape[-2]), False)
        return (*outer, channel, time)
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * torch.sym_max(size, 1))
    return tuple(strides[: len(shape)])
