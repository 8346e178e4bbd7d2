"""Tells that none of many dicts has been written to, in far less time than comparing them takes.

A large model has thousands, and comparing them takes longer than a GPU takes to decode a second of it.
"""

import ctypes
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import filterfalse
from typing import Any

import numpy
from torch._C._dynamo.guards import dict_version

from snakefuse.forks import new_lock

_lock = new_lock()
_probe = {"writes": 0}


def write_marker(dicts: Sequence[dict[Any, Any]]) -> Callable[[], object]:
    """A function whose result stays equal only while none is written to. It may also change for no reason."""
    if sys.version_info < (3, 12):
        return _version_tags(dicts)
    return _Watched(dicts).mark if _has_one_count() else object


class _Watched:
    """From 3.12 on Python tells watchers of each write, and torch's compiler has one."""

    def __init__(self, dicts: Sequence[dict[Any, Any]]) -> None:
        for each in dicts:
            dict_version(each)  # from now on torch watches it
        # torch leaves out one write: that of `update` to a dict that is empty. OrderedDict's sets item by item.
        self._plain = [each for each in dicts if not isinstance(each, OrderedDict)]
        self._last: tuple[int | None, list[dict[Any, Any]], object] = None, [], None

    def mark(self) -> object:
        (writes, empty, mark), now = self._last, _writes_to_watched_dicts()
        if now != writes or any(empty):
            self._last = now, list(filterfalse(None, self._plain)), (mark := object())
        return mark


def _version_tags(dicts: Sequence[dict[Any, Any]]) -> Callable[[], object]:
    """Python 3.11 stamps each write into the dict's fourth word (PEP 509). The caller keeps the dicts alive."""
    words = numpy.array([id(each) + 3 * ctypes.sizeof(ctypes.c_void_p) for each in dicts]) // 8
    first, count = int(words.min()), int(numpy.ptp(words)) + 1
    memory, places = numpy.asarray((ctypes.c_uint64 * count).from_address(8 * first)), words - first
    return lambda: memory[places].tobytes()


def _writes_to_watched_dicts() -> int:
    """torch numbers the writes to all the dicts that it watches in one sequence. One of ours tells how far it is."""
    with _lock:
        _probe["writes"] += 1
        return dict_version(_probe) - _probe["writes"]


@cache
def _has_one_count() -> bool:
    """torch does not promise it."""
    trial: dict[int, int] = {}
    dict_version(trial)
    before = _writes_to_watched_dicts()
    trial[0] = 0
    return _writes_to_watched_dicts() != before
