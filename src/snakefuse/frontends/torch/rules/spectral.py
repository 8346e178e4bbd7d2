"""Complex numbers as pairs of signals, and the inverse STFT.

The inverse STFT is a transposed convolution with the windowed inverse DFT, divided by one with the squared window.
So it ends at each item's own length as any layer does. A short STFT is a convolution too. The phase of a quiet bin
turns on torch's own rounding, so where a model reads that, the STFT and all before it stay the calls that it made,
unless it is asked to leave nothing in torch.
"""

import math
from typing import Any

import torch
from torch import Tensor

from snakefuse.frontends.torch.rules.table import fixed, operand, rule
from snakefuse.frontends.torch.views import Complex, Stacked, View
from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import Value
from snakefuse.ir.ops.angle import Angle
from snakefuse.ir.ops.concat import Concat
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.ops.spectral import SMALLEST_ENVELOPE, Framing
from snakefuse.ir.types import UnsupportedError, require
from snakefuse.passes.fold import Builder

_LONG_HOP = 32
_LONGEST_STFT = 64  # past which torch's FFT is quicker than a product


@rule("complex")
def from_parts(build: Builder, real: View, imag: View) -> Complex:
    return Complex(build.like(imag.signal, real.signal), build.like(real.signal, imag.signal))


@rule("real")
def real_part(build: Builder, input: View) -> Value:
    return _as_complex(build, input).real


@rule("imag")
def imaginary_part(build: Builder, input: View) -> Value:
    return _as_complex(build, input).imaginary


@rule("view_as_real")
def both_parts(build: Builder, input: View) -> Stacked:
    return Stacked(_as_complex(build, input), len(input.axes), len(input.axes) + 1)


@rule("polar")
def polar(build: Builder, abs: View, angle: View) -> Complex:
    return _polar(build, abs.signal, angle.signal)


def polar_part(build: Builder, name: str, input: View) -> Value:
    require(
        build.takes_spectra, "a quiet bin's phase turns on torch's own rounding, so only strict=True takes a spectrum"
    )
    parts = _as_complex(build, input)
    if name == "angle":
        return build.add(Angle(), *parts)
    return build.apply("sqrt", build.apply("add", *(build.apply("mul", each, each) for each in parts)))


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


@rule("stft")
def stft(
    build: Builder,
    input: View,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: None = None,
) -> Complex | Stacked:
    fixed(n_fft, hop_length, win_length, window)
    require(n_fft <= _LONGEST_STFT and onesided is not False and not align_to_window, "there is no kernel for it")
    framing, x = Framing(n_fft, hop_length or n_fft // 4, win_length or n_fft, normalized), input.shaped("t")
    require(x.channels == 1, "it transforms several channels")
    margin, mode = n_fft // 2 * center, "zeros" if pad_mode == "constant" else pad_mode
    weight = (_waves(build, framing, window) * framing.scale(is_inverse=False)).to(build.device, torch.float32)
    spec = ConvSpec(framing.hop, margin, margin, padding_mode=mode)
    both = build.conv(x, weight[:, None], None, spec, is_exact=True)
    parts = Complex(*(build.slice(both, start, framing.bins) for start in (0, framing.bins)))
    return parts if return_complex else Stacked(parts, len(input.axes) + 1, len(input.axes) + 2)


def _waves(build: Builder, framing: Framing, window: Tensor | None) -> Tensor:
    """(2 × bins, n_fft) in float64 on the CPU: the windowed DFT's real parts, and then its imaginary ones."""
    full = framing.full_window([] if window is None else [window], torch.float64, build.device).cpu()
    bins, samples = (torch.arange(each, dtype=torch.float64, device="cpu") for each in (framing.bins, framing.n_fft))
    angles = bins[:, None] * samples * (2 * math.pi / framing.n_fft)
    waves = torch.cat([angles.cos(), -angles.sin()])
    return waves.masked_fill(waves.abs() < 1e-9, 0) * full  # the last bin is real, which its phase would show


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
    waves = _waves(build, framing, window)
    gains = waves.new_full((framing.bins, 1), framing.scale(is_inverse=True))
    gains[framing.mirrored_bins] *= 2
    basis, full = gains.repeat(2, 1) * waves, waves[0]

    joined, hop = build.add(Concat(), *parts), framing.hop
    ones = build.like(build.slice(joined, 0, 1), build.scalar(1))
    weights = [each.to(build.device, torch.float32) for each in (basis, full.square()[None])]
    by_sample = ConvSpec(hop, crop, crop, transposed=True)
    if not (joined.channels > hop >= _LONG_HOP and framing.n_fft % hop == 0):
        envelope = build.conv(ones, weights[1][:, None], None, by_sample, is_exact=True)
        return _over(build, build.conv(joined, weights[0][:, None], None, by_sample, is_exact=True), envelope)

    # One output channel would leave most of a kernel idle. So each hop is first made as a row of channels.
    by_hop, weights = ConvSpec(transposed=True), [each.unflatten(1, (-1, hop)).mT for each in weights]
    op = Conv("conv_transpose1d", by_hop, is_exact=True, is_inverse_dft=True)
    hops = build.add(op, joined, build.weight("weight", weights[0]))
    hops = _over(build, hops, build.conv(ones, weights[1], None, by_hop, is_exact=True))
    return build.conv(hops, torch.eye(hop, device=build.device)[:, None], None, by_sample, is_exact=True)


def _over(build: Builder, signal: Value, envelope: Value) -> Value:
    return build.apply("div", signal, build.apply("max", envelope, SMALLEST_ENVELOPE))
