"""WGSL kernels, run by wgpu on Vulkan, Metal and DirectX 12. Its tensors are the CPU's.

adapters, gpu            what there is to run on, and one of them opened
memory                   tensors on the adapter, as (items, rows, columns)
device                   a model on one: its transfers, and the recording of its kernels
product, signals, spectral      the kernels; each can `record` itself, or `run` as a `round_trip`
sequence                 those that only a model has
layer, tiles, elementwise, antialias      the launches that those are made of
launch, commands         a shader on its tensors; launches brought within WebGPU's limits
source, wgsl/            the shaders
"""

import torch

from snakefuse import forks
from snakefuse.backends.audio import SequenceOperator, unsupported_audio
from snakefuse.backends.contraction import is_conv, lower, unsupported_by_kernels
from snakefuse.backends.device import Device
from snakefuse.backends.protocol import Backend, Kernel
from snakefuse.backends.webgpu import adapters
from snakefuse.backends.webgpu.antialias import MAX_FILTER_TAPS
from snakefuse.backends.webgpu.device import WebGpuDevice
from snakefuse.backends.webgpu.gpu import Gpu, Limits, open_gpu
from snakefuse.backends.webgpu.layer import MAX_RUNS
from snakefuse.backends.webgpu.product import Product, layer_of
from snakefuse.backends.webgpu.sequence import SequenceKernel
from snakefuse.backends.webgpu.signals import SignalKernel
from snakefuse.backends.webgpu.spectral import MAX_N_FFT, Analysis, Synthesis
from snakefuse.ir.ops.antialias import Antialias, AntialiasBackward
from snakefuse.ir.ops.attention import Attention
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.ops.moments import Moments
from snakefuse.ir.ops.pad import Pad
from snakefuse.ir.ops.pointwise import Pointwise
from snakefuse.ir.ops.spectral import Istft, Stft
from snakefuse.ir.problem import Problem

_MAX_AXIS = 2**30  # positions are i32, and go a little past the end
_opening = forks.new_lock()


class WebGpuBackend(Backend):
    name = "webgpu"

    def __init__(self, adapter: str | None = None, limits: Limits | None = None) -> None:
        self._adapter, self._limits = adapter, limits or Limits()
        self._gpu: Gpu | None = None

    @property
    def gpu(self) -> Gpu:
        with _opening:
            self._gpu = self._gpu or open_gpu(adapters.pick(self._adapter), self._limits)
            return self._gpu

    def rejects_device(self, device: torch.device) -> str | None:
        return None if device.type == "cpu" else f"it takes tensors on the CPU and moves them itself, not on {device}"

    def toolchain_fault(self) -> str | None:
        try:
            self.gpu  # noqa: B018 - which opens it
        except RuntimeError as error:
            return str(error)
        return None

    def declines(self, problem: Problem) -> str | None:
        if any(size > _MAX_AXIS for info in (problem.x, *problem.outputs) for size in info.shape):
            return f"an axis can have at most {_MAX_AXIS} entries"
        if is_conv(problem):
            return unsupported_by_kernels(problem) or self.toolchain_fault() or self._declines_layer(problem)
        if (
            isinstance(op := problem.operation, Attention)
            and min(problem.x.shape[2], op.past + op.block + op.future) > self.gpu.most_iterations // 2
        ):
            return f"it has too many keys for {self.gpu.adapter}, which may cut a loop short"
        return unsupported_audio(problem, MAX_FILTER_TAPS, MAX_N_FFT) or _declines_activation(problem)

    def _declines_layer(self, problem: Problem) -> str | None:
        layer = layer_of(lower(problem))
        if len(layer.table) > MAX_RUNS:
            return f"its stride and taps can make at most {MAX_RUNS} runs of taps, got {len(layer.table)}"
        if layer.iterations > self.gpu.most_iterations:
            return f"its sum is too long for {self.gpu.adapter}, which may cut a loop short"
        return None

    def is_default_on(self, device: torch.device) -> bool:
        return False

    def open(self, device: torch.device) -> Device:
        return WebGpuDevice(self.gpu)

    def bind(self, problem: Problem) -> Kernel:
        match operation := problem.operation:
            case Conv():
                return Product(self.gpu, problem)
            case Pointwise() | Moments() | Pad() | Antialias() | AntialiasBackward():
                return SignalKernel(self.gpu, operation, problem)
            case _ if isinstance(operation, SequenceOperator):
                return SequenceKernel(operation)
            case Stft():
                return Analysis(self.gpu, operation, problem)
            case Istft():
                return Synthesis(self.gpu, operation, problem)
        raise AssertionError(f"{operation.name} has no kernel")


def _declines_activation(problem: Problem) -> str | None:
    if isinstance(operation := problem.operation, (Antialias, AntialiasBackward)):
        if problem.x.shape[-1] * operation.resampling.ratio > _MAX_AXIS:
            return f"an upsampled signal can have at most {_MAX_AXIS} samples"
        if sum(not output.is_sum for output in operation.program.outputs) > 1:
            return "its program can store only one value"
    return None
