"""conv1d and conv_transpose1d."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from snakefuse.geometry import ConvSpec
from snakefuse.ops.fusion import Call, Pointwise, Weight, checked_tensors, fuse
from snakefuse.ops.layout import check_axes, is_channels_last
from snakefuse.ops.route import route
from snakefuse.ops.shapes import as_integer, check_broadcasts, conv_shape


def conv1d(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | str | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    prologue: Pointwise | None = None,
    epilogue: Pointwise | None = None,
) -> Any:
    """`epilogue(F.conv1d(prologue(x), weight, bias, ...))` as one kernel.

    `padding` is a number, `(left, right)`, "same", "valid" or "causal", and applies after the prologue.
    `padding_mode` is "zeros", "reflect", "replicate" or "circular".

    Returns what the epilogue returns, a tensor or a tuple of them, in x's layout. Each has x's dtype unless it ends
    in `.to(dtype)`; a `.sum(-1)` is fp32.
    """
    return route(_conv, x, weight, bias, prologue, epilogue, stride, padding, dilation, groups, padding_mode)


def conv_transpose1d(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
    *,
    prologue: Pointwise | None = None,
    epilogue: Pointwise | None = None,
) -> Any:
    """`epilogue(F.conv_transpose1d(prologue(x), weight, bias, ...))` as one kernel. It returns as `conv1d` does."""
    return route(_transposed, x, weight, bias, prologue, epilogue, stride, padding, output_padding, groups, dilation)


def _conv(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    prologue: Pointwise | None,
    epilogue: Pointwise | None,
    *options: Any,
) -> Call:
    stride, padding, dilation, groups, padding_mode = options
    x, tensor = checked_tensors(x, weight, bias, ("x", "weight"))
    stride, dilation = as_integer(stride, "stride"), as_integer(dilation, "dilation")
    left, right = _sides(padding, dilation * (tensor.shape[-1] - 1) if tensor.dim() else 0, stride)
    if left == 0 and right == 0 and padding_mode in ("reflect", "replicate", "circular"):
        padding_mode = "zeros"
    spec = ConvSpec(stride, left, right, dilation, as_integer(groups, "groups"), padding_mode, False)
    return _call("conv1d", x, tensor, bias, spec, prologue, epilogue)


def _transposed(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    prologue: Pointwise | None,
    epilogue: Pointwise | None,
    *options: Any,
) -> Call:
    stride, padding, output_padding, groups, dilation = options
    x, tensor = checked_tensors(x, weight, bias, ("x", "weight"))
    left = as_integer(padding, "padding")
    right = left - as_integer(output_padding, "output_padding")
    stride, dilation = as_integer(stride, "stride"), as_integer(dilation, "dilation")
    spec = ConvSpec(stride, left, right, dilation, as_integer(groups, "groups"), "zeros", True)
    return _call("conv_transpose1d", x, tensor, bias, spec, prologue, epilogue)


def _call(
    name: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    spec: ConvSpec,
    prologue: Pointwise | None,
    epilogue: Pointwise | None,
) -> Call:
    check_axes(x)
    is_batched = x.dim() == 3
    batch = x if is_batched else x.unsqueeze(0)
    shape = conv_shape(batch.shape, weight.shape, spec)[0 if is_batched else 1 :]
    before = fuse(prologue, x.shape, x, -2, "prologue")
    after = fuse(epilogue, shape, x, -2, "epilogue")
    if not is_batched:
        for operand in before.operands:
            check_broadcasts(operand, x.shape, "prologue")
        for operand in after.operands:
            check_broadcasts(operand, shape, "epilogue")

    geometry = (spec.stride, spec.left, spec.right, spec.dilation, spec.groups, spec.padding_mode, is_channels_last(x))
    operands, settings = before.operands + after.operands, (before.text, after.text, *geometry)
    return Call(name, batch, weight, bias, operands, settings, after.returns_tuple, None if is_batched else shape)


def _sides(padding: int | str | Sequence[int], reach: int, stride: int) -> tuple[int, int]:
    """`reach` is the padding that keeps the length."""
    if not isinstance(padding, str):
        if isinstance(padding, (tuple, list)) and len(padding) == 2:
            return as_integer(padding[0], "padding"), as_integer(padding[1], "padding")
        each = as_integer(padding, "padding")
        return each, each
    if padding == "valid":
        return 0, 0
    if padding == "causal":
        return reach, 0
    if padding != "same":
        raise ValueError(f"padding must be a number, (left, right), 'same', 'valid' or 'causal', got {padding!r}")
    if stride != 1:
        raise ValueError(f"padding='same' needs stride 1, got {stride}; give (left, right) instead")
    return reach // 2, reach - reach // 2
