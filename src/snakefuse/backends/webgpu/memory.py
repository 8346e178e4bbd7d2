"""Memory on the adapter, and the tensors that lie in it."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from snakefuse.backends.contraction import HALVES
from snakefuse.backends.webgpu.gpu import ALIGNMENT, Gpu
from snakefuse.geometry import round_up

Triple = tuple[int, int, int]  # items, rows and columns
_MAX_BIND_GROUPS = 4096


class Memory:
    """Bytes of any count. They lie in pages, each a buffer of the largest size."""

    def __init__(self, gpu: Gpu, size: int, is_readable: bool = False) -> None:
        self._gpu, self.size, self.page_bytes = gpu, round_up(size, ALIGNMENT), gpu.limits.buffer_bytes
        starts = range(0, self.size, self.page_bytes)
        self._pages = [gpu.buffer(min(self.page_bytes, self.size - start), is_readable) for start in starts]

    def locate(self, offset: int) -> tuple[Any, int]:
        """A byte's buffer, and its offset in that."""
        page, within = divmod(offset, self.page_bytes)
        return self._pages[page], within

    def write(self, data: Tensor) -> None:
        for page, part in self._paged(data):
            self._gpu.write(page, part)

    def read(self, data: Tensor) -> None:
        for page, part in self._paged(data):
            self._gpu.read(page, part)

    def _paged(self, data: Tensor) -> Iterator[tuple[Any, Any]]:
        for page, start in zip(self._pages, range(0, len(data), self.page_bytes), strict=False):
            yield page, data.numpy()[start : start + self.page_bytes]


class Span(NamedTuple):
    memory: Memory
    start: int
    size: int

    @property
    def is_in_one_page(self) -> bool:
        return self.start % self.memory.page_bytes + self.size <= self.memory.page_bytes


def host_bytes(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


class Array(NamedTuple):
    """A tensor on the adapter. Its offset and strides count elements, and a stride of 0 broadcasts."""

    memory: Memory
    offset: int
    shape: Triple
    strides: Triple
    dtype: torch.dtype

    @classmethod
    def dense(cls, memory: Memory, shape: Triple, dtype: torch.dtype, offset: int = 0) -> Self:
        items, rows, columns = shape
        strides = rows * columns * (items > 1), columns * (rows > 1), int(columns > 1)
        return cls(memory, offset, shape, strides, dtype)

    def rows(self, start: int, count: int) -> "Array":
        return self._replace(offset=self.offset + start * self.strides[1], shape=(self.shape[0], count, self.shape[2]))

    def transposed(self) -> "Array":
        (items, rows, columns), (item, row, column) = self.shape, self.strides
        return self._replace(shape=(items, columns, rows), strides=(item, column, row))

    def within(self, data: Tensor) -> Tensor:
        """The same view of the host's copy of its memory."""
        return data.view(self.dtype)[self.offset :].as_strided(self.shape, self.strides)


def bytes_of(shape: Sequence[int], dtype: torch.dtype) -> int:
    return round_up(math.prod(shape) * dtype.itemsize, ALIGNMENT)


def stored_dtype(dtype: torch.dtype) -> torch.dtype:
    """Programs work in fp32, so the host converts any other type to and from that."""
    return dtype if dtype in HALVES else torch.float32


def upload(gpu: Gpu, tensors: Sequence[Tensor]) -> list[Array]:
    """Tensors of (items, rows, columns) with any strides, each made dense, in one write."""
    # An expanded axis travels once.
    parts = [each.detach()[tuple(slice(None if stride else 1) for stride in each.stride())] for each in tensors]
    offsets, size = {}, 0
    for index, part in sorted(enumerate(parts), key=lambda pair: pair[1].numel()):  # the small ones share a binding
        offsets[index], size = size, size + bytes_of(part.shape, stored_dtype(part.dtype))
    memory, data, arrays = Memory(gpu, size), host_bytes(size), []
    for index, (tensor, part) in enumerate(zip(tensors, parts, strict=True)):
        dtype = stored_dtype(part.dtype)
        array = Array.dense(memory, triple(part.shape), dtype, offsets[index] // dtype.itemsize)
        array.within(data).copy_(part)
        arrays.append(array._replace(shape=triple(tensor.shape)))
    memory.write(data)
    return arrays


def triple(values: Sequence[int]) -> Triple:
    items, rows, columns = values
    return items, rows, columns


class Scratch:
    """What several recordings share: bind groups, and for each role memory whose contents matter only briefly."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._memories: dict[Hashable, Memory] = {}
        self._bind_groups: dict[Hashable, Any] = {}

    def bind_group(self, layout: Any, spans: Sequence[Span]) -> Any:
        key = layout, *spans
        if key not in self._bind_groups:
            if len(self._bind_groups) >= _MAX_BIND_GROUPS:
                self._bind_groups.clear()
            ranges = [(*span.memory.locate(span.start), span.size) for span in spans]
            self._bind_groups[key] = self.gpu.bind_group(layout, ranges)
        return self._bind_groups[key]

    def memory(self, role: Hashable, size: int) -> Memory:
        held = self._memories[role].size if role in self._memories else 0
        if held < size:
            # Earlier commands keep the one that they were given, so it grows in large steps.
            self._memories[role] = Memory(self.gpu, max(size, 2 * held))
        return self._memories[role]

    def array(self, role: Hashable, shape: Triple, dtype: torch.dtype = torch.float32) -> Array:
        return Array.dense(self.memory(role, bytes_of(shape, dtype)), shape, dtype)
