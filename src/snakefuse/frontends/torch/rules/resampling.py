"""Upsampling, pooling and steps in time. Each is a convolution of every channel by itself, in fp32."""

from functools import partial, reduce
from typing import Any

import torch

from snakefuse.frontends.filters import every, filtered, repeated
from snakefuse.frontends.torch.rounding import CHECKED_SAMPLES, picks_whole_frames
from snakefuse.frontends.torch.rules.table import rule, single
from snakefuse.frontends.torch.views import View
from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import Value
from snakefuse.ir.length import Length, Rounding
from snakefuse.ir.types import UnsupportedError, require
from snakefuse.passes.fold import Builder
from snakefuse.passes.phases import increments


@rule("interpolate")
def interpolate(build: Builder, input: View, scale_factor: Any, mode: str, size: Any = None, **options: Any) -> Value:
    require(len(input.axes) == 3 and mode in ("nearest", "nearest-exact", "linear"), "there is no kernel for it")
    x = input.shaped("ct")
    factor: float
    if size is not None:
        (size,) = size if isinstance(size, (tuple, list)) else (size,)
        factor = size.slope * x.length.divisor // (x.length.slope * size.divisor) if isinstance(size, Length) else 0
        require(mode == "linear" and size == x.length * factor, "it resamples to a size, and not by a factor")
    else:
        factor = float(single(scale_factor))
    if mode == "linear":
        require(not options.get("align_corners"), "with aligned corners, each sample depends on the whole length")
        return _linear_up(build, x, _whole(factor)) if factor >= 1 else _linear_down(build, x, factor)

    result, settings = repeated(build, x, _whole(factor)), {"scale_factor": factor, "mode": mode, **options}
    reason = "torch's rounding takes some samples from the wrong frame"
    checked, length = CHECKED_SAMPLES // int(factor), x.length
    require(picks_whole_frames(checked, int(factor), settings), reason)

    def agrees(frames: int) -> bool:
        return length.at(frames) <= checked or picks_whole_frames(length.at(frames), int(factor), settings)

    build.roundings.append(Rounding(agrees, reason))
    return result


@rule("repeat_interleave")
def repeat_interleave(build: Builder, input: View, repeats: int, dim: int) -> Value:
    x = input.signal
    require(input.axis(dim) in "ct" and isinstance(repeats, int), "only whole frames or channels can be repeated")
    if input.axis(dim) == "t":
        return repeated(build, x, repeats)
    ones = torch.ones(x.channels * repeats, 1, 1, device=build.device)
    return build.conv(x, ones, None, ConvSpec(groups=x.channels), is_exact=True)


@rule("avg_pool1d")
def average_pool(
    build: Builder,
    input: View,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    taps, padding = single(kernel_size), single(padding)
    require(not ceil_mode and (count_include_pad or not padding), "its windows differ in size")
    spec = ConvSpec(single(stride or taps), padding, padding)
    return filtered(build, input.shaped("ct"), torch.full((taps,), 1 / taps), spec)


@rule("max_pool1d")
def max_pool(
    build: Builder,
    input: View,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    x, taps, padding, dilation = input.shaped("ct"), single(kernel_size), single(padding), single(dilation)
    require(not (ceil_mode or return_indices) and taps <= 8 and dilation == 1, "its window is long or uneven")
    x = build.pad(x, padding, x.length + 2 * padding, "replicate")  # a copy changes no maximum
    shifted = (build.pad(x, -tap, x.length - (taps - 1)) for tap in range(taps))
    return every(build, reduce(partial(build.apply, "max"), shifted), single(stride or taps))


def _linear_up(build: Builder, x: Value, factor: int) -> Value:
    """Each row's copies, plus a share of the step from the row before or to the row after. Written so, the copies of
    an oscillator's phase can be taken modulo a turn."""
    if steps := increments(build, x):
        steps = build.pad(build.pad(steps, -1, x.length - 1), 1, x.length + 1)
    else:
        padded = build.pad(x, 1, x.length + 2, "replicate")
        steps = filtered(build, padded, torch.tensor([-1.0, 1.0]), ConvSpec())
    offsets = (torch.arange(factor) + 0.5) / factor - 0.5
    shares = torch.cat([offsets.clamp(min=0), offsets.clamp(max=0)])
    between = filtered(build, steps, shares, ConvSpec(factor, factor, factor, transposed=True))
    return build.apply("add", repeated(build, x, factor), between)


def _linear_down(build: Builder, x: Value, factor: float) -> Value:
    """The middle of each run of rows."""
    step = _whole(round(1 / factor, 6))
    length, reason = x.length, "it computes a size in floats, which round otherwise here"
    build.roundings.append(
        Rounding(lambda frames: int(length.at(frames) * factor) == length.at(frames) // step, reason)
    )
    skipped, taps = (step - 1) // 2, 2 - step % 2
    middles = build.pad(x, -skipped, x.length - 2 * skipped)
    return filtered(build, middles, torch.full((taps,), 1 / taps), ConvSpec(step))


def _whole(factor: float) -> int:
    if factor != int(factor):
        raise UnsupportedError(f"the factor {factor} is not whole")
    return int(factor)
