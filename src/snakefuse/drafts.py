"""Writes a user's file whole, or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` unless the block raises."""
    is_special = path.exists() and not path.is_file()  # a pipe or a device must not be replaced
    target = Path(os.path.realpath(path))
    with tempfile.TemporaryDirectory(dir=None if is_special else target.parent, prefix=".partial-") as folder:
        draft = Path(folder, "draft")
        yield draft
        if is_special:
            with draft.open("rb") as content, path.open("wb") as file:
                shutil.copyfileobj(content, file)
        else:
            with draft.open("rb+") as written:
                os.fsync(written)  # a network disk may report a failed write only now
            draft.replace(target)
