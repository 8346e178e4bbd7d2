"""The anti-aliased activation."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from snakefuse.expr.evaluate import working_dtype
from snakefuse.expr.program import parse
from snakefuse.ir.ops.antialias import Antialias, AntialiasBackward, Resampling
from snakefuse.ir.problem import TensorInfo
from snakefuse.ops.activation import FusedActivation
from snakefuse.ops.audio import AudioOp, reshaped
from snakefuse.ops.fusion import Pointwise, fuse
from snakefuse.ops.gradients import Backward, Gradients, Mask, Pullback
from snakefuse.ops.layout import check_axes, is_channels_last
from snakefuse.ops.shapes import (
    FLOATS,
    Shape,
    as_integer,
    check_broadcasts,
    check_floats,
    check_operands,
    dense_strides,
)


def antialias(
    x: Tensor,
    activation: Pointwise | None,
    *,
    up_filter: Tensor | None = None,
    down_filter: Tensor | None = None,
    ratio: int = 2,
) -> Tensor:
    """Upsample by `ratio`, apply any pointwise function, and downsample, as one kernel: BigVGAN's Activation1d.

    x is (B, C, T) or (C, T). A filter is (taps,) or (1, 1, taps) with a gain of 1, and is BigVGAN's by default.
    The result has x's shape, dtype and layout.
    """
    check_floats(x, "antialias")
    check_axes(x)
    ratio = as_integer(ratio, "ratio")
    filters = []
    for name, each in (("up_filter", up_filter), ("down_filter", down_filter)):
        if each is not None and not isinstance(each, Tensor):
            raise TypeError(f"{name} must be a tensor or None, got {type(each).__name__}")
        filters += [] if each is None else [each]

    resampling = ratio, up_filter is not None, down_filter is not None
    prepare = partial(_prepare, x, filters, activation, resampling)
    if x.dim() == 3 and type(activation) is FusedActivation:
        return _forward(x, [*filters, *activation._tensors], activation._signature, resampling, prepare=prepare)[0]
    operands, settings = prepare()
    if x.dim() == 3:
        return _forward(x, operands, *settings)[0]
    for operand in operands[len(filters) :]:
        check_broadcasts(operand, _upsampled(x, ratio), "activation")
    return _forward(x.unsqueeze(0), operands, *settings)[0].squeeze(0)


def _prepare(
    x: Tensor, filters: list[Tensor], activation: Pointwise | None, resampling: tuple[int, bool, bool]
) -> tuple[list[Tensor], tuple[Any, ...]]:
    """The op's operands and settings."""
    traced = fuse(activation, _upsampled(x, resampling[0]), x, -2, "activation")
    return filters + traced.operands, (traced.text, *resampling)


def _upsampled(x: Tensor, ratio: int) -> Shape:
    if ratio < 1:
        raise ValueError(f"ratio must be positive, got {ratio}")
    return (*x.shape[:-1], x.shape[-1] * ratio)


