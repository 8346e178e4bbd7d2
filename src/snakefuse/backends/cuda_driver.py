"""NVIDIA's driver, and the few calls to it that streams and graphs need. Each acts on the thread's current device."""

import ctypes
import sys
from ctypes import byref, c_void_p
from functools import cache

import torch

_NON_BLOCKING = 1
_RELAXED = 2  # a capture that forbids no call, in this thread or another


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def new_stream() -> int:
    """It lasts as long as the process. Like torch's, it does not wait for the default stream."""
    torch.cuda.default_stream().query()  # which gives a new thread its context
    stream = c_void_p()
    check(library().cuStreamCreate(byref(stream), _NON_BLOCKING))
    return int(stream.value or 0)


def begin_capture(stream: int) -> None:
    check(library().cuStreamBeginCapture_v2(c_void_p(stream), _RELAXED))


def end_capture(stream: int) -> c_void_p:
    """The executable graph."""
    graph, executable = c_void_p(), c_void_p()
    check(library().cuStreamEndCapture(c_void_p(stream), byref(graph)))
    try:
        check(library().cuGraphInstantiateWithFlags(byref(executable), graph, ctypes.c_ulonglong(0)))
    finally:
        library().cuGraphDestroy(graph)
    return executable


def launch(executable: c_void_p, stream: int) -> None:
    check(library().cuGraphLaunch(executable, c_void_p(stream)))


def destroy(executable: c_void_p) -> None:
    """Once its launches have ended."""
    library().cuGraphExecDestroy(executable)


def check(status: int) -> None:
    if status:
        name = ctypes.c_char_p()
        library().cuGetErrorName(status, byref(name))
        raise RuntimeError(f"a CUDA driver call failed: {(name.value or b'').decode()} ({status})")
