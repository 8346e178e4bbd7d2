"""Whether a model is still as it was when it was recorded.

Every call asks, so the usual answer takes no loop in Python: no dict has been written to, and all other places read
as they did. Only if that fails are the places compared one by one.
"""

from operator import call
from typing import Any

from snakefuse.fingerprint import Fingerprint
from snakefuse.graph.dict_writes import write_marker
from snakefuse.graph.places import Entries, Fields, Place
from snakefuse.graph.reads import Change, Reads


class Snapshot:
    def __init__(self, reads: Reads) -> None:
        """Of the places and tensors that a run read, as they were when it began."""
        places = [place for place in reads.places.values() if place.watched != set()]
        self._in_dicts = [place for place in places if isinstance(place, Entries)]
        self._elsewhere = [place for place in places if not isinstance(place, Entries)]
        self._dicts = [place.holder for place in self._in_dicts]
        self._copies = [dict(place.before) for place in self._in_dicts]  # which also take in changes of no effect
        self._modules = [use.module for use in reads.modules.values()]
        self._classes = list(map(type, self._modules))
        self._readers = [write_marker(self._dicts), *(each for place in self._elsewhere for each in place.readers())]
        self._readings: list[Any] = []  # when there last was no difference
        self.fingerprint = Fingerprint(each.holder for each in reads.tensors.values())

    def holds(self) -> bool:
        return self.holds_on_the_host() and self.fingerprint.has_same_values()

    def holds_on_the_host(self) -> bool:
        """All but the sampled values."""
        readings = list(map(call, self._readers))
        if not _are_equal(readings, self._readings) or list(map(type, self._modules)) != self._classes:
            if self.differences():
                return False
            self._readings = readings
        return self.fingerprint.has_same_versions()

    def differences(self) -> list[Change]:
        """In attributes and code."""
        found = [
            Change(Fields(module, kind.__name__), "__class__", type(module))
            for module, kind in zip(self._modules, self._classes, strict=True)
            if type(module) is not kind
        ]
        found += [change for place in self._elsewhere for change in _differences(place)]
        for number, place in enumerate(() if _are_equal(self._dicts, self._copies) else self._in_dicts):
            if not _are_equal(place.holder, self._copies[number]):
                now = place.read()  # first, in case another thread changes it meanwhile
                found += (changes := _differences(place))
                if not changes:
                    self._copies[number] = now
        return found


def _differences(place: Place) -> list[Change]:
    changes = (Change(place, key, value) for key, value in place.changes().items() if place.is_watched(key))
    return [each for each in changes if not (each.key in place.recomputed and each.is_repeat)]


def _are_equal(now: Any, then: Any) -> bool:
    """Containers compare their items by identity first. Only a replaced tensor or array gets as far as raising."""
    try:
        return bool(then == now)
    except Exception:
        return False
