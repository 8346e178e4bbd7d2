"""Gives a thread its CUDA context.

CUDA's runtime does that at a thread's first call, but torch makes none when its allocator has the memory at hand.
Triton then encodes TMA descriptors through the driver, which fails without a context, before it checks for one.
"""

import ctypes
import sys
import threading
from functools import cache


class _ThisThread(threading.local):
    has_context = False


this_thread = _ThisThread()


def ensure_context(device: int) -> None:
    """If the thread has none, it gets the device's primary context, which is torch's."""
    context, handle = ctypes.c_void_p(), ctypes.c_int()
    _call("cuCtxGetCurrent", ctypes.pointer(context))
    if not context:
        _call("cuDeviceGet", ctypes.pointer(handle), device)
        _call("cuDevicePrimaryCtxRetain", ctypes.pointer(context), handle)
        _call("cuCtxSetCurrent", context)
    this_thread.has_context = True


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"the CUDA driver's {name} failed with error {status}")


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
