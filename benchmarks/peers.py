"""What snakefuse is measured against. Each peer prepares its inputs in its best layout and returns the call to time."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.bench.workloads import Inputs, Workload, eager_snake


def _channels_last_conv(workload: Workload, inputs: Inputs) -> Callable[..., Tensor]:
    """Only torch's 2-D convolutions reach cuDNN's channels-last kernels."""
    x, weight = (tensor[:, :, None].contiguous(memory_format=torch.channels_last) for tensor in inputs[:2])
    geometry = {name: (int(name != "padding"), value) for name, value in workload.geometry.items()}
    return partial(F.conv2d if workload.op == "conv1d" else F.conv_transpose2d, x, weight, **geometry)


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    torch._dynamo.config.recompile_limit = 64  # one kernel for each shape
    return torch.compile(function, dynamic=False, fullgraph=True)


def _bias_and_snake(y: Tensor, bias: Tensor, alpha: Tensor) -> Tensor:
    return eager_snake(y + bias, alpha)


def eager_channels_last(workload: Workload, inputs: Inputs) -> Callable[[], Tensor]:
    conv, alpha = _channels_last_conv(workload, inputs), inputs.alpha[:, None, None]
    return lambda: eager_snake(conv(inputs.bias), alpha)


def cudnn_and_compiled_snake(workload: Workload, inputs: Inputs) -> Callable[[], Tensor]:
    conv, bias, alpha = _channels_last_conv(workload, inputs), inputs.bias[:, None, None], inputs.alpha[:, None, None]
    return lambda: _compiled(_bias_and_snake)(conv(), bias, alpha)


def cublas_and_compiled_snake(workload: Workload, inputs: Inputs) -> Callable[[], Tensor]:
    return lambda: _compiled(eager_snake)(inputs.x @ inputs.weight, inputs.alpha)


def cublas_alone(workload: Workload, inputs: Inputs) -> Callable[[], Tensor]:
    """It leaves Snake out, so its error means nothing."""
    return partial(torch.matmul, inputs.x, inputs.weight)
