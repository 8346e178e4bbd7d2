"""pad1d."""

import math
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from snakefuse.geometry import PADDING_MODES
from snakefuse.ir.ops.pad import Pad
from snakefuse.ir.problem import TensorInfo
from snakefuse.ops.audio import AudioOp
from snakefuse.ops.layout import is_channels_last
from snakefuse.ops.shapes import as_integer, check_dense, check_padding_fits, dense_strides


def pad1d(x: Tensor, padding: Sequence[int], mode: str = "zeros", value: float = 0.0) -> Tensor:
    """Pad the last axis by `(left, right)`, as F.pad does, and keep x's layout. A negative amount crops.

    `mode` is "zeros" or "constant", which fill with `value`, or "reflect", "replicate" or "circular".
    """
    check_dense(x, "pad1d")
    if not isinstance(padding, (tuple, list)) or len(padding) != 2:
        raise ValueError(f"padding must be (left, right), got {padding!r}")
    if not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"value must be a number, got {type(value).__name__}")
    if not isinstance(mode, str):
        raise TypeError(f"mode must be a string, got {type(mode).__name__}")
    left, right = as_integer(padding[0], "the left padding"), as_integer(padding[1], "the right padding")
    if mode == "circular" and x.dim() and (left < 0 or right < 0):
        # In this mode alone torch crops first, and wraps what is left.
        start, end = torch.sym_max(-left, 0), x.shape[-1] + torch.sym_min(right, 0)
        if start <= end:
            x, left, right = x[..., start:end], torch.sym_max(left, 0), torch.sym_max(right, 0)
    return _op(x, [], left, right, "zeros" if mode == "constant" else mode, float(value))[0]


def _describe(pad: Pad, x: Tensor, operands: Sequence[Tensor]) -> tuple[TensorInfo, ...]:
    if pad.mode not in PADDING_MODES:
        raise ValueError(f"mode must be one of constant, {', '.join(PADDING_MODES)}, got {pad.mode!r}")
    if pad.value != 0 and pad.mode != "zeros":
        raise ValueError(f"{pad.mode} padding takes no value, got {pad.value}")
    if x.is_floating_point() and torch.finfo(x.dtype).max < abs(pad.value) < math.inf:
        raise ValueError(f"value={pad.value} is too large for the dtype {x.dtype}")
    if x.dim() == 0:
        raise ValueError("pad1d needs a tensor with a time axis, got one with no axes")
    length = x.shape[-1]
    check_padding_fits(pad.mode, pad.left, pad.right, length)
    if pad.left < -length or pad.right < -length or length + pad.left + pad.right < 0:
        raise ValueError(f"padding of ({pad.left}, {pad.right}) crops more than the input's {length} samples")
    shape = (*x.shape[:-1], length + pad.left + pad.right)
    return (TensorInfo(shape, dense_strides(shape, x.dim() > 1 and is_channels_last(x)), x.dtype),)


_op = AudioOp("pad1d", "SymInt left, SymInt right, str mode, float value", Pad, _describe, adjoint=Pad.adjoint)
