"""The peer that cuDNN fuses itself: conv, bias and Snake as one graph, through the nvidia-cudnn-frontend package."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse.cli.bench.measure import Contender
from snakefuse.cli.bench.workloads import Inputs, Workload

# Building a plan compiles a kernel. They come in the order that cuDNN's heuristics rank them.
MOST_PLANS, MOST_CPU_SECONDS = 16, 25


class _Graph(NamedTuple):
    graph: Any
    handle: int
    tensors: tuple[Any, ...]  # x, weight, bias, alpha, 1 / alpha and y


def candidates(workload: Workload) -> dict[str, Contender]:
    """Each engine plan that builds."""
    import cudnn

    torch.cuda.synchronize()  # cuDNN is to find torch's context
    fused = _describe(workload, cudnn.create_handle())
    graph = fused.graph
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    graph.check_support()

    plans: dict[str, Contender] = {}
    deadline = time.process_time() + MOST_CPU_SECONDS  # a clock that stops while the process is suspended
    for index in range(graph.get_execution_plan_count()):
        if len(plans) == MOST_PLANS or (plans and time.process_time() > deadline):
            break
        try:
            graph.build_plan_at_index(index)
        except Exception as error:  # the heuristics offer plans that their engine then refuses
            print(f"{workload.name}: cuDNN refused plan {index}: {str(error)[:200]!r}", file=sys.stderr)
        else:
            plans[f"plan {index}"] = partial(_prepare, fused, index)
    print(f"{workload.name}: built {len(plans)} of cuDNN's {graph.get_execution_plan_count()} plans", file=sys.stderr)
    return plans


def _describe(workload: Workload, handle: int) -> _Graph:
    """A 2-D convolution of height 1, channels last. Everything between its ends is fp32."""
    import cudnn

    half, single = cudnn.data_type.HALF, cudnn.data_type.FLOAT
    graph = cudnn.pygraph(io_data_type=half, intermediate_data_type=single, compute_data_type=single, handle=handle)

    def layout(items: int, channels: int, width: int) -> dict[str, list[int]]:
        return {"dim": [items, channels, 1, width], "stride": [width * channels, 1, width * channels, channels]}

    x = graph.tensor(**layout(1, workload.channels, workload.length))
    weight = graph.tensor(**layout(workload.columns, workload.channels, workload.taps))
    bias, alpha, inverse = (graph.tensor(**layout(1, workload.columns, 1), data_type=single) for _ in range(3))
    geometry = {"padding": [0, workload.geometry["padding"]], "stride": [1, 1], "dilation": [1, workload.dilation]}
    biased = graph.add(graph.conv_fprop(x, weight, **geometry), bias)
    sine = graph.sin(graph.mul(biased, alpha))
    y = graph.add(graph.mul(graph.mul(sine, sine), inverse), biased)
    output = layout(1, workload.columns, workload.length)
    y.set_output(True).set_data_type(half).set_dim(output["dim"]).set_stride(output["stride"])
    graph.validate()
    return _Graph(graph, handle, (x, weight, bias, alpha, inverse, y))


def _prepare(fused: _Graph, index: int, workload: Workload, inputs: Inputs) -> Callable[[], Tensor]:
    import cudnn

    x, weight = (tensor.transpose(1, 2).contiguous() for tensor in inputs[:2])
    alpha = inputs.alpha.float()
    operands = x, weight, inputs.bias.float(), alpha, alpha.reciprocal()
    workspace = x.new_empty(max(1, fused.graph.get_workspace_size_plan_at_index(index)), dtype=torch.uint8)

    def call() -> Tensor:
        y = x.new_empty(workload.length, workload.columns)
        cudnn.set_stream(handle=fused.handle, stream=torch.cuda.current_stream().cuda_stream)
        buffers = dict(zip(fused.tensors, (*operands, y), strict=True))
        fused.graph.execute_plan_at_index(buffers, workspace, index, handle=fused.handle)
        return y.T

    return call
