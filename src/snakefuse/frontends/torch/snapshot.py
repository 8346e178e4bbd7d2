"""Whether a model is still as it was when it was recorded.

Every call asks, so the usual answer takes no loop in Python: no dict has been written to, and all other places read
as they did. Only if that fails are the places compared one by one.
"""

from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

from snakefuse.fingerprint import Fingerprint
from snakefuse.frontends.torch.places import Entries, Fields, Place
from snakefuse.frontends.torch.reads import Change, Reads
from snakefuse.marks import dicts_mark


class Snapshot:
    def __init__(self, reads: Reads) -> None:
        """Of the places and tensors that a run read, as they were when it began."""
        self._places: dict[int, Place] = {}
        self._modules: list[Any] = []
        self._tensors: dict[int, Any] = {}
        modules, tensors = (
            (use.module for use in reads.modules.values()),
            (each.holder for each in reads.tensors.values()),
        )
        self._add(reads.places.values(), modules, tensors)

    def include(self, other: "Snapshot") -> None:
        """What a run on another path read. The model must not have changed between the two."""
        self._add(other._places.values(), other._modules, other._tensors.values())

    def _add(self, places: Iterable[Place], modules: Iterable[Any], tensors: Iterable[Any]) -> None:
        for place in (each for each in places if each.watched != set()):
            known = self._places.setdefault(id(place.holder), place)
            if known is not place:
                known.watched = (
                    None if known.watched is None or place.watched is None else known.watched | place.watched
                )
        self._modules = list({id(each): each for each in (*self._modules, *modules)}.values())
        self._classes = list(map(type, self._modules))
        self._tensors |= {id(each): each for each in tensors}
        self.fingerprint = Fingerprint(self._tensors.values())
        self._readings: list[Any] = []  # when there last was no difference
        self._index()

    def holds(self) -> bool:
        return self._has_same_places() and self.fingerprint.holds()

    def holds_on_the_host(self) -> bool:
        """All but the values that are sampled on a device."""
        return self._has_same_places() and self.fingerprint.holds_on_the_host()

    def _has_same_places(self) -> bool:
        readings = [each() for each in self._readers]
        if not _are_alike(readings, self._readings) or list(map(type, self._modules)) != self._classes:
            if self.differences():
                return False
            self._readings = readings
        return True

    def differences(self) -> list[Change]:
        """In attributes and code."""
        found = [
            Change(Fields(module, kind.__name__), "__class__", type(module))
            for module, kind in zip(self._modules, self._classes, strict=True)
            if type(module) is not kind
        ]
        found += [change for place in self._elsewhere for change in self._differences(place)]
        for place, copy in () if _are_identical(self._dicts, self._copies) else self._copied:
            if (copy or place.holder) and not _are_identical([place.holder], [copy]):
                now = place.read()  # first, in case another thread changes it meanwhile
                found += (changes := self._differences(place))
                if not changes:
                    copy.clear()
                    copy.update(now)
        return found

    def store(self, place: Place, key: Any, value: Any) -> None:
        """An attribute that the model's code would have stored."""
        place.write(key, value)
        self._copy_of[place][key] = value

    def _index(self) -> None:
        places = self._places.values()
        self._copy_of: dict[Place, dict[Any, Any]] = {  # these also take in the changes that have no effect
            place: dict(place.before) for place in places if isinstance(place, Entries)
        }
        self._elsewhere = [place for place in places if place not in self._copy_of]
        self._copied, self._copies = list(self._copy_of.items()), list(self._copy_of.values())
        self._dicts = [place.holder for place in self._copy_of]
        # The others are modules' registries, which torch fills name by name. There are thousands of those.
        wholly_read = [place.holder for place in self._copy_of if place.watched is None]
        self._readers = [
            dicts_mark(self._dicts, wholly_read),
            *(each for place in self._elsewhere for each in place.readers()),
        ]

    def _differences(self, place: Place) -> list[Change]:
        changes = [Change(place, key, value) for key, value in place.changes().items() if place.is_watched(key)]
        changes = [each for each in changes if not (each.key in place.recomputed and each.is_repeat)]
        if not changes and place.is_reordered:
            return [Change(place, None, place.holder)]
        return [each for each in changes if not self._adopt(each)]

    def _adopt(self, change: Change) -> bool:
        """A new empty list or dict for an empty one, as ends a streaming mode, is watched in its stead."""
        old, new = change.place.before.get(change.key), change.value
        place = self._places.get(id(old))
        if place is None or type(old) is not type(new) or not isinstance(new, (dict, list, set)) or new:
            return False
        holders = (value for each in self._places.values() for value in each.before.values() if value is old)
        if any(place.before.values() if isinstance(new, (list, set)) else [place.before]) or len(list(holders)) > 1:
            return False
        place.holder = change.place.before[change.key] = new
        self._places[id(new)] = self._places.pop(id(old))
        self._index()
        self._readings = []
        return True


def _are_alike(now: list[Any], then: list[Any]) -> bool:
    """Lists compare their items by identity first. Only a replaced tensor or array gets as far as raising."""
    try:
        return now == then and list(map(type, now)) == list(map(type, then))
    except Exception:
        return False


def _are_identical(dicts: list[dict[Any, Any]], copies: list[dict[Any, Any]]) -> bool:
    """The same objects in the same order."""

    def flat(each: list[dict[Any, Any]]) -> Iterable[Any]:
        return chain.from_iterable(chain(map(dict.keys, each), map(dict.values, each)))

    return list(map(len, dicts)) == list(map(len, copies)) and all(map(is_, flat(dicts), flat(copies)))
