"""What a model asserts about tensors that it makes from sizes alone, such as that positions count up by one.

Such a fact holds or fails with the length. So it is checked once for each length, as that first comes.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from math import prod
from typing import Any

from snakefuse.frontends.torch.capture import Capture
from snakefuse.frontends.torch.excerpts import Excerpt
from snakefuse.frontends.torch.sizes import size_at
from snakefuse.ir.length import Rounding, Size
from snakefuse.ir.types import UnsupportedError

LONG = 2**16  # frames. A stream cannot know where it will end, so a fact must hold here too.
_MOST_VALUES = 64  # to a frame, in a tensor that is cheap to make again
# These treat all rows of a constant alike. Past a few frames their results only repeat themselves.
_REPEATING = {"expand", "transpose", "fold", "squeeze", "getitem", "gt", "ge", "all", "bool", "add", "sub", "mul"}
_REPEATS_FROM = 64


def checked_fact(capture: Capture, sizes: Mapping[int, Any], index: int, expected: Any, where: str) -> Rounding | None:
    """That the call of this index gives `expected`. None if that is dear to check, or fails for long inputs."""
    with suppress(UnsupportedError):
        excerpt = Excerpt(capture.trace.calls, sizes, [index])
        is_repeating = all(call.name.strip("_") in _REPEATING for call in excerpt.calls.values())
        is_cheap = _is_cheap(capture, excerpt)
        if not (is_cheap or is_repeating) or not any(each in capture.seen for each in excerpt.calls):
            return None

        @lru_cache(_REPEATS_FROM)
        def holds(size: Size) -> bool:
            with suppress(UnsupportedError):
                return bool(excerpt(size)[index] == expected)
            return False

        def agrees(frames: int) -> bool:
            return holds(Size(1, frames if is_cheap else min(frames, _REPEATS_FROM)))

        if agrees(LONG) and not excerpt.counts_items:
            return Rounding(agrees, f"the code at {where} goes another way")
    return None


def holds_when_long(capture: Capture, sizes: Mapping[int, Any], index: int) -> bool:
    """Whether this size, of a tensor that is made from sizes, is what `sizes` takes it for."""
    call, size = capture.trace.calls[index], Size(2, LONG)
    with suppress(UnsupportedError):
        excerpt = Excerpt(capture.trace.calls, sizes, call.refs)
        return _is_cheap(capture, excerpt) and bool(call.run(excerpt(size)) == size_at(sizes[index], size))
    return False


def _is_cheap(capture: Capture, excerpt: Excerpt) -> bool:
    """Its tensors are small, and have one time axis at most."""
    batch, frames = capture.sizes[0]
    for shapes in (capture.seen[index].shapes for index in excerpt.calls if index in capture.seen):
        varying = [counts for counts in zip(*shapes, strict=False) if len(set(counts)) > 1]
        timed = [counts for counts in varying if counts != tuple(each.batch for each in capture.sizes)]
        if len(timed) > 1 or prod(shapes[0]) > _MOST_VALUES * batch * frames:
            return False
    return True
