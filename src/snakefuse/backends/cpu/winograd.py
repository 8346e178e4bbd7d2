"""Winograd's F(m, r): m outputs of an r-tap filter from m + r - 1 products, one for each point of a polynomial.

    outputs = collect @ ((weigh @ taps) * (spread @ inputs))

A longer filter is cut into chunks of m taps. Chunk c of one tile then reads what chunk 0 of the c-th next tile does,
so the input is spread once, and the chunks are added up before they are collected.
"""

from functools import cache
from typing import NamedTuple

import numpy

from snakefuse.backends.cpu.code.transforms import Matrix
from snakefuse.geometry import ceil_div

# By their number, without 0 and infinity. These sets amplify rounding least among eighths up to 4.
_POINTS = {
    2: (1, -1),
    3: (0.75, -0.75, 1.5),
    4: (0.75, -0.75, 1.375, -1.375),
    5: (0.625, -0.625, 1, -1, 3),
    6: (0.5, -0.5, 1, -1, 2, -2),
    8: (0.5, -0.5, 0.75, -0.75, 1.25, -1.25, 2.5, -2.5),
    9: (0.625, -0.625, 1, -1, 1.25, -1.25, 2.5, -2.5, 0.25),
}


class Term(NamedTuple):
    """One product: a point's plane, `chunk` tiles on, times this mix of the taps."""

    point: int
    chunk: int
    mix: tuple[float, ...]


class Scheme(NamedTuple):
    outputs: int
    taps: int

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def most_ratio(self) -> int:
        """How far a tile's loudest row may be above the loudest that an output's taps read, before that output is
        computed directly. Up to here its error stays 80 dB below its own frame. Eleven points round the worst."""
        return 8 if self.points > 10 else 16

    def fits(self, taps: int) -> bool:
        return taps == self.taps or (taps > self.taps == self.outputs)

    def chunks(self, taps: int) -> int:
        return ceil_div(taps, self.taps)


SCHEMES = [
    Scheme(3, 2),
    Scheme(4, 2),
    Scheme(4, 3),
    Scheme(4, 4),
    Scheme(6, 3),
    Scheme(4, 5),
    Scheme(4, 7),
    Scheme(6, 6),
]


@cache
def spread(scheme: Scheme) -> Matrix:
    """Each line is the polynomial whose roots are all the other finite points."""
    points = _finite_points(scheme)
    lines = [[*_with_roots([each for each in points if each != point]), 0.0] for point in points]
    return tuple(map(tuple, [*lines, _with_roots(points)]))


@cache
def collect(scheme: Scheme) -> Matrix:
    points, last = _finite_points(scheme), scheme.outputs - 1
    return tuple((*(point**power for point in points), float(power == last)) for power in range(last + 1))


@cache
def terms(scheme: Scheme, taps: int) -> tuple[Term, ...]:
    """Infinity weighs only a chunk's last tap, so a short chunk has no term for it."""
    points, powers = _finite_points(scheme), numpy.arange(scheme.taps)
    weigh = [point**powers / numpy.prod([point - each for each in points if each != point]) for point in points]
    found = []
    for point, line in enumerate([*weigh, powers == scheme.taps - 1]):
        for chunk in range(scheme.chunks(taps)):
            mix = numpy.concatenate([numpy.zeros(chunk * scheme.taps), line, numpy.zeros(taps)])[:taps]
            found += [Term(point, chunk, tuple(mix.tolist()))] if mix.any() else []
    return tuple(found)


def _finite_points(scheme: Scheme) -> list[float]:
    return [0.0, *map(float, _POINTS[scheme.points - 2])]


def _with_roots(roots: list[float]) -> list[float]:
    """From the constant term up. The points are short binary fractions, so this is exact."""
    return [float(each) for each in numpy.poly(roots)[::-1]]
