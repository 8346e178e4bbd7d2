"""Whether a model is still as it was when it was recorded. Every call asks, so the usual answer is found in C."""

from typing import Any

from snakefuse.fingerprint import Fingerprint
from snakefuse.graph.places import Fields, Place
from snakefuse.graph.reads import Change, Reads


class Snapshot:
    def __init__(self, reads: Reads) -> None:
        """Of the places and tensors that a run read, as they are now."""
        self._places = [place for place in reads.places.values() if place.watched != set()]
        pairs = [place.comparable() for place in self._places]
        self._live, self._copies = [live for live, _ in pairs], [then for _, then in pairs]
        self._numbers = {place: number for number, place in enumerate(self._places)}
        self._modules = [use.module for use in reads.modules.values()]
        self._classes = list(map(type, self._modules))
        self.fingerprint = Fingerprint(each.holder for each in reads.tensors.values())

    def holds(self) -> bool:
        return self.holds_on_the_host() and self.fingerprint.has_same_values()

    def holds_on_the_host(self) -> bool:
        """All but the sampled values."""
        is_untouched = _are_equal(self._live, self._copies) and list(map(type, self._modules)) == self._classes
        return (is_untouched or not self.differences()) and self.fingerprint.has_same_versions()

    def differences(self) -> list[Change]:
        """In attributes and code. What has changed to no effect is accepted, so that the next answer is quick again."""
        found = [
            Change(Fields(module, kind.__name__), "__class__", type(module))
            for module, kind in zip(self._modules, self._classes, strict=True)
            if type(module) is not kind
        ]
        for number, place in enumerate(self._places):
            if not _are_equal(self._live[number], self._copies[number]):
                _, now = place.comparable()  # first, in case another thread changes it meanwhile
                changes = [Change(place, *each) for each in place.changes().items() if place.is_watched(each[0])]
                changes = [each for each in changes if not (each.key in place.recomputed and each.is_repeat)]
                found += changes
                if not changes:
                    self._copies[number] = now
        return found

    def store(self, place: Place, key: Any, value: Any) -> None:
        """An attribute that the model's code would have stored."""
        place.write(key, value)
        self._copies[self._numbers[place]][key] = value


def _are_equal(live: Any, then: Any) -> bool:
    """Containers compare their items by identity first. Only a replaced tensor or array gets as far as raising."""
    try:
        return bool(then == live)
    except Exception:
        return False
