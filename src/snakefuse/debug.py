"""What `SNAKEFUSE_DEBUG` prints, to standard error. Each level adds to the one before.

1  each launch, with its back end, tile and time
2  the graph after each pass
3  where each kernel's generated source is
"""

import hashlib
import os
import sys
import tempfile
from functools import cache
from pathlib import Path

LAUNCHES, GRAPHS, SOURCES = 1, 2, 3

_setting = os.environ.get("SNAKEFUSE_DEBUG", "").strip() or "0"
if _setting not in ("0", "1", "2", "3"):
    raise ValueError(f"SNAKEFUSE_DEBUG must be 0, 1, 2 or 3, got {_setting!r}")
level = int(_setting)


def show(text: str) -> None:
    sys.stderr.write(f"snakefuse: {text}\n")  # one write, so that the lines of two threads do not mix


def show_source(backend: str, suffix: str, text: str) -> None:
    """The file is only a copy to read, and outlives the process."""
    if level >= SOURCES:
        path = _folder() / f"{backend}-{hashlib.sha256(text.encode()).hexdigest()[:12]}{suffix}"
        path.write_text(text, encoding="utf-8")
        show(f"source of a {backend} kernel: {path}")


@cache
def _folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="snakefuse-source-"))
