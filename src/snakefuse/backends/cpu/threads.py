"""Runs one compiled function on several threads, with the GIL released.

torch's OpenMP threads spin for a while after each of its operators, so a second pool would compete with them. Ours is
for where that pool cannot be reached, and for a forked child, in which it may hang.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path

import torch

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_is_forked = False


def run(address: int, argument: int, threads: int) -> None:
    """The function shares out its own work, so it may get fewer threads than this."""
    if threads == 1:
        _entry(address)(argument)
    elif not _is_forked and (parallel := _openmp()):
        parallel(address, argument, threads, 0)
    else:
        _run_on_own_pool(_entry(address), argument, threads)


def _run_on_own_pool(entry: Callable[[int], None], argument: int, threads: int) -> None:
    helpers = []
    try:
        for _ in range(threads - 1):
            helpers.append(_pool().submit(entry, argument))
        entry(argument)
    finally:
        # Whatever interrupts this, the tensors must outlive the threads that use them.
        started = [helper for helper in helpers if not helper.cancel()]
        try:
            wait(started)
        except BaseException:
            wait(started)
            raise


@cache
def _entry(address: int) -> Callable[[int], None]:
    return _Entry(address)


@cache
def _openmp() -> Callable[[int, int, int, int], None] | None:
    """GOMP_parallel, from the runtime that torch is linked to."""
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    try:
        parallel = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="snakefuse")


def _after_fork() -> None:
    global _is_forked
    _is_forked = True
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
