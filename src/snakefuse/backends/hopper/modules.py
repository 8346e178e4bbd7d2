"""The kernels that this process has loaded."""

import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from snakefuse.backends.hopper import driver, nvrtc
from snakefuse.backends.hopper.source import Source

_loaded: dict[tuple[Source, int], driver.Function] = {}
_loading: dict[Source, threading.Lock] = {}  # so that threads which want the same kernel compile it once


def load(source: Source, device: int) -> driver.Function:
    load_all([source], device)
    return _loaded[source, device]


def load_all(sources: Iterable[Source], device: int) -> None:
    for loading in start_loading(sources, device):
        loading.result()


def start_loading(sources: Iterable[Source], device: int) -> list[Future[None]]:
    """Those that are not on disk either are compiled side by side: NVRTC releases the GIL."""
    missing = [source for source in dict.fromkeys(sources) if (source, device) not in _loaded]
    if not missing:
        return []
    pool = ThreadPoolExecutor(os.cpu_count())
    loadings = [pool.submit(_load_once, source, device) for source in missing]
    pool.shutdown(wait=False)
    return loadings


def _load_once(source: Source, device: int) -> None:
    with _loading.setdefault(source, threading.Lock()):
        if (source, device) not in _loaded:
            _loaded[source, device] = driver.Function(nvrtc.cubin(source), source.kernel, device, source.shared_bytes)
