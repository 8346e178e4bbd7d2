"""Tells whether tensors have been written to, at a cost that every call can bear.

torch counts the writes to a tensor, but not those through `.data`, through numpy or in inference mode. A sample of the
values sees these. It holds an element of every row, column and tap, so only a write to single elements can pass it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from snakefuse.marks import tensors_mark, words_at

_FEWEST_SAMPLES, _MOST_SAMPLES = 256, 8192  # of one tensor
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # as integers, NaN equals itself
_version = attrgetter("_version")


class Sample(NamedTuple):
    """Of tensors of one element size, on a device other than the CPU."""

    take: Callable[[], Tensor]
    expected: Tensor
    gather: tuple[Tensor, Tensor] | None = None  # if `take` is one: a tensor that spans them all, and the places in it


class Fingerprint:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        tensors = list(tensors)
        self._counted = [each for each in tensors if not each.is_inference()]
        self._versions = self._versions_now()
        self._plain = [each for each in tensors if has_plain_memory(each)]
        self._aliases = [each.detach() for each in self._plain]  # they keep the sampled memory alive
        self._addresses = list(map(Tensor.data_ptr, self._plain))
        self._mark = tensors_mark(self._plain) if len(self._plain) == len(tensors) else object
        self._marked = self._mark()

        groups: dict[tuple[torch.device, int], list[Tensor]] = defaultdict(list)
        for alias in self._aliases:
            if alias.numel():
                values = torch.view_as_real(alias) if alias.is_complex() else alias
                groups[values.device, values.itemsize].append(values.view(_BITS[values.itemsize]))
        self._host_readers = [_host_reader(group) for (device, _), group in groups.items() if device.type == "cpu"]
        self._host_samples = self._read_host()
        self.samples = [_sample_of(group) for (device, _), group in groups.items() if device.type != "cpu"]

    def holds(self) -> bool:
        """Waits for the current stream."""
        return self.holds_on_the_host() and all(torch.equal(each.take(), each.expected) for each in self.samples)

    def holds_on_the_host(self) -> bool:
        """All but `samples`, which may be taken only if this is true: they are of the memory that the tensors had."""
        return self.has_same_versions() and self._read_host() == self._host_samples

    def has_same_versions(self) -> bool:
        """Whether each tensor lies where it did, and torch has counted no write to it."""
        if (mark := self._mark()) == self._marked:
            return True
        is_same = (
            list(map(Tensor.data_ptr, self._plain)) == self._addresses
            and list(map(_layout, self._plain)) == list(map(_layout, self._aliases))
            and self._versions_now() == self._versions
        )
        if is_same:
            self._marked = mark
        return is_same

    def digest(self) -> tuple[object, ...]:
        """Values that most writes change, for telling one later state from another."""
        if not self.has_same_versions():
            return tuple(self._versions_now())
        return (*self._read_host(), *(int(each.take().sum()) for each in self.samples))

    def _read_host(self) -> list[bytes]:
        return [read() for read in self._host_readers]

    def _versions_now(self) -> list[int]:
        return list(map(_version, self._counted))


def has_plain_memory(tensor: Tensor) -> bool:
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not is_special and not is_wrapper


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _host_reader(tensors: Sequence[Tensor]) -> Callable[[], bytes]:
    addresses, size = _sampled_addresses(tensors), tensors[0].itemsize
    if (addresses % size).any():  # as in a file that is mapped into memory
        return words_at(addresses[:, None] + numpy.arange(size), 1)
    return words_at(addresses, size)


def _sample_of(tensors: Sequence[Tensor]) -> Sample:
    """Where addresses are plain numbers, one gather reads them all."""
    device, dtype = tensors[0].device, tensors[0].dtype
    if device.type != "cuda":
        indices = [tuple(torch.tensor(_sampled_indices(each.shape), device=device)) for each in tensors]

        def take() -> Tensor:
            return torch.cat([each[index].view(-1) for each, index in zip(tensors, indices, strict=True)])

        return Sample(take, take())

    addresses = _sampled_addresses(tensors)
    first, size = int(addresses.min()), int(numpy.ptp(addresses)) + dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(first, device, size)
    memory = torch.empty(0, dtype=dtype, device=device).set_(storage)
    places = torch.from_numpy((addresses - first) // dtype.itemsize).to(device)
    return Sample(partial(memory.take, places), memory.take(places), (memory, places))


def _sampled_addresses(tensors: Sequence[Tensor]) -> numpy.ndarray:
    return numpy.concatenate(
        [each.data_ptr() + each.itemsize * _sampled_offsets(each.shape, each.stride()) for each in tensors]
    )


@lru_cache(1024)
def _sampled_offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> numpy.ndarray:
    return numpy.sort(numpy.array(strides, numpy.int64) @ _sampled_indices(shape))


def _sampled_indices(shape: tuple[int, ...]) -> numpy.ndarray:
    """(axes, samples). A small tensor is read whole."""
    elements = int(numpy.prod(shape))
    count = min(max((*shape, _FEWEST_SAMPLES)), _MOST_SAMPLES)
    if elements <= count:
        return numpy.indices(shape, numpy.int64).reshape(len(shape), elements)
    shuffled = numpy.random.default_rng(0).permutation
    return numpy.stack([shuffled(max(count, size))[:count] % size for size in shape])
