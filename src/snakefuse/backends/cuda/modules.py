"""The kernels that this process has loaded."""

import threading
from collections.abc import Iterable
from functools import partial

from snakefuse import debug, forks
from snakefuse.backends import pool
from snakefuse.backends.cuda import driver, nvrtc
from snakefuse.backends.cuda.source import Source

_loaded: dict[tuple[Source, str, int], driver.Function] = {}
_loading: dict[Source, "threading.RLock"] = {}  # so that threads which want the same kernel compile it once


def load(source: Source, target: str, device: int) -> driver.Function:
    """It waits for a thread that is already at it. If that one fails, this one tries again, and so gets the error."""
    if (key := (source, target, device)) not in _loaded:
        with _loading.setdefault(source, forks.new_lock()):
            if key not in _loaded:
                title = f"// The headers of backends/{source.backend}/kernels/{source.kernel}.cu"
                headers = f"{title}\n// config.h\n{source.config}\n// programs.cuh\n{source.programs}"
                debug.show_source(source.backend, ".cuh", headers)
                _loaded[key] = driver.Function(nvrtc.code_of(source, target), source.kernel, device)
    return _loaded[key]


def start_loading(sources: Iterable[Source], target: str, device: int) -> None:
    """Those that are not on disk either are compiled side by side: NVRTC runs without the GIL."""
    for source in dict.fromkeys(sources):
        if (source, target, device) not in _loaded:
            pool.submit(partial(load, source, target, device))
