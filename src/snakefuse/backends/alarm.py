"""A flag whose bits are set by checks that run on a device, so that one wait answers them all."""

from abc import ABC, abstractmethod
from collections import defaultdict

import torch
from torch import Tensor

from snakefuse.backends.cuda_graphs import current_stream
from snakefuse.backends.protocol import Alarms
from snakefuse.fingerprint import Sample

OUT_OF_RANGE, STALE_WEIGHTS, STRAY_CODE = 1, 2, 4


class Alarm(ABC):
    """`kernels` make each check one launch. Without them it takes several of torch's."""

    def __init__(self, flag: Tensor, kernels: Alarms | None) -> None:
        self._flag, self._kernels = flag, kernels

    def unless_finite(self, values: Tensor) -> None:
        """They must be dense, in any order of axes."""
        if self._kernels:
            self._kernels.alarm_unless_finite(values, self._flag, OUT_OF_RANGE)
        else:
            self.raise_if(~values.sum(dtype=torch.float32).isfinite(), OUT_OF_RANGE)

    def unless_unchanged(self, sample: Sample) -> None:
        if self._kernels and sample.gather:
            self._kernels.alarm_unless_equal(*sample.gather, sample.expected, self._flag, STALE_WEIGHTS)
        else:
            self.raise_if((sample.take() != sample.expected).any(), STALE_WEIGHTS)

    def unless_within(self, codes: Tensor, least: Tensor, most: Tensor) -> None:
        if not (self._kernels and self._kernels.alarm_unless_within(codes, least, most, self._flag, STRAY_CODE)):
            self.raise_if((codes.clamp(least, most) != codes).any(), STRAY_CODE)

    @abstractmethod
    def raise_if(self, is_wrong: Tensor, bit: int) -> None: ...


class DeviceAlarm(Alarm):
    """For a caller's CUDA graph. Nothing waits for it."""

    def raise_if(self, is_wrong: Tensor, bit: int) -> None:
        if is_wrong.device == self._flag.device:
            self._flag |= is_wrong * bit


class HostAlarm(Alarm):
    """Kernels write its flag straight into the host's memory, which spares a copy after the last of them."""

    def __init__(self, device: torch.device, kernels: Alarms | None) -> None:
        with torch.inference_mode(False):
            super().__init__(torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=bool(kernels)), kernels)
        self._device, self._bits = device, self._flag.numpy()
        self._pending: list[tuple[Tensor, int]] = []
        _every_alarm.append(self)

    @staticmethod
    def borrow(device: torch.device, kernels: Alarms | None) -> "HostAlarm":
        try:
            return _free_alarms[device, kernels].pop()
        except IndexError:
            return HostAlarm(device, kernels)

    def raise_if(self, is_wrong: Tensor, bit: int) -> None:
        self._pending.append((is_wrong, bit))

    def hand_back(self) -> int:
        """Waits for the checks, and returns the bits that they set."""
        bits = 0
        if self._kernels:
            current_stream(self._device).synchronize()
            if bits := self._bits.item():
                self._bits[0] = 0
        while self._pending:
            is_wrong, bit = self._pending.pop()
            bits |= bit if is_wrong else 0
        _free_alarms[self._device, self._kernels].append(self)
        return bits


_free_alarms: dict[tuple[torch.device, Alarms | None], list[HostAlarm]] = defaultdict(list)
_every_alarm: list[HostAlarm] = []  # after an interrupt one is never handed back, and a kernel may still write to it
