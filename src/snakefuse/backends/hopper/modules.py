"""The kernels that this process has loaded."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from snakefuse.backends.hopper import driver, nvrtc
from snakefuse.backends.hopper.source import Source

_loaded: dict[tuple[Source, int], driver.Function] = {}


def load(source: Source, device: int) -> driver.Function:
    load_all([source], device)
    return _loaded[source, device]


def load_all(sources: Iterable[Source], device: int) -> None:
    """Those that are not on disk either are compiled side by side: NVRTC releases the GIL."""
    missing = [source for source in dict.fromkeys(sources) if (source, device) not in _loaded]
    if missing:
        with ThreadPoolExecutor(len(missing)) as pool:
            for source, cubin in zip(missing, pool.map(nvrtc.cubin, missing), strict=True):
                _loaded[source, device] = driver.Function(cubin, source.kernel, device, source.shared_bytes)
