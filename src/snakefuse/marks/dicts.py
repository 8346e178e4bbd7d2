"""A mark that moves when a dict is written to, also through the attributes of an object whose dict it is."""

import sys
from collections import OrderedDict
from collections.abc import Sequence
from functools import cache
from itertools import filterfalse
from typing import Any

from torch._C._dynamo.guards import dict_version

from snakefuse.forks import new_lock
from snakefuse.marks.words import WORD, Mark, words_at

_lock = new_lock()
_probe = {"writes": 0}


def dicts_mark(dicts: Sequence[dict[Any, Any]], may_be_updated: Sequence[dict[Any, Any]]) -> Mark:
    """The caller keeps them alive. `may_be_updated` are those that `dict.update` may fill while they are empty."""
    return _untried_mark(dicts, may_be_updated) if _works() else object


def _untried_mark(dicts: Sequence[dict[Any, Any]], may_be_updated: Sequence[dict[Any, Any]]) -> Mark:
    if sys.version_info < (3, 12):  # each write is stamped into the dict's fourth word: see PEP 509
        return words_at([id(each) + 3 * WORD for each in dicts])
    return _Watched(dicts, may_be_updated).mark


class _Watched:
    """From 3.12 on Python tells watchers of each write, and torch's compiler has one."""

    def __init__(self, dicts: Sequence[dict[Any, Any]], may_be_updated: Sequence[dict[Any, Any]]) -> None:
        for each in dicts:
            dict_version(each)  # from now on torch watches it
        # torch leaves out one write: that of `update` to a dict that is empty. OrderedDict's sets item by item.
        self._plain = [each for each in may_be_updated if not isinstance(each, OrderedDict)]
        self._last: tuple[int | None, list[dict[Any, Any]], object] = None, [], None

    def mark(self) -> object:
        (writes, empty, mark), now = self._last, _writes_to_watched_dicts()
        if now != writes or any(empty):
            self._last = now, list(filterfalse(None, self._plain)), (mark := object())
        return mark


def _writes_to_watched_dicts() -> int:
    """torch numbers the writes to all the dicts that it watches in one sequence. One of ours tells how far it is."""
    with _lock:
        _probe["writes"] += 1
        return dict_version(_probe) - _probe["writes"]


@cache
def _works() -> bool:
    """Python 3.13.0 tells no watcher of a write to an attribute."""

    class Trial:
        count = 0

    trial = Trial()
    mark = _untried_mark([vars(trial)], ())
    for _ in range(100):  # for long enough that Python specialises the store
        before = mark()
        trial.count += 1
        if mark() == before:
            return False
    return True
