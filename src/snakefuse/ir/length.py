"""A length as an exact function of the input's frames.

Adding, scaling and rounding keep a function of one form: a straight line plus a term that repeats. That form is
canonical, so padding that a model computes with `ceil` is seen to be constant where it is.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple, TypeAlias

Rational: TypeAlias = int | float | Fraction

_MAX_PERIOD = 2**16
_TEXT = re.compile(r"\(?(?:(-?\d+)?(n))?\+?\{?(-?\d+(?:\|-?\d+)*)?\}?(?:\)/([1-9]\d*))?(?:@(\d+))?")


@dataclass(frozen=True)
class Length:
    """(slope * frames + offsets[frames % len(offsets)]) / divisor"""

    slope: int
    offsets: tuple[int, ...]
    divisor: int = 1
    # In a stream's step, the formula may be only a bound. Then these edges, by their number, give each item's length.
    edges: int | None = None

    @staticmethod
    def of(value: Length | Rational) -> Length:
        if isinstance(value, Length):
            return value
        numerator, divisor = value.as_integer_ratio()
        return Length(0, (numerator,), divisor)

    @staticmethod
    def parse(text: str) -> Length:
        """The inverse of `str`."""
        if not (text and (match := _TEXT.fullmatch(text))):
            raise ValueError(f"{text[:40]!r} is no length")
        slope, frames, offsets, divisor, edges = match.groups()
        length = _reduced(int(slope or 1) if frames else 0, [*map(int, (offsets or "0").split("|"))], int(divisor or 1))
        return replace(length, edges=int(edges)) if edges else length

    def __str__(self) -> str:
        """With n for the frames: 1, 256n, 2n-3, or with offsets for an even and an odd n, (n+{0|1})/2."""
        line = {0: "", 1: "n"}.get(self.slope, f"{self.slope}n")
        offsets = "|".join(map(str, self.offsets))
        terms = [line, "" if line and offsets == "0" else f"{{{offsets}}}" if len(self.offsets) > 1 else offsets]
        text = "+".join(filter(None, terms)).replace("+-", "-")
        text = text if self.divisor == 1 else f"({text})/{self.divisor}"
        return text if self.edges is None else f"{text}@{self.edges}"

    @property
    def constant(self) -> Fraction | None:
        return Fraction(self.offsets[0], self.divisor) if self.slope == 0 and len(self.offsets) == 1 else None

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the most that it is at any length."""
        ends = [self.slope + offset for offset in self.offsets]
        least, most = min(ends) / self.divisor, max(ends) / self.divisor
        return -math.inf if self.slope < 0 else least, math.inf if self.slope > 0 else most

    def at(self, frames: int) -> int:
        return self.numerator(frames) // self.divisor

    def numerator(self, frames: int) -> int:
        return self.slope * frames + self.offsets[frames % len(self.offsets)]

    def at_most(self, frames: int) -> int:
        """A bound for every input up to this long."""
        return (self.slope * frames + max(self.offsets)) // self.divisor

    def minimum(self, other: Length) -> Length:
        """With one of the same slope."""
        excess = self - other
        return self - _reduced(0, [max(each, 0) for each in excess.offsets], excess.divisor)

    def __add__(self, other: Length | Rational) -> Length:
        if type(other) is int:  # which leaves it reduced
            return Length(self.slope, tuple([each + other * self.divisor for each in self.offsets]), self.divisor)
        other = Length.of(other)
        if other == ZERO:
            return self
        period = _checked(math.lcm(len(self.offsets), len(other.offsets)))
        ours, theirs = (each.offsets * (period // len(each.offsets)) for each in (self, other))
        offsets = [a * other.divisor + b * self.divisor for a, b in zip(ours, theirs, strict=True)]
        return _reduced(self.slope * other.divisor + other.slope * self.divisor, offsets, self.divisor * other.divisor)

    def __mul__(self, other: Length | Rational) -> Length:
        if type(other) is int:
            return _reduced(self.slope * other, [each * other for each in self.offsets], self.divisor)
        other = Length.of(other)
        if other.constant is None:
            if self.constant is None:
                raise ArithmeticError("a product of two lengths")
            return other * self
        factor = other.offsets[0]
        return _reduced(self.slope * factor, [each * factor for each in self.offsets], self.divisor * other.divisor)

    def __truediv__(self, other: Length | Rational) -> Length:
        divisor = Length.of(other).constant
        if divisor is None:
            raise ArithmeticError("a division by a length")
        return self * (1 / divisor)

    def __floor__(self) -> Length:
        period = _checked(math.lcm(len(self.offsets), self.divisor // math.gcd(self.slope, self.divisor)))
        offsets = [self.at(frames) * self.divisor - self.slope * frames for frames in range(period)]
        return _reduced(self.slope, offsets, self.divisor)

    def __ceil__(self) -> Length:
        return -(-self).__floor__()

    def __floordiv__(self, other: Length | Rational) -> Length:
        return self if other == 1 == self.divisor else (self / other).__floor__()

    def __mod__(self, other: Length | Rational) -> Length:
        return self - self // other * other

    def __neg__(self) -> Length:
        return self * -1

    def __sub__(self, other: Length | Rational) -> Length:
        return self + (-other if type(other) is int else -Length.of(other))


class Condition(NamedTuple):
    """The graph is the model only for inputs at which `holds(amount, 0)` is `expected`."""

    amount: Length
    holds: Callable[[int, int], bool]
    expected: bool = True

    def is_met(self, frames: int) -> bool:
        return self.holds(self.amount.numerator(frames), 0) == self.expected

    @property
    def is_met_when_long(self) -> bool:
        return all(self.is_met(2**40 + each) for each in range(len(self.amount.offsets)))


class Rounding(NamedTuple):
    """A place where the model computes a size in floats. The graph is the model only where that rounds as it should."""

    agrees: Callable[[int], bool]  # at this many frames
    reason: str  # if it does not


class Size(NamedTuple):
    """Of a model's input."""

    batch: int
    frames: int  # of the first argument that has a time axis


FRAMES = Length(1, (0,))
ZERO, ONE = Length.of(0), Length.of(1)


def _checked(period: int) -> int:
    if period > _MAX_PERIOD:
        raise ArithmeticError(f"a length that repeats only every {period} frames")
    return period


def _reduced(slope: int, offsets: list[int], divisor: int) -> Length:
    count = len(offsets)
    period = next(p for p in range(1, count + 1) if count % p == 0 and offsets[p:] == offsets[: count - p])
    common = math.gcd(slope, divisor, *offsets[:period])
    return Length(slope // common, tuple(each // common for each in offsets[:period]), divisor // common)
