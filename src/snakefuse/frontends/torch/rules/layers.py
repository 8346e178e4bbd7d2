"""Convolutions and linear layers."""

from typing import Any

from torch import Tensor

from snakefuse.frontends.torch.rules.table import fixed, rule, single
from snakefuse.frontends.torch.views import View
from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import Value
from snakefuse.ir.ops.glu import Glu
from snakefuse.ir.types import UnsupportedError
from snakefuse.passes.fold import Builder


@rule("conv1d")
def conv1d(
    build: Builder,
    input: View,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    fixed(weight, bias, groups)
    reach, padding = single(dilation) * (weight.shape[2] - 1), single(padding)
    left, right = {"valid": (0, 0), "same": (reach // 2, reach - reach // 2)}.get(padding, (padding, padding))
    return build.conv(input.shaped("ct"), weight, bias, ConvSpec(single(stride), left, right, single(dilation), groups))


@rule("conv_transpose1d")
def conv_transpose1d(
    build: Builder,
    input: View,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    fixed(weight, bias, groups)
    crops = single(padding), single(padding) - single(output_padding)
    spec = ConvSpec(single(stride), *crops, single(dilation), groups, transposed=True)
    return build.conv(input.shaped("ct"), weight, bias, spec)


@rule("linear")
def linear(build: Builder, input: View, weight: Tensor, bias: Tensor | None = None) -> Value:
    fixed(weight, bias)
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise UnsupportedError("its weight is not one matrix")
    return build.conv(input.shaped("c"), weight[:, :, None], bias, ConvSpec())


@rule("matmul", "__matmul__")
def matmul(build: Builder, input: View | Tensor, other: View | Tensor) -> Value:
    if isinstance(input, View) and isinstance(other, Tensor) and other.dim() == 2:
        return linear(build, input, other.T)
    if isinstance(input, Tensor) and isinstance(other, View) and input.dim() == 2:
        return build.conv(other.shaped("ct"), input[:, :, None], None, ConvSpec())
    raise UnsupportedError("neither side is one constant matrix")


@rule("glu")
def glu(build: Builder, input: View, dim: int = -1) -> Value:
    if input.axis(dim) != "c":
        raise UnsupportedError("only the channels can be halved")
    return build.add(Glu(), input.signal)
