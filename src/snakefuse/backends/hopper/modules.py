"""The kernels that this process has loaded."""

import threading
from collections.abc import Iterable, Sequence
from functools import partial

from snakefuse import debug, forks
from snakefuse.backends import pool
from snakefuse.backends.hopper import driver, nvrtc
from snakefuse.backends.hopper.source import Source

_loaded: dict[tuple[Source, int], driver.Function] = {}
_loading: dict[Source, "threading.RLock"] = {}  # so that threads which want the same kernel compile it once


def load(source: Source, device: int) -> driver.Function:
    """It waits for a thread that is already at it. If that one fails, this one tries again, and so gets the error."""
    if (source, device) not in _loaded:
        with _loading.setdefault(source, forks.new_lock()):
            if (source, device) not in _loaded:
                headers = f"// config.h\n{source.config}\n// programs.cuh\n{source.programs}"
                debug.show_source(
                    "hopper", ".cuh", f"// The headers of backends/hopper/cuda/{source.kernel}.cu\n{headers}"
                )
                cubin = nvrtc.cubin(source)
                _loaded[source, device] = driver.Function(cubin, source.kernel, device, source.shared_bytes)
    return _loaded[source, device]


def load_all(sources: Sequence[Source], device: int) -> None:
    start_loading(sources[1:], device)
    for source in sources:
        load(source, device)


def start_loading(sources: Iterable[Source], device: int) -> None:
    """Those that are not on disk either are compiled side by side: NVRTC releases the GIL."""
    for source in dict.fromkeys(sources):
        if (source, device) not in _loaded:
            pool.submit(partial(load, source, device))
