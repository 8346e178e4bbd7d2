"""Decides when a model that no capture fits is worth capturing again, since that takes seconds.

Such a state is told by how it departs from the latest capture: which attributes differ, and the types of their values.
That stays the same from call to call while a model streams by itself, so what was learnt is not learnt again.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from snakefuse.frontends.torch.places import is_same
from snakefuse.frontends.torch.reads import Change
from snakefuse.frontends.torch.snapshot import Snapshot
from snakefuse.frontends.torch.trace import leaves

_WORTHWHILE_CALLS = 16  # a capture that serves fewer was wasted
_MOST_WASTED = 3  # in a row
_MOST_PATIENCE = 1024
_SETTINGS = (bool, int, float, str)


@dataclass
class Departure:
    """What is known of the states that depart in one way."""

    patience: int = 0  # the calls for which such a state must last before anything is tried with it
    reason: str = ""  # why the original runs meanwhile
    may_keep_state: bool = False  # so the original is to be watched before it is captured
    wasted: int = 0  # captures, in a row
    lasted: int = 0
    values: tuple[Any, ...] = ()  # at the last call

    @property
    def is_due(self) -> bool:
        return self.lasted >= self.patience

    def put_off(self, reason: str, may_keep_state: bool) -> None:
        """For twice as long each time."""
        least = 1 if may_keep_state else _WORTHWHILE_CALLS  # watching a call costs far less than a capture
        self.patience = min(max(2 * self.patience, least), _MOST_PATIENCE)
        self.reason, self.may_keep_state, self.lasted = reason, may_keep_state, 0


class Departures:
    def __init__(self) -> None:
        self.snapshot: Snapshot | None = None  # that they are from
        self.served = 0  # calls since the latest capture
        self._known: dict[Hashable, Departure] = {}
        self._cause = Departure()  # of the latest capture

    def now(self, mode: Hashable) -> Departure:
        """It counts as one more call in this state."""
        differences = self.snapshot.differences() if self.snapshot else []
        key = frozenset(
            (id(place.holder), name if isinstance(name, str) else None, getattr(value, "__code__", type(value)))
            for place, name, value in differences
        )
        if (mode, key) not in self._known:
            self._known[mode, key] = Departure(may_keep_state=not all(map(_is_plain, differences)))
        departure = self._known[mode, key]
        if departure.patience:
            settings = (each.value if isinstance(each.value, _SETTINGS) else id(each.value) for each in differences)
            values = (*settings, *(self.snapshot.fingerprint.digest() if self.snapshot else ()))
            departure.lasted = departure.lasted + 1 if is_same(values, departure.values) else 0
            departure.values = values
        return departure

    def note_capture(self, departure: Departure) -> None:
        self._cause.wasted = 0 if self.served >= _WORTHWHILE_CALLS else self._cause.wasted + 1
        departure.patience = _WORTHWHILE_CALLS if departure.wasted + 1 >= _MOST_WASTED else 0
        departure.reason, departure.lasted = "it changes too often to be captured again each time", 0
        self._cause, self.served = departure, 0


def _is_plain(change: Change) -> bool:
    """A setting, or a new tensor or layer for an old one. Another object may be a stream's state, or a hook."""
    if change.is_removal or isinstance(change.place.before.get(change.key), Tensor):
        return True
    return all(isinstance(each, (*_SETTINGS, nn.Module, type)) for each in leaves(change.value))
