"""What a job reports, and how a table looks it up."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

ABSENT = "not measured"


class Key(NamedTuple):
    subject: str  # a layer, a model or the machine
    case: str | None  # a layer's contender, or a model's shape
    quantity: str


SETUP, PEAK = Key("machine", None, "setup"), Key("machine", None, "peak TFLOP/s")


@dataclass(frozen=True)
class Result:
    key: Key
    value: float | str
    failed: bool = False  # then the value says why

    def __str__(self) -> str:
        value = f"{self.value:.4g}" if isinstance(self.value, float) else str(self.value).splitlines()[-1]
        return f"{', '.join(filter(None, self.key))}: {'failed: ' * self.failed}{value}"

    def to_json(self) -> str:
        return json.dumps([*self.key, self.value, self.failed])

    @classmethod
    def from_json(cls, line: str) -> "Result":
        *key, value, failed = json.loads(line)
        return cls(Key(*key), value, failed)


@dataclass(frozen=True)
class Figures:
    """Looks results up, and remembers what was asked for. A failure counts as a result."""

    results: dict[Key, Result]
    asked: set[Key] = field(default_factory=set)

    @classmethod
    def of(cls, results: Iterable[Result]) -> "Figures":
        """Of the results for one key the first counts, and any figure before a failure."""
        ranked = sorted(results, key=lambda result: result.failed)
        return cls({result.key: result for result in reversed(ranked)})

    @property
    def complete(self) -> bool:
        return self.asked <= self.results.keys()

    @property
    def empty(self) -> bool:
        return self.asked.isdisjoint(self.results.keys() - {SETUP, PEAK})

    def _find(self, key: Key) -> Result | None:
        self.asked.add(key)
        return self.results.get(key)

    def number(self, key: Key) -> float | None:
        result = self._find(key)
        return None if result is None or result.failed else float(result.value)

    def cell(self, key: Key, form: str = "") -> str:
        if (result := self._find(key)) is None:
            return ABSENT
        return f"failed: {result.value}" if result.failed else format(result.value, form)

    def caption(self) -> str:
        return f"*{self.cell(SETUP)}. Matmul peak, TFLOP/s: {self.cell(PEAK, '.0f')}.*"


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or denominator is None else numerator / denominator


def shown(value: float | None, form: str, unit: str = "") -> str:
    """For a figure that is derived from others, whose own cells say why they are missing."""
    return "-" if value is None else f"{value:{form}}{unit}"
