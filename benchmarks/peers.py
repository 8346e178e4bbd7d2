"""What snakefuse is measured against. Each peer prepares its inputs in its best layout and returns the call to time."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.cli.bench.measure import Contender
from snakefuse.cli.bench.workloads import Inputs, Workload, eager_snake


def _channels_last_conv(workload: Workload, inputs: Inputs) -> Callable[..., Tensor]:
    """Only torch's 2-D convolutions reach cuDNN's channels-last kernels."""
    x, weight = (tensor[:, :, None].contiguous(memory_format=torch.channels_last) for tensor in inputs[:2])
    geometry = {name: (int(name != "padding"), value) for name, value in workload.geometry.items()}
    return partial(F.conv2d if workload.op == "conv1d" else F.conv_transpose2d, x, weight, **geometry)


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    torch._dynamo.config.recompile_limit = 64  # one kernel for each shape
    # Inductor would start a compiler for every core, in each of the processes that prepare side by side.
    return torch.compile(function, dynamic=False, fullgraph=True, options={"compile_threads": 1})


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


def _cublas_alone(workload: Workload, inputs: Inputs, *, transposed: bool) -> Callable[[], Tensor]:
    """The same M×N×K with no epilogue, so its error means nothing. A convolution's input stands in for each tap."""
    x, weight = inputs.x, inputs.weight
    if workload.op == "conv1d":
        x = x[0].T.repeat(1, workload.taps)
        weight = weight.flatten(1).T
    return partial(torch.matmul, x.contiguous(), weight.T.contiguous().T if transposed else weight.contiguous())


CUBLAS_ALONE: dict[str, Contender] = {
    "K×N weight": partial(_cublas_alone, transposed=False),
    "N×K weight": partial(_cublas_alone, transposed=True),
}
