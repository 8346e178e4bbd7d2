"""Runs one compiled function on several threads, with the GIL released.

torch's OpenMP threads spin for a while after each of its operators, so a second pool would compete with them. Ours is
for where that pool cannot be reached.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import wait
from functools import cache, partial
from typing import cast

from snakefuse import forks
from snakefuse.backends import pool

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_WHOLE_TEAM = 0  # as many threads as torch's own operators get


def run(address: int, argument: int, threads: int) -> None:
    """The function shares out its own work, so it may get fewer threads than this, or more, which it sends away."""
    if threads == 1:
        _entry(address)(argument)
    elif parallel := _openmp():
        # GNU OpenMP ends the threads that a smaller team leaves out, and starts new ones for the next larger team.
        parallel(address, argument, _WHOLE_TEAM, 0)
    else:
        _run_on_own_pool(_entry(address), argument, threads)


def _run_on_own_pool(entry: Callable[[int], None], argument: int, threads: int) -> None:
    helpers = []
    try:
        for _ in range(threads - 1):
            helpers.append(pool.submit(partial(entry, argument)))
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
    parallel = forks.openmp_function("GOMP_parallel")
    if parallel:
        parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return cast(Callable[[int, int, int, int], None] | None, parallel)
