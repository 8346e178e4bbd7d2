"""Recognises the anti-aliased activation by its structure; reference/antialias.py has the formulas.

replicate, depthwise transposed convolution, crop, any pointwise function, replicate, strided depthwise convolution
"""

from typing import TypeGuard

import torch
from torch import Tensor

from snakefuse.frontends.torch import ir
from snakefuse.frontends.torch.length import ONE, Length
from snakefuse.frontends.torch.programs import program_of, stretch_of
from snakefuse.reference.antialias import default_taps, kaiser_sinc


def as_antialias(down: ir.Conv) -> ir.Antialias | None:
    """The whole of it, if `down` is its last step."""
    ratio, taps, (padded,) = down.spec.stride, down.weight.shape[2], down.inputs
    if down.spec.transposed or down.spec.left or not _replicates(padded, (taps - 1) // 2, taps // 2):
        return None
    (activated,) = padded.inputs
    everything = ir.ancestry([activated], through=ir.Map)
    sources = [each for each in everything if each.length != ONE and not isinstance(each, ir.Map)]
    if len(sources) != 1 or not isinstance(up := sources[0], ir.Conv) or not up.spec.transposed:
        return None

    taps, (extended,) = up.weight.shape[2], up.inputs
    margin = taps // ratio - 1
    if up.spec.stride != ratio or not is_supported(taps, ratio) or not _replicates(extended, margin, margin):
        return None
    (x,) = extended.inputs
    if (up.spec.left, up.length, down.length) != (margin * ratio + (taps - ratio) // 2, x.length * ratio, x.length):
        return None
    if not (_is_one_filter(up, x.channels) and _is_one_filter(down, x.channels)):
        return None

    # The operator's upsampler has a gain of `ratio`, which models apply to the filter or just after it.
    upsampled: ir.Signal = up
    up_filter = up.weight[0, 0].float() / ratio
    users = [each for each in everything if isinstance(each, ir.Map) and up in each.inputs]
    if len(users) == 1 and users[0].op == "mul" and ratio in (getattr(each, "value", 0) for each in users[0].inputs):
        upsampled, up_filter = users[0], up_filter * ratio
    stretch = stretch_of([activated], lambda each: each is not upsampled)
    if not stretch.is_whole:
        return None
    program, operands = program_of(stretch, upsampled, [(activated, None)])
    return ir.Antialias(
        *(x.channels, x.length, (x, *operands), down.scope.rpartition(".")[0]),
        program=program,
        ratio=ratio,
        up=unless_default(up_filter, ratio),
        down=unless_default(down.weight[0, 0], ratio),
    )


def is_supported(up_taps: int, ratio: int) -> bool:
    """Other upsamplers read zeros past their padding, which a ragged item does not have there."""
    return up_taps % ratio == 0 and up_taps >= 2 * ratio


def unless_default(taps: Tensor, ratio: int) -> Tensor | None:
    """Kernels have the default filter compiled in, which is faster."""
    taps, default = taps.float().flatten(), kaiser_sinc(default_taps(ratio), ratio, torch.float32, taps.device)
    return None if taps.shape == default.shape and torch.allclose(taps, default, rtol=0, atol=1e-7) else taps.clone()


def _replicates(signal: ir.Signal, left: int, right: int) -> TypeGuard[ir.Pad]:
    return isinstance(signal, ir.Pad) and (signal.mode, signal.left, signal.right) == (
        "replicate",
        left,
        Length.of(right),
    )


def _is_one_filter(conv: ir.Conv, channels: int) -> bool:
    is_depthwise = conv.spec.groups == conv.channels == channels and conv.weight.shape[1] == 1
    return (
        is_depthwise and conv.bias is None and conv.spec.dilation == 1 and bool((conv.weight == conv.weight[0]).all())
    )
