"""Recognises the anti-aliased activation by its structure; ir/ops/antialias.py has the formulas.

replicate, depthwise transposed convolution, crop, any pointwise function, replicate, strided depthwise convolution
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from snakefuse.expr.program import Program
from snakefuse.ir.graph import GraphBuilder, Value, ancestry
from snakefuse.ir.length import Length
from snakefuse.ir.ops.antialias import Antialias, Resampling, default_taps, is_supported, kaiser_sinc
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.ops.pad import Pad
from snakefuse.ir.ops.primitive import Primitive
from snakefuse.ir.ops.sources import Scalar
from snakefuse.passes.programs import program_of, stretch_of


def as_antialias(build: GraphBuilder, down: Value) -> Value | None:
    """The whole of it, if the convolution `down` is its last step."""
    assert isinstance(down.op, Conv)
    (padded, down_weight, *_), spec = down.inputs, down.op.spec
    ratio, taps = spec.stride, down_weight.type.shape[2]
    if spec.transposed or spec.left or not _replicates(padded, (taps - 1) // 2, taps // 2):
        return None
    (activated,) = padded.inputs
    everything = ancestry([activated], through=Primitive)
    sources = [Value(node) for node in everything if node.types[0].is_timed and not isinstance(node.op, Primitive)]
    if len(sources) != 1 or not isinstance(conv := sources[0].op, Conv) or not conv.spec.transposed:
        return None

    (up,), (extended, up_weight, *_) = sources, sources[0].inputs
    taps = up_weight.type.shape[2]
    margin = taps // ratio - 1
    if conv.spec.stride != ratio or not is_supported(taps, ratio) or not _replicates(extended, margin, margin):
        return None
    (x,) = extended.inputs
    if (conv.spec.left, up.length, down.length) != (margin * ratio + (taps - ratio) // 2, x.length * ratio, x.length):
        return None
    if not (_is_one_filter(build, up, x.channels) and _is_one_filter(build, down, x.channels)):
        return None

    # The operator's upsampler has a gain of `ratio`, which models apply to the filter or just after it.
    upsampled, up_filter = up, build.tensor_of(up_weight)[0, 0].float() / ratio
    users = [node for node in everything if isinstance(node.op, Primitive) and up in node.inputs]
    if len(users) == 1 and users[0].op.name == "mul" and Scalar(ratio) in (each.op for each in users[0].inputs):
        upsampled, up_filter = Value(users[0]), up_filter * ratio
    stretch = stretch_of([activated], lambda each: each != upsampled)
    if not stretch.is_whole:
        return None
    program, operands = program_of(stretch, upsampled, [(activated, None)])
    label, build.label = build.label, build.label.rpartition(".")[0]
    result = add_antialias(build, x, program, operands, ratio, [up_filter, build.tensor_of(down_weight)[0, 0]])
    build.label = label
    return result


def add_antialias(
    build: GraphBuilder,
    x: Value,
    program: Program,
    operands: Sequence[Value],
    ratio: int,
    filters: Sequence[Tensor | None],
) -> Value:
    """`filters` are the upsampler's and the downsampler's. Kernels are faster with the default one built in."""
    up, down = (None if each is None or _is_default(each, ratio) else each.float().flatten() for each in filters)
    given = [build.weight("filter", each) for each in (up, down) if each is not None]
    return build.add(Antialias(program, Resampling(ratio, up is not None, down is not None)), x, *given, *operands)


def _is_default(taps: Tensor, ratio: int) -> bool:
    taps, default = taps.float().flatten(), kaiser_sinc(default_taps(ratio), ratio, torch.float32, taps.device)
    return taps.shape == default.shape and torch.allclose(taps, default, rtol=0, atol=1e-7)


def _replicates(value: Value, left: int, right: int) -> bool:
    pad = value.op
    return isinstance(pad, Pad) and (pad.mode, pad.left, pad.all_right) == ("replicate", left, Length.of(right))


def _is_one_filter(build: GraphBuilder, value: Value, channels: int) -> bool:
    conv, weight = value.op, build.tensor_of(value.inputs[1])
    assert isinstance(conv, Conv)
    is_depthwise = conv.spec.groups == value.channels == channels and weight.shape[1] == 1
    return is_depthwise and not conv.has_bias and conv.spec.dilation == 1 and bool((weight == weight[0]).all())
