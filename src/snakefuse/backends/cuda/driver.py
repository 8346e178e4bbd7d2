"""Loads a kernel and launches it. It goes through ctypes, so torch's wheel and the driver are all that it needs."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint, c_void_p
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from snakefuse.backends.cuda_driver import check, library

# From cuda.h
_STATIC_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES = 1, 8  # CUfunction_attribute
_SHARED_BYTES_OF_A_BLOCK = 97  # CUdevice_attribute
_COOPERATIVE, _CLUSTER, _OVERLAP = 2, 4, 6  # CUlaunchAttributeID


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


class Grid(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    is_cooperative: bool = False  # all its blocks run at once, so they may wait for one another


class Function:
    """A kernel in a device's primary context, which is torch's. It stays loaded, since CUDA graphs may point to it."""

    def __init__(self, code: bytes, name: str, device: int) -> None:
        """`code` is a cubin, or PTX."""
        self.device, self.handle = device, c_void_p()
        driver, module, most, static = library(), c_void_p(), c_int(), c_int()
        with on_device(device):
            check(driver.cuModuleLoadData(byref(module), code))
            check(driver.cuModuleGetFunction(byref(self.handle), module, name.encode()))
            check(driver.cuDeviceGetAttribute(byref(most), _SHARED_BYTES_OF_A_BLOCK, _handle_of(device)))
            check(driver.cuFuncGetAttribute(byref(static), _STATIC_SHARED_BYTES, self.handle))
            check(driver.cuFuncSetAttribute(self.handle, _MAX_DYNAMIC_SHARED_BYTES, most.value - static.value))


class Launcher:
    """Launches a function, whose one parameter is a struct, on torch's current stream."""

    def __init__(self, function: Function, grid: Grid, overlaps: bool) -> None:
        """If it `overlaps`, it starts while the kernel before it drains, and must wait for that by itself."""
        self._function, self._grid, self._overlaps = function, grid, overlaps and not grid.is_cooperative

    def __call__(self, argument: bytes) -> None:
        device = self._function.device
        if not is_current(device):
            with on_device(device):
                return self(argument)
        config = _config(self._grid, self._overlaps, torch._C._cuda_getCurrentRawStream(device))
        check(library().cuLaunchKernelEx(config, self._function.handle, byref(ctypes.c_char_p(argument)), None))


@lru_cache(maxsize=1024)
def _config(grid: Grid, overlaps: bool, stream: int) -> Any:
    wanted = {_OVERLAP: overlaps, _COOPERATIVE: grid.is_cooperative, _CLUSTER: grid.cluster > 1}
    chosen = [(each, 0, (grid.cluster, 1, 1) if each == _CLUSTER else (1,)) for each in wanted if wanted[each]]
    attributes = (_Attribute * len(chosen))(*(_Attribute(*each) for each in chosen))
    return byref(_Config((grid.blocks, 1, 1), (grid.threads, 1, 1), grid.shared_bytes, stream, attributes, len(chosen)))


@cache
def version() -> tuple[int, int]:
    """The newest CUDA that the driver runs."""
    number = c_int()
    check(library().cuDriverGetVersion(byref(number)))
    return number.value // 1000, number.value % 1000 // 10


def is_current(device: int) -> bool:
    """False on another device, and in a thread that has made no CUDA call yet."""
    context = c_void_p()
    library().cuCtxGetCurrent(byref(context))
    return context.value == _primary_context(device).value


@contextmanager
def on_device(device: int) -> Iterator[None]:
    check(library().cuCtxPushCurrent_v2(_primary_context(device)))
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))


@cache
def _primary_context(device: int) -> c_void_p:
    torch.cuda.init()
    context = c_void_p()
    check(library().cuDevicePrimaryCtxRetain(byref(context), _handle_of(device)))
    return context


def _handle_of(device: int) -> c_int:
    handle = c_int()
    check(library().cuDeviceGet(byref(handle), device))
    return handle
