"""A driver bound to its plan, and the memory that a call needs: outputs, partial sums and scratch."""

import math
import struct
import threading
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from snakefuse.backends.contraction import View
from snakefuse.backends.cpu import threads
from snakefuse.backends.cpu.code.worker import COUNTER_WORDS, Call
from snakefuse.backends.protocol import Ragged
from snakefuse.geometry import round_up
from snakefuse.ir.problem import TensorInfo

CPU = torch.device("cpu")

_LINE_FLOATS = 16
_OPERATIONS_PER_THREAD = 2**19  # on single numbers; about 5 µs, below which waking a thread costs more than it gives
_KEPT_FLOATS = 2**24  # the most scratch memory that is held between calls


class Record:
    """64-bit words that a kernel reads. It keeps alive the records whose addresses are among them."""

    def __init__(self, words: Iterable[int], keeps: Sequence["Record"] = ()) -> None:
        self._words, self._kept = array("q", words), keeps
        self.address = self._words.buffer_info()[0]


def word_of(number: float) -> int:
    """The bits of a float64."""
    return int.from_bytes(struct.pack("<d", number), "little", signed=True)


class Scratch:
    """Lays out one thread's scratch memory, in floats. Every part starts on a cache line."""

    def __init__(self) -> None:
        self.floats = 0

    def take(self, floats: int) -> int:
        start, self.floats = self.floats, self.floats + round_up(floats, _LINE_FLOATS)
        return start


class Launcher(NamedTuple):
    driver: int
    plan: Record
    scratch_floats: int
    units: int
    operations: int  # roughly

    def __call__(self, addresses: Iterable[int], lengths: Sequence[Tensor] = ()) -> None:
        """`lengths` are a ragged call's: the outputs', then the input's."""
        count = max(1, min(torch.get_num_threads(), self.units, self.operations // _OPERATIONS_PER_THREAD))
        memory = _scratch_memory(count * self.scratch_floats)
        listed = [each.data_ptr() for each in lengths] or [0, 0]
        counters = Record(count * COUNTER_WORDS * [0])
        head = Call(counters.address, 0, count, memory.address, self.scratch_floats, self.plan.address, *listed)
        call = array("q", head)
        call.extend(addresses)
        threads.run(self.driver, call.buffer_info()[0], count)


class _Memory:
    def __init__(self, floats: int) -> None:
        # Zeros, since the lanes that are computed and never read could be slow on subnormal litter.
        self.floats, self._array = floats, numpy.zeros(floats + _LINE_FLOATS, numpy.float32)
        self.address = round_up(self._array.ctypes.data, 4 * _LINE_FLOATS)


_held = threading.local()


def _scratch_memory(floats: int) -> _Memory:
    """The calling thread's, which it shares out among its helpers."""
    memory: _Memory | None = getattr(_held, "memory", None)
    if memory is None or memory.floats < floats:
        memory = _Memory(floats)
        if floats <= _KEPT_FLOATS:
            _held.memory = memory
    return memory


class Outputs:
    """What a kernel writes. Each block adds to a slot of its own for a sum, so no thread changes a result's bits."""

    def __init__(self, infos: Sequence[TensorInfo], is_sum: Sequence[bool], slots: int, spare_slots: int = 0) -> None:
        self._infos, self._slots, self._all_slots = infos, slots, slots + spare_slots
        self._sums = [index for index, summed in enumerate(is_sum) if summed]
        # A slot is laid out densely, in the sum's own shape.
        self.slot_stride = math.prod(infos[self._sums[0]].shape) if self._sums else 0

    def allocate(self, ragged: Ragged | None) -> list[Tensor]:
        buffers = [*ragged.outputs] if ragged else [info.allocate(CPU) for info in self._infos]
        for index in self._sums:
            buffers[index] = torch.zeros(self._all_slots, *self._infos[index].shape, dtype=torch.float32, device=CPU)
        return buffers

    def finish(self, buffers: list[Tensor], ragged: Ragged | None) -> list[Tensor]:
        for index in self._sums:
            total = buffers[index][: self._slots].sum(0)
            buffers[index] = ragged.outputs[index].copy_(total) if ragged else total
        return buffers


def signal_view(info: TensorInfo) -> View:
    """Of a tensor that broadcasts to (B, C, T)."""
    batch, column, row = info.broadcast_strides(3)
    return View(batch, row, column, info.dtype)


def addresses_of(*tensors: Tensor) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]