def _check_signal(resampling: Resampling, x: Tensor, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """Check x and the filters, and return the other operands."""
    check_floats(x, "antialias")
    if x.dim() != 3 or x.shape[1] == 0 or x.shape[2] == 0:
        raise ValueError(f"antialias needs at least one channel and one sample, got the shape {tuple(x.shape)}")
    up, down, rest = resampling.split(operands)
    for name, each, fewest in (("up_filter", up, resampling.ratio), ("down_filter", down, 1)):
        if each is None:
            continue
        if each.dtype not in FLOATS:
            raise TypeError(f"{name} must hold real floats, got the dtype {each.dtype}")
        if each.device != x.device:
            raise ValueError(f"{name} is on the device {each.device}, but x is on {x.device}")
        if not 1 <= each.dim() <= 3 or each.numel() != each.shape[-1] or each.shape[-1] < fewest:
            raise ValueError(
                f"{name} must have the shape (taps,) or (1, 1, taps), with at least {fewest} "
                f"taps at ratio {resampling.ratio}, got {tuple(each.shape)}"
            )
    return rest


def _like(x: Tensor) -> TensorInfo:
    return TensorInfo(tuple(x.shape), dense_strides(x.shape, is_channels_last(x)), x.dtype)


def _describe(operation: Antialias, x: Tensor, operands: Sequence[Tensor]) -> tuple[TensorInfo, ...]:
    program, upsampled = operation.program, _upsampled(x, operation.resampling.ratio)
    check_operands(program, _check_signal(operation.resampling, x, operands), upsampled, x.device, "activation")
    if len(program.outputs) != 1 or program.outputs[0].is_sum:
        raise ValueError("the activation must return exactly one tensor, and no sum")
    return (_like(x),)


def _describe_backward(operation: AntialiasBackward, x: Tensor, operands: Sequence[Tensor]) -> tuple[TensorInfo, ...]:
    gradient, *rest = _check_signal(operation.resampling, x, operands)
    if gradient.shape != x.shape or gradient.device != x.device:
        raise ValueError(
            f"the gradient must have x's shape and device, got {tuple(gradient.shape)} on {gradient.device}"
        )
    # The program sees the gradient upsampled, so one sample of it stands in.
    check_operands(operation.program, [gradient[..., :1], *rest], (*x.shape[:2], 1), x.device, "activation")
    total = TensorInfo(tuple(x.shape[:2]), dense_strides(x.shape[:2], False), working_dtype(x.dtype))
    return tuple(total if output.is_sum else _like(x) for output in operation.program.outputs)


def _plan(settings: Sequence[Any], inputs: Sequence[Tensor], live: Mask, needed: Mask) -> Backward | None:
    """One kernel, unless a filter is being trained, or the activation reads a tensor that varies in time."""
    (text, *resampling_settings), x = settings, inputs[0]
    resampling = Resampling(*resampling_settings)
    *_, operands = resampling.split(inputs[1:])
    filters = list(inputs[1 : len(inputs) - len(operands)])
    if any(needed[1 : 1 + len(filters)]) or any(each.dim() and each.shape[-1] != 1 for each in operands):
        return None
    upsampled, wanted = _upsampled(x, resampling.ratio), [needed[0], *needed[1 + len(filters) :]]
    pullback = Pullback.plan(text, upsampled, working_dtype(x.dtype), operands, live, wanted, may_pass=False)
    if pullback is None:
        return None
    shapes = tuple(tensor.shape for tensor in (x, *operands))  # x's is the seed's
    read = (*[each.shape for each in filters], *[shapes[index] for index in pullback.derivative.reads])
    return partial(_gradients, pullback, len(filters), read, tuple(resampling_settings))


def _gradients(
    pullback: Pullback,
    filter_count: int,
    shapes: tuple[Shape, ...],
    resampling: tuple[int, bool, bool],
    inputs: Sequence[Tensor],
    seeds: Gradients,
) -> Gradients:
    """`shapes` are those of the kernel's operands. The saved ones may lack some axes."""
    x, filters, operands = inputs[0], inputs[1 : 1 + filter_count], inputs[1 + filter_count :]

    def launch(text: str, tensors: list[Tensor]) -> list[Tensor]:
        given, settings = [*filters, *tensors], (text, *resampling)
        return _backward(x, given, settings, shapes, prepare=lambda: (reshaped(given, shapes), settings))

    dx, *found = pullback.run(seeds, operands, launch)
    return [dx, *[None] * filter_count, *found]


_SCHEMA = "str program, int ratio, bool is_up_given, bool is_down_given"
_forward = AudioOp(
    "antialias", _SCHEMA, lambda text, *rest: Antialias(parse(text), Resampling(*rest)), _describe, backward=_plan
)
_backward = AudioOp(
    "antialias_backward",
    _SCHEMA,
    lambda text, *rest: AntialiasBackward(parse(text), Resampling(*rest)),
    _describe_backward,
)
