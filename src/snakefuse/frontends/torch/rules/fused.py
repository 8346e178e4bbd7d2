"""snakefuse's own operators, by the schemas of their torch.library ops."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from snakefuse.expr.program import parse
from snakefuse.frontends.torch.antialias import is_supported, unless_default
from snakefuse.frontends.torch.builder import Builder
from snakefuse.frontends.torch.ir import Signal, UnknownError
from snakefuse.frontends.torch.length import ONE
from snakefuse.frontends.torch.rules import layers, layout
from snakefuse.frontends.torch.rules.spectral import inverse_stft
from snakefuse.frontends.torch.rules.table import fixed, operand, rule
from snakefuse.frontends.torch.views import View
from snakefuse.geometry import ConvSpec
from snakefuse.reference.antialias import Resampling
from snakefuse.reference.spectral import Framing


def _inline(build: Builder, text: str, x: Signal, operands: Sequence[Any]) -> list[Signal]:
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
) -> list[Signal]:
    fixed(weight, bias, *geometry)
    split, spec = parse(prologue).operand_count, ConvSpec(*geometry[:-1])._replace(transposed=is_transposed)
    (before,) = _inline(build, prologue, x.shaped("ct"), operands[:split])
    return _inline(build, epilogue, build.conv(before, weight, bias, spec), operands[split:])


rule("snakefuse.conv1d")(partial(_convolution, False))
rule("snakefuse.conv_transpose1d")(partial(_convolution, True))


@rule("snakefuse.linear")
def linear(
    build: Builder, x: View, weight: Tensor, bias: Tensor | None, operands: Sequence[Any], prologue: str, epilogue: str
) -> list[Signal]:
    return _without_sums(build, epilogue, layers.linear(build, x, weight, bias), operands)


@rule("snakefuse.pointwise")
def pointwise(build: Builder, x: View, operands: Sequence[Any], program: str, name: str) -> list[Signal]:
    return (_inline if x.axes.endswith("t") else _without_sums)(build, program, x.signal, operands)


def _without_sums(build: Builder, text: str, x: Signal, operands: Sequence[Any]) -> list[Signal]:
    if any(output.is_sum for output in parse(text).outputs):
        raise UnknownError("it sums over another axis than time")
    return _inline(build, text, x, operands)


@rule("snakefuse.pad1d")
def pad1d(build: Builder, x: View, operands: Any, left: Any, right: Any, mode: str, value: float) -> list[Signal]:
    return [layout.pad(build, x, (left, right), mode, value)]


@rule("snakefuse.antialias")
def antialias(build: Builder, x: View, operands: Sequence[Any], program: str, *settings: Any) -> list[Signal]:
    resampling = Resampling(*settings)
    *filters, rest = resampling.split(operands)
    fixed(*filters)
    signals, ratio = [operand(build, each) for each in rest], resampling.ratio
    if not is_supported(resampling.taps(operands)[0], ratio) or any(each.length != ONE for each in signals):
        raise UnknownError("its filter is no multiple of its ratio, or its activation reads a signal")
    up, down = (None if each is None else unless_default(each, ratio) for each in filters)
    return [build.antialias(x.shaped("ct"), parse(program), signals, ratio, up, down)]


@rule("snakefuse.istft")
def istft(build: Builder, x: View, operands: Sequence[Tensor], *settings: Any) -> list[Signal]:
    *framing, start, length, _ = settings
    fixed(*operands, *framing)
    if length is not None:
        raise UnknownError("it is given a length")
    return [inverse_stft(build, x, Framing(*framing), operands[0] if operands else None, start)]
