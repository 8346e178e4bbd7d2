"""snakefuse's own operators, by the schemas of their torch.library ops."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from snakefuse.expr.program import parse
from snakefuse.frontends.torch.rules import layers, layout
from snakefuse.frontends.torch.rules.spectral import inverse_stft
from snakefuse.frontends.torch.rules.table import fixed, operand, rule
from snakefuse.frontends.torch.views import View
from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import Value
from snakefuse.ir.ops.antialias import Resampling
from snakefuse.ir.ops.spectral import Framing
from snakefuse.ir.types import UnsupportedError
from snakefuse.passes.antialias import add_antialias
from snakefuse.passes.fold import Builder


def _inline(build: Builder, text: str, x: Value, operands: Sequence[Any]) -> list[Value]:
    return build.inline(parse(text), x, [operand(build, each) for each in operands])


def _convolution(
    is_transposed: bool,
    build: Builder,
    x: View,
    weight: Tensor,
    bias: Tensor | None,
    operands: Sequence[Any],
    prologue: str,
    epilogue: str,
    *geometry: Any,
) -> list[Value]:
    fixed(weight, bias, *geometry)
    split, spec = parse(prologue).operand_count, ConvSpec(*geometry[:-1])._replace(transposed=is_transposed)
    (before,) = _inline(build, prologue, x.shaped("ct"), operands[:split])
    return _inline(build, epilogue, build.conv(before, weight, bias, spec), operands[split:])


rule("snakefuse.conv1d")(partial(_convolution, False))
rule("snakefuse.conv_transpose1d")(partial(_convolution, True))


@rule("snakefuse.linear")
def linear(
    build: Builder, x: View, weight: Tensor, bias: Tensor | None, operands: Sequence[Any], prologue: str, epilogue: str
) -> list[Value]:
    return _without_sums(build, epilogue, layers.linear(build, x, weight, bias), operands)


@rule("snakefuse.pointwise")
def pointwise(build: Builder, x: View, operands: Sequence[Any], program: str, name: str) -> list[Value]:
    return (_inline if x.axes.endswith("t") else _without_sums)(build, program, x.signal, operands)


def _without_sums(build: Builder, text: str, x: Value, operands: Sequence[Any]) -> list[Value]:
    if any(output.is_sum for output in parse(text).outputs):
        raise UnsupportedError("it sums over another axis than time")
    return _inline(build, text, x, operands)


@rule("snakefuse.pad1d")
def pad1d(build: Builder, x: View, operands: Any, left: Any, right: Any, mode: str, value: float) -> list[Value]:
    return [layout.pad(build, x, (left, right), mode, value)]


@rule("snakefuse.antialias")
def antialias(build: Builder, x: View, operands: Sequence[Any], program: str, *settings: Any) -> list[Value]:
    resampling = Resampling(*settings)
    *filters, rest = resampling.split(operands)
    fixed(*filters)
    signals = [operand(build, each) for each in rest]
    return [add_antialias(build, x.shaped("ct"), parse(program), signals, resampling.ratio, filters)]


@rule("snakefuse.istft")
def istft(build: Builder, x: View, operands: Sequence[Tensor], *settings: Any) -> list[Value]:
    *framing, start, length, _ = settings
    fixed(*operands, *framing)
    if length is not None:
        raise UnsupportedError("it is given a length")
    return [inverse_stft(build, x, Framing(*framing), operands[0] if operands else None, start)]
