"""ATen's operators, which exported programs and TorchScript call, spelt as the torch functions that the rules know."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_TO_THE_END = 2**62  # or more, in a slice
# These take ATen's arguments, in its order.
_METHODS = (
    "abs chunk clamp clamp_max clamp_min clone contiguous cos cumsum detach erf exp expand flatten flip floor log"
)
_METHODS += " log1p matmul maximum mean minimum narrow neg permute pow reciprocal relu relu_ repeat repeat_interleave"
_METHODS += " reshape rsqrt select sigmoid sin size split sqrt square squeeze sum tanh tanh_ transpose type_as unbind"
_METHODS += " unflatten unsqueeze view add add_ sub sub_ mul mul_ div div_ lt le gt ge masked_fill dim"
_FUNCTIONS = "cat conv1d conv_transpose1d ones_like rand_like randn randn_like stack where zeros_like"
_FUNCTIONAL = "avg_pool1d dropout gelu glu hardtanh leaky_relu linear mish pad prelu silu softplus"


def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    end = None if type(end) is int and end >= _TO_THE_END else end
    start = None if type(start) is int and start == 0 else start
    index = (*[slice(None)] * (dim % x.dim()), slice(start, end, None if step == 1 else step))
    return x[index]


def _convolution(x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Tensor:
    stride, padding, dilation, is_transposed, output_padding, groups = settings[:6]
    if weight.dim() != 3:
        return torch.convolution(x, weight, bias, *settings[:6])
    if is_transposed:
        return torch.conv_transpose1d(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return torch.conv1d(x, weight, bias, stride, padding, dilation, groups)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return F.elu(x, alpha) if scale == input_scale == 1 else torch._C._nn.elu(x, alpha, scale, input_scale)


def _upsampled(x: Tensor, size: Any, factors: Any = None) -> Tensor:
    return F.interpolate(x, size) if size else F.interpolate(x, scale_factor=factors[0])


_SPELLINGS: dict[str, Callable[..., Any]] = {
    **{name: getattr(Tensor, name) for name in _METHODS.split()},
    **{name: getattr(torch, name) for name in _FUNCTIONS.split()},
    **{name: getattr(F, name) for name in _FUNCTIONAL.split()},
    "_convolution": _convolution,
    "convolution": _convolution,
    "elu": _elu,
    "slice": _slice,
    "sym_size": Tensor.size,
    "split_with_sizes": Tensor.split,
    "upsample_nearest1d": _upsampled,
    "leaky_relu_": lambda x, slope=0.01: F.leaky_relu(x, slope, inplace=True),
    "embedding": lambda weight, codes, *training_options: F.embedding(codes, weight),
    "layer_norm": lambda x, shape, *others: F.layer_norm(x, shape, *others[:3]),
    "group_norm": lambda x, groups, *others: F.group_norm(x, groups, *others[:3]),
    "batch_norm": lambda x, gain, bias, mean, var, *others: F.batch_norm(x, mean, var, gain, bias, *others[:3]),
    "instance_norm": lambda x, gain, bias, mean, var, *others: F.instance_norm(x, mean, var, gain, bias, *others[:3]),
    "_assert_tensor_metadata": lambda *args, **kwargs: None,  # each call's arguments are checked anyway
}


def spelling_of(operator: Any) -> Callable[..., Any] | None:
    is_aten = isinstance(operator, torch._ops.OpOverload) and operator.namespace == "aten"
    return _SPELLINGS.get(operator.overloadpacket.__name__) if is_aten else None
