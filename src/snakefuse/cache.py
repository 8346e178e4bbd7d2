"""Compiled kernels on disk: content-addressed, per user, and disposable.

An entry is published by one rename, so processes need no lock, and carries a checksum, so a damaged one reads as
missing. Where the folder cannot be written, each process compiles for itself.
"""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    return Path(os.environ.get("SNAKEFUSE_CACHE_DIR") or platformdirs.user_cache_dir("snakefuse"))


def fetch(kind: str, key: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """The entry for `key`, which holds all that the result depends on. `build` makes it if it is missing."""
    key = tuple(key)
    content = read(kind, key)
    if content is None:
        content = build()
        write(kind, key, content)
    return content


def read(kind: str, key: Iterable[str]) -> bytes | None:
    path = _path(kind, key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if checksum == _checksum(path, content) else None


def write(kind: str, key: Iterable[str], content: bytes) -> None:
    path = _path(kind, key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        publish(path, _checksum(path, content) + content)


def publish(path: Path, content: bytes) -> None:
    """Write a file so that readers see all of it or none, and a failure leaves what was there."""
    # Not one of `tempfile`'s, which a child that was forked meanwhile would delete as it exits.
    draft = path.with_name(f".partial-{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _path(kind: str, key: Iterable[str]) -> Path:
    return directory() / kind / hashlib.sha256("\0".join(key).encode()).hexdigest()


def _checksum(path: Path, content: bytes) -> bytes:
    # The name is in it, so that one entry copied over another is found out too.
    return hashlib.sha256(path.name.encode() + content).digest()
