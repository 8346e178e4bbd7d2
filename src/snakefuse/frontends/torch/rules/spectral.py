"""Complex numbers as pairs of signals, and the inverse STFT.

The inverse STFT is a transposed convolution with the windowed inverse DFT, divided by one with the squared window.
So it ends at each item's own length as any layer does. `stft` has no rule: models read the phase of empty bins, which
is rounding noise, so it stays the call that they made.
"""

import math
from typing import Any

import torch
from torch import Tensor

from snakefuse.frontends.torch.rules.table import fixed, operand, rule
from snakefuse.frontends.torch.views import Complex, View
from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import Value
from snakefuse.ir.ops.concat import Concat
from snakefuse.ir.ops.spectral import SMALLEST_ENVELOPE, Framing
from snakefuse.ir.types import UnsupportedError
from snakefuse.passes.fold import Builder

_LONG_HOP = 32


@rule("complex")
def from_parts(build: Builder, real: View, imag: View) -> Complex:
    return Complex(build.like(imag.signal, real.signal), build.like(real.signal, imag.signal))


@rule("polar")
def polar(build: Builder, abs: View, angle: View) -> Complex:
    return _polar(build, abs.signal, angle.signal)


def _polar(build: Builder, size: Value, angle: Value) -> Complex:
    return Complex(*(build.apply("mul", size, build.apply(op, angle)) for op in ("cos", "sin")))


def complex_arithmetic(build: Builder, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Complex:
    name = name.strip("_")
    if kwargs or name not in ("exp", "add", "radd", "mul", "rmul"):
        raise UnsupportedError("there is no kernel for it on complex numbers")
    (a, b), *others = (_as_complex(build, each) for each in args)
    if name == "exp":
        return _polar(build, build.apply("exp", a), b)
    ((c, d),) = others
    if name.endswith("add"):
        real, imaginary = build.apply("add", a, c), build.apply("add", b, d)
    else:
        real = build.apply("sub", build.apply("mul", a, c), build.apply("mul", b, d))
        imaginary = build.apply("add", build.apply("mul", a, d), build.apply("mul", b, c))
    return Complex(build.like(imaginary, real), build.like(real, imaginary))


def _as_complex(build: Builder, value: Any) -> Complex:
    if isinstance(value, complex):
        return Complex(build.scalar(value.real), build.scalar(value.imag))
    if isinstance(value, View) and isinstance(value.value, Complex):
        return value.value
    return Complex(operand(build, value), build.scalar(0))


@rule("istft")
def istft(
    build: Builder,
    input: View,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: None = None,
    return_complex: bool = False,
) -> Value:
    fixed(n_fft, hop_length, win_length, window)
    framing = Framing(n_fft, hop_length or n_fft // 4, win_length or n_fft, normalized)
    if length is not None or return_complex:
        raise UnsupportedError("it is given a length, or returns complex numbers")
    return inverse_stft(build, input, framing, window, n_fft // 2 if center else 0)


def inverse_stft(build: Builder, spectrum: View, framing: Framing, window: Tensor | None, crop: int) -> Value:
    parts = spectrum.value
    if not isinstance(parts, Complex) or not spectrum.axes.endswith("ct") or parts.real.channels != framing.bins:
        raise UnsupportedError("its spectrum is not a one-sided one over time")
    full = framing.full_window([] if window is None else [window], torch.float64, build.device).cpu()
    bins = torch.arange(framing.bins, dtype=torch.float64)[:, None]
    angles = bins * torch.arange(framing.n_fft) * (2 * math.pi / framing.n_fft)
    gains = torch.full_like(bins, framing.scale(is_inverse=True))
    gains[framing.mirrored_bins] *= 2
    basis = torch.cat([gains * angles.cos(), gains * -angles.sin()]) * full

    def overlap_add(frames: Value, weight: Tensor) -> Value:
        hop, weight = framing.hop, weight.to(build.device, torch.float32)
        if frames.channels > hop >= _LONG_HOP and framing.n_fft % hop == 0:
            # One output channel would leave most of a kernel idle. So each hop is first made as a row of channels.
            by_hop = weight.unflatten(1, (-1, hop)).mT
            frames = build.conv(frames, by_hop, None, ConvSpec(transposed=True), is_exact=True)
            weight = torch.eye(hop, device=build.device)
        return build.conv(frames, weight[:, None], None, ConvSpec(hop, crop, crop, transposed=True), is_exact=True)

    joined = build.add(Concat(), *parts)
    envelope = overlap_add(build.like(build.slice(joined, 0, 1), build.scalar(1)), full.square()[None])
    return build.apply("div", overlap_add(joined, basis), build.apply("max", envelope, SMALLEST_ENVELOPE))
