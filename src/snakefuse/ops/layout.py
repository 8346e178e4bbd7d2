"""The two layouts of a (B, C, T) tensor."""

import torch
from torch import Tensor


def channels_last(x: Tensor) -> Tensor:
    """The same (B, C, T) or (C, T) values, stored with channels adjacent: the layout that the kernels are fastest on.

    Operators answer in their input's layout, so one call at the start of a model is enough.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    check_axes(x)
    if is_channels_last(x) and x.transpose(-1, -2).is_contiguous():
        return x
    # Not .contiguous(), which leaves a tensor with one channel or one sample as it is, with no trace of the request.
    return x.transpose(-1, -2).clone(memory_format=torch.contiguous_format).transpose(-1, -2)


def check_axes(x: Tensor) -> None:
    if x.dim() not in (2, 3):
        raise ValueError(f"x must be (batch, channels, time) or (channels, time), got the shape {tuple(x.shape)}")


def is_channels_last(x: Tensor) -> bool:
    channel, time = x.stride(-2), x.stride(-1)
    if channel == time:
        return x.shape[-2] == 1 and x.shape[-1] > 1
    return 0 < channel < time
