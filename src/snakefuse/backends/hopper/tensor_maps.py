"""Describes tensors to TMA."""

import ctypes
from collections.abc import Sequence
from ctypes import c_uint32, c_uint64, c_void_p
from functools import lru_cache

from snakefuse.backends.cuda.driver import is_current, on_device
from snakefuse.backends.cuda_driver import check, library
from snakefuse.geometry import round_up

TENSOR_MAP_BYTES, _ALIGNMENT = 128, 64
# From cuda.h
_UINT16, _NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 1, 0, 2, 0
_SWIZZLE_64_BYTES, _SWIZZLE_128_BYTES = 2, 3


class TensorMapper:
    """Makes TMA descriptors for 16-bit tensors that differ only in their address. Axes go from the innermost."""

    def __init__(self, device: int, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]) -> None:
        self._device, self._rank = device, len(sizes)
        # An axis with one entry still needs a legal stride.
        steps = [2 * stride if size > 1 else 16 for size, stride in zip(sizes[1:], strides, strict=True)]
        self._arguments = (
            (c_uint64 * self._rank)(*sizes),
            (c_uint64 * self._rank)(*steps),
            (c_uint32 * self._rank)(*box),
            (c_uint32 * self._rank)(*[1] * self._rank),
            _NO_INTERLEAVE,
            _SWIZZLE_128_BYTES if box[0] == 64 else _SWIZZLE_64_BYTES,
            _PROMOTE_128_BYTES,
            _FILL_WITH_ZEROS,
        )
        # Torch's allocator hands out the same few addresses again and again.
        self.at = lru_cache(maxsize=32)(self._encode)

    def _encode(self, address: int) -> bytes:
        if not is_current(self._device):
            with on_device(self._device):
                return self._encode(address)
        room = ctypes.create_string_buffer(TENSOR_MAP_BYTES + _ALIGNMENT)
        descriptor = c_void_p(round_up(ctypes.addressof(room), _ALIGNMENT))
        check(library().cuTensorMapEncodeTiled(descriptor, _UINT16, self._rank, c_void_p(address), *self._arguments))
        return ctypes.string_at(descriptor, TENSOR_MAP_BYTES)
