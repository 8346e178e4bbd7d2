"""Small linear maps between the rows of panels: Winograd's transforms, and resampling filters."""

from collections.abc import Sequence
from typing import NamedTuple

from snakefuse.backends.cpu.code.ir import Function, Index, Value
from snakefuse.backends.cpu.code.storage import Pointer
from snakefuse.backends.cpu.machine import Machine

Matrix = tuple[tuple[float, ...], ...]


class Walk(NamedTuple):
    """Where a transform finds its rows: an address, and strides in floats."""

    start: Index
    group: Index
    phase: Index
    row: Index


def transform(machine: Machine, matrix: Matrix) -> Function:
    """target[group, phase] = matrix @ source[group, phase]. It takes two walks, and the groups, phases and columns."""
    f = Function(machine, 11)
    source, target = Walk(*f.parameters[:4]), Walk(*f.parameters[4:8])
    groups, phases, columns = f.parameters[8:]
    for group in f.range(0, groups):
        for phase in f.range(0, phases):
            for column in f.range(0, columns, f.lanes):
                reads, writes = (
                    (Pointer.to(f.index(each.start)) + (group * each.group + phase * each.phase + column)).opaque()
                    for each in (source, target)
                )
                rows = [(reads + f.index(source.row) * index).load() for index in range(len(matrix[0]))]
                for index, result in enumerate(_product(matrix, rows)):
                    (writes + f.index(target.row) * index).store(result)
    return f


def _product(matrix: Matrix, rows: Sequence[Value]) -> list[Value]:
    """Points come in pairs, p and -p, which halves the work: their lines of the matrix differ only in the odd signs."""

    def mirrored(line: Sequence[float]) -> list[float]:
        return [-each if index % 2 else each for index, each in enumerate(line)]

    def are_pair(lines: Sequence[Sequence[float]], index: int) -> bool:
        return index + 1 < len(lines) and list(lines[index + 1]) == mirrored(lines[index])

    columns = list(zip(*matrix, strict=True))
    terms = [list(zip(line, rows, strict=True)) for line in matrix]
    for index in filter(lambda index: are_pair(columns, index), range(len(columns))):
        butterfly = rows[index] + rows[index + 1], rows[index] - rows[index + 1]
        for number, line in enumerate(terms):
            line[index], line[index + 1] = (matrix[number][index], butterfly[number % 2]), (0, rows[index])

    results: list[Value] = []
    while (index := len(results)) < len(matrix):
        if are_pair(matrix, index):
            even, odd = _dot(terms[index][::2]), _dot(terms[index][1::2])
            results += [even + odd, even - odd]
        else:
            results.append(_dot(terms[index]))
    return results


def _dot(terms: Sequence[tuple[float, Value]]) -> Value:
    (factor, row), *others = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    total = row if factor == 1 else row * factor
    for factor, row in others:
        total = row.fma(factor, total)
    return total


class Filter(NamedTuple):
    """One period of a resampling filter: for each row that it writes, the rows that it reads, each with its tap."""

    rows: tuple[tuple[tuple[int, int], ...], ...]
    advance: int  # rows read, from one period to the next
    gain: int

    @property
    def span(self) -> int:
        return 1 + max(row for terms in self.rows for row, _ in terms)

    @property
    def periods_at_once(self) -> int:
        """Enough sums side by side to hide their latency, unless that would take long to compile."""
        return max(1, min(8 // len(self.rows), 128 // sum(map(len, self.rows))))


def resample(machine: Machine, filter: Filter, pitch: int) -> Function:
    """It takes the source, the target, the taps, the periods, which it rounds up, and the columns."""
    f = Function(machine, 5)
    source, target, taps = map(Pointer.to, f.parameters[:3])
    periods, columns = f.parameters[3:]
    used = sorted({tap for terms in filter.rows for _, tap in terms})
    weights = {tap: (taps[tap] * filter.gain).splat() for tap in used}
    terms = sorted(
        (period * filter.advance + row, period * len(filter.rows) + output, tap)
        for period in range(filter.periods_at_once)
        for output, each in enumerate(filter.rows)
        for row, tap in each
    )
    for first in f.range(0, periods, filter.periods_at_once):
        for column in f.range(0, columns, f.lanes):
            reads = source + (first * (filter.advance * pitch) + column)
            writes = target + (first * (len(filter.rows) * pitch) + column)
            sums: dict[int, Value] = {}
            for row, output, tap in terms:
                sample = (reads + row * pitch).load()
                sums[output] = sample.fma(weights[tap], sums[output]) if output in sums else sample * weights[tap]
            for output in range(filter.periods_at_once * len(filter.rows)):
                (writes + output * pitch).store(sums.get(output, f.filled(0)))
    return f
