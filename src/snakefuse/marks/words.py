"""Reads many places in the host's memory with one gather."""

import ctypes
from collections.abc import Callable
from typing import TypeAlias

import numpy
from numpy.typing import ArrayLike

Mark: TypeAlias = Callable[[], object]

WORD = ctypes.sizeof(ctypes.c_void_p)


def words_at(addresses: ArrayLike, size: int = WORD) -> Callable[[], bytes]:
    """The words of `size` bytes there, which must be aligned. The caller keeps that memory alive."""
    addresses = numpy.asarray(addresses, numpy.int64).ravel()
    if not addresses.size:
        return bytes
    first, span = int(addresses.min()), int(numpy.ptp(addresses)) + size
    memory = numpy.asarray((ctypes.c_uint8 * span).from_address(first)).view(f"u{size}")
    places = (addresses - first) // size
    return lambda: memory.take(places).tobytes()


def read_words(address: int, count: int) -> list[int]:
    return list((ctypes.c_size_t * count).from_address(address))
