"""The kernels that this process has loaded."""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from snakefuse.backends.hopper import driver, nvrtc
from snakefuse.backends.hopper.source import Source

_loaded: dict[tuple[Source, int], driver.Function] = {}
_loading: dict[Source, threading.Lock] = {}  # so that threads which want the same kernel compile it once


def load(source: Source, device: int) -> driver.Function:
    load_all([source], device)
    return _loaded[source, device]


def load_all(sources: Iterable[Source], device: int) -> None:
    """Those that are not on disk either are compiled side by side: NVRTC releases the GIL."""
    missing = [source for source in dict.fromkeys(sources) if (source, device) not in _loaded]
    if missing:
        with ThreadPoolExecutor(len(missing)) as pool:
            list(pool.map(_load_once, missing, [device] * len(missing)))


def _load_once(source: Source, device: int) -> None:
    with _loading.setdefault(source, threading.Lock()):
        if (source, device) not in _loaded:
            _loaded[source, device] = driver.Function(nvrtc.cubin(source), source.kernel, device, source.shared_bytes)
