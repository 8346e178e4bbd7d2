"""An inverse STFT that is written out: `irfft`, a window, `fold`, a crop and a division by the window's envelope."""

from dataclasses import replace

import torch
from torch import Tensor

from snakefuse.frontends.torch.excerpts import frames_for
from snakefuse.frontends.torch.regions.region import Region, as_tensor, noise
from snakefuse.frontends.torch.rules.spectral import inverse_stft
from snakefuse.frontends.torch.trace import leaves
from snakefuse.frontends.torch.views import Complex, axes_of
from snakefuse.ir.graph import Value
from snakefuse.ir.length import Size
from snakefuse.ir.ops.spectral import Framing, Istft
from snakefuse.ir.types import require
from snakefuse.passes.fold import Builder

_CALLS = ("fft_irfft", "fold", "clamp", "clamp_min")  # a clamp may guard the envelope; loud input shows any other
_CASES = [(3, 1.0), (41, 1e6), (40, 1e-6)]  # rows, and their level


def recognise(build: Builder, region: Region) -> Value | None:
    if "div" not in region.call(region.end).name:
        return None
    source = region.source_of(region.call(region.core).refs[0])
    spectrum, whole = region.views[source], region.excerpt([region.end], [source], also=_CALLS)
    folds = [call for call in whole.calls.values() if call.name == "fold"]
    require(isinstance(spectrum.value, Complex) and bool(folds), "there is no kernel for it")
    assert isinstance(spectrum.value, Complex)
    n_fft, hop = (leaves(folds[0].kwargs.get(name) or folds[0].args[2])[-1] for name in ("kernel_size", "stride"))
    scaled = (call for index, call in whole.calls.items() if "mul" in call.name and index in region.on_values)
    window = next((each.flatten() for call in scaled for each in call.args if isinstance(each, Tensor)), None)
    bins, length = spectrum.value.real.channels, spectrum.value.real.length
    require(type(n_fft) is type(hop) is int and bins == n_fft // 2 + 1, "its frames are not the transform's")
    region.require_no_thresholds(whole, _CALLS)
    require(not whole.sliced_tables, "it reads a table by the length")
    require(max(whole.whole_numbers(["__getitem__", "narrow"]), default=0) <= n_fft, "it is cut to a fixed length")
    require(window is not None and len(window) == n_fft, "it has no window of that size")
    assert window is not None

    framing, axes = Framing(n_fft, hop, n_fft, False), axes_of(region.capture.seen[region.end], region.capture.sizes)
    require("t" in axes, "its result has no time axis")
    samples = region.shape(region.end)[axes.index("t")]
    crop = (framing.span(length.at(region.capture.sizes[0].frames)) - samples) // 2
    for rows, level in _CASES:
        size = Size(2 if "b" in spectrum.axes else 1, frames_for(length, rows))
        given = level * noise(size.batch, bins, length.at(size.frames), dtype=torch.complex64)
        (expected,) = Istft(framing, crop, None, onesided=True).compose(given, [window])
        region.check(whole, size, {source: given}, as_tensor(expected[:, None], axes))
    return inverse_stft(build, replace(spectrum, axes="bct"), framing, window.to(build.device), crop)
