"""The checks of protocol.Alarms, each one launch of kernels/alarm.cu."""

import struct
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from snakefuse.backends.cuda.driver import Grid
from snakefuse.backends.cuda.gpu import Gpu
from snakefuse.backends.cuda.source import Source, aliases, constants, counts, source_of

_ARGUMENT = struct.Struct("=4Q2q")


def alarm_source(dtype: torch.dtype, compares_samples: bool) -> Source:
    return source_of("alarm", [*counts(), *constants(kComparesSamples=compares_samples)], aliases(Element=dtype))


class CudaAlarms:
    def __init__(self, gpu_of: Callable[[torch.device], Gpu]) -> None:
        self._gpu_of, self._launcher = gpu_of, cache(self._new_launcher)

    def alarm_unless_finite(self, values: Tensor, flag: Tensor, bit: int) -> None:
        argument = _ARGUMENT.pack(values.data_ptr(), 0, 0, flag.data_ptr(), values.numel(), bit)
        self._launcher(values.device, values.dtype, False)(argument)

    def alarm_unless_equal(self, memory: Tensor, places: Tensor, expected: Tensor, flag: Tensor, bit: int) -> None:
        argument = _ARGUMENT.pack(*map(Tensor.data_ptr, (memory, places, expected, flag)), expected.numel(), bit)
        self._launcher(memory.device, memory.dtype, True)(argument)

    def _new_launcher(self, device: torch.device, dtype: torch.dtype, compares: bool) -> Callable[[bytes], None]:
        gpu = self._gpu_of(device)
        return gpu.launcher(alarm_source(dtype, compares), Grid(4 * gpu.chip.processors, 256))
