"""One row of a stream's attention, for all heads: ir/ops/attention.py has the definition.

A step has few queries, so its time goes to reading the ring. Each row of that is read in order, once for the keys and
once for the values. Rotary positions count from the query, which then stays as it is.
"""

import math

import torch

from snakefuse.backends.cpu.code.ir import Function, Value
from snakefuse.backends.cpu.code.numbers import PRIMITIVES
from snakefuse.backends.cpu.code.rows import Row, Vector
from snakefuse.backends.cpu.code.storage import Pointer
from snakefuse.backends.cpu.machine import Machine
from snakefuse.geometry import round_up
from snakefuse.ir.ops.attention import AttentionStep


def scratch_floats(op: AttentionStep) -> int:
    return round_up(op.heads * (op.width + _score_pitch(op)), 16)


def attend(machine: Machine, op: AttentionStep, dtype: torch.dtype) -> Function:
    return _Query(Row(machine), op, dtype).write()


def _score_pitch(op: AttentionStep) -> int:
    return op.past + op.block + op.future + 16  # with room for a vector of -inf after the last


class _Query:
    def __init__(self, row: Row, op: AttentionStep, dtype: torch.dtype) -> None:
        self._row, self._f, self._op, self._dtype = row, row.function, op, dtype
        self._frequencies, self._slopes = op.split(range(1, 3))  # their numbers among the call's tensors
        edges, cursor, self._ring, y = op.state_of(range(1, 7))[:4]
        first, end, self._slot, self._newest, self._size, place_in_block = (
            row.at(tensor, row.item, 0, 1).start[each].cast("fptosi", "i64")
            for tensor, count in ((edges, 2), (cursor, 4))
            for each in range(count)
        )
        block_start = row.number - (row.number + place_in_block) % op.block
        self._first = (block_start - op.past).at_least(first - op.before)  # of its keys, among x's rows
        self._stop = (block_start + op.block + op.future).at_most(end - op.before).at_least(self._first)
        self._queries, self._y = (row.of(each, op.heads * op.width, dtype) for each in (0, y))
        self._mixed = Vector(row.scratch, op.heads * op.width)

    def write(self) -> Function:
        f, op = self._f, self._op
        with self._row.writing(self._y):
            new, kept = self._in_x(self._row.number), self._in_ring(self._row.number)
            for at in new.pieces():
                kept.store(*at, new.load(*at))
            for key in f.range(self._first, self._stop):
                self._score(key)
            for head in f.range(0, op.heads):
                self._softmax(self._scores(head))
            self._mixed.clear()
            for key in f.range(self._first, self._stop):
                self._mix(key)
            for at in self._y.pieces():
                self._y.store(*at, self._mixed.load(*at))
        return f

    def _score(self, key: Value) -> None:
        f, op, keys = self._f, self._op, self._pairs(key)
        ahead, half, turns = (key - self._row.number).cast("sitofp", "float"), op.width // 2, []
        if op.has_rotary:
            frequencies = self._row.at(self._frequencies, 0, 0, half)
            angles = [(at, frequencies.load(*at) * ahead.splat()) for at in frequencies.pieces(is_unrolled=True)]
            turns = [(at, PRIMITIVES["cos"](angle), PRIMITIVES["sin"](angle)) for at, angle in angles]
        for head in f.range(0, op.heads):
            q, k = self._queries.part(head * op.width, op.width), keys.part(self._key_head(head), op.width)
            total = f.filled(0)
            for (offset, mask), cos, sin in turns:
                (q1, q2), (k1, k2) = ([each.load(offset + it, mask) for it in (0, half)] for each in (q, k))
                total = q1.fma(k1, q2 * k2).fma(cos, q2.fma(k1, -q1 * k2).fma(sin, total))
            for at in () if turns else q.pieces(is_unrolled=True):
                total = q.load(*at).fma(k.load(*at), total)
            score = total.total() * op.scale
            if op.has_slopes:
                score -= self._row.at(self._slopes, 0, 0, op.heads).start[head] * abs(ahead)
            (self._scores(head) + (key - self._first)).store(score)

    def _softmax(self, scores: Pointer) -> None:
        f, count = self._f, self._stop - self._first
        (scores + count).store(f.filled(-math.inf))
        peak, totals = f.variable(scores[0]), f.variable(f.filled(0))
        for key in f.range(1, count):
            peak.set(peak.get().at_least(scores[key]))
        for key in f.range(0, count, f.lanes):
            weights = PRIMITIVES["exp"]((scores + key).load() - peak.get().splat())
            (scores + key).store(weights)
            totals.set(totals.get() + weights)
        scale = (1 / totals.get().total()).splat()
        for key in f.range(0, count, f.lanes):
            (scores + key).store((scores + key).load() * scale)

    def _mix(self, key: Value) -> None:
        op, pairs = self._op, self._pairs(key)
        for head in self._f.range(0, op.heads):
            weight, mixed = self._scores(head)[key - self._first].splat(), self._mixed.part(head * op.width, op.width)
            values = pairs.part(self._key_head(head) + op.key_heads * op.width, op.width)
            for at in mixed.pieces(is_unrolled=True):
                mixed.store(*at, weight.fma(values.load(*at), mixed.load(*at)))

    def _scores(self, head: Value) -> Pointer:
        return self._row.scratch + self._mixed.size + head * _score_pitch(self._op)

    def _key_head(self, head: Value) -> Value:
        """Its first channel."""
        return head // (self._op.heads // self._op.key_heads) * self._op.width

    def _pairs(self, row: Value) -> Vector:
        """A row's keys, and then its values."""
        new, kept = self._in_x(row), self._in_ring(row)
        return new._replace(start=Pointer((row < 0).select(kept.start.value, new.start.value), new.start.element))

    def _in_x(self, row: Value) -> Vector:
        size = 2 * self._op.key_heads * self._op.width
        return self._row.at(0, self._row.item, row, size, self._dtype).part(self._queries.size, size)

    def _in_ring(self, row: Value) -> Vector:
        place = (self._newest + row + self._size) % self._size
        return self._row.at(self._ring, self._slot, place, 2 * self._op.key_heads * self._op.width, self._dtype)
