"""Keeps the files that Triton compiles for us in our own cache.

Triton's cache trusts whatever it finds, and fails where it cannot write. Ours checks each entry, and hands Triton a
private copy. Other kernels in the process keep the cache that they had.
"""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import CacheManager, FileCacheManager

from snakefuse import cache as disk_cache

_is_ours = ContextVar("is_ours", default=False)


class CheckedCache(CacheManager):
    def __init__(self, key: str) -> None:
        self._key = key

    def get_file(self, filename: str) -> str | None:
        content = disk_cache.read("triton", (_device_code(), self._key, filename))
        return None if content is None else _private_copy(filename, content)

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        disk_cache.write("triton", (_device_code(), self._key, filename), content)
        return _private_copy(filename, content)

    def get_group(self, filename: str) -> dict[str, str] | None:
        listing = disk_cache.read("triton", (_device_code(), self._key, filename, "group"))
        if listing is None:
            return None
        members = json.loads(listing)
        paths = {name: path for name in members if (path := self.get_file(name))}
        return paths if len(paths) == len(members) else None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        disk_cache.write("triton", (_device_code(), self._key, filename, "group"), json.dumps(list(group)).encode())


def _private_copy(filename: str, content: bytes) -> str:
    """Each content gets a path of its own, since Windows cannot replace an extension module that is loaded."""
    path = Path(_scratch(os.getpid()), hashlib.sha256(content).hexdigest()[:32], filename)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        disk_cache.publish(path, content)
    return str(path)


@cache
def _device_code() -> str:
    """Triton's own key covers our functions, but not the tuples that they pass around."""
    return "".join(path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.glob("device/*.py")))


@cache
def _scratch(process: int) -> str:
    """A forked child inherits its parent's exit hooks, and must leave the parent's folder alone."""
    folder = tempfile.mkdtemp(prefix="snakefuse-")
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == process else None)
    return folder


@contextmanager
def in_our_cache() -> Iterator[None]:
    """Triton's setting is global, so for this while it is a switch that only this thread finds turned our way."""
    theirs = knobs.cache.manager_class

    def switch(key: str, **debug_options: bool) -> Any:
        is_ours = _is_ours.get() and not debug_options
        return CheckedCache(key) if is_ours else (theirs or FileCacheManager)(key, **debug_options)

    token = _is_ours.set(True)
    try:
        with knobs.cache.scope():
            knobs.cache.manager_class = switch
            yield
    finally:
        _is_ours.reset(token)
