"""The random generators outside torch that a model can reach. numpy's draws show only in their state."""

import pickle
import random
from typing import Any

import numpy

GENERATORS = (numpy.random.Generator, numpy.random.RandomState, random.Random)
_SHARED = (numpy.random.mtrand._rand, random.random.__self__)  # type: ignore[attr-defined]


class Generators:
    def __init__(self) -> None:
        self._first: dict[Any, Any] = {}  # the state of each
        self._last: dict[Any, bytes] = {}

    def add(self, generator: Any) -> None:
        if not isinstance(generator, random.SystemRandom):  # which has no state
            self._first[generator] = _state_of(generator)
            self._last[generator] = pickle.dumps(self._first[generator])

    def have_moved(self) -> bool:
        """Since this was last asked."""
        before, self._last = self._last, {each: pickle.dumps(_state_of(each)) for each in self._last}
        return before != self._last

    def rewind(self) -> None:
        """The model's own. Other threads may have drawn from those that all share."""
        for generator, state in self._first.items():
            if isinstance(generator, numpy.random.Generator):
                generator.bit_generator.state = state
            elif generator not in _SHARED:
                generator.__setstate__(state)


def _state_of(generator: Any) -> Any:
    return generator.bit_generator.state if isinstance(generator, numpy.random.Generator) else generator.__getstate__()
