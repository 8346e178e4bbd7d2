"""The checks of protocol.Alarms, each one launch of kernels/alarm.cu."""

import struct
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from snakefuse.backends.cuda.driver import Grid
from snakefuse.backends.cuda.gpu import Gpu
from snakefuse.backends.cuda.source import Source, aliases, constants, counts, source_of

_ARGUMENT = struct.Struct("=5Q4q")
FINITE, EQUAL, WITHIN = range(3)


def alarm_source(dtype: torch.dtype, check: int) -> Source:
    return source_of("alarm", [*counts(), *constants(kCheck=check)], aliases(Element=dtype))


class CudaAlarms:
    def __init__(self, gpu_of: Callable[[torch.device], Gpu]) -> None:
        self._gpu_of, self._launcher = gpu_of, cache(self._new_launcher)

    def alarm_unless_finite(self, values: Tensor, flag: Tensor, bit: int) -> None:
        argument = _ARGUMENT.pack(values.data_ptr(), 0, 0, 0, flag.data_ptr(), values.numel(), bit, 0, 0)
        self._launcher(values.device, values.dtype, FINITE)(argument)

    def alarm_unless_equal(self, memory: Tensor, places: Tensor, expected: Tensor, flag: Tensor, bit: int) -> None:
        addresses = memory.data_ptr(), places.data_ptr(), expected.data_ptr(), 0, flag.data_ptr()
        self._launcher(memory.device, memory.dtype, EQUAL)(_ARGUMENT.pack(*addresses, expected.numel(), bit, 0, 0))

    def alarm_unless_within(self, codes: Tensor, least: Tensor, most: Tensor, flag: Tensor, bit: int) -> bool:
        """It takes dense codes, whose bounds differ along one axis at most."""
        bounds, count = least.numel(), codes.numel()
        if not codes.is_contiguous() or count >= 2**32:
            return False
        repeats = codes.stride(least.shape.index(bounds)) if bounds > 1 else 1
        addresses = codes.data_ptr(), 0, least.data_ptr(), most.data_ptr(), flag.data_ptr()
        self._launcher(codes.device, codes.dtype, WITHIN)(_ARGUMENT.pack(*addresses, count, bit, bounds, repeats))
        return True

    def _new_launcher(self, device: torch.device, dtype: torch.dtype, check: int) -> Callable[[bytes], None]:
        gpu = self._gpu_of(device)
        return gpu.launcher(alarm_source(dtype, check), Grid(4 * gpu.chip.processors, 256))
