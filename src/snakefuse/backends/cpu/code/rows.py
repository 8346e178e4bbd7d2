"""The operators that work on one whole row at a time: their driver, a norm and a lookup. attention.py has a third.

Every tensor's channels are adjacent. The call's addresses are x's, the operands' and y's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic

import torch
from typing_extensions import NamedTuple

from snakefuse.backends.cpu.code.ir import Function, Index, Operand, Value
from snakefuse.backends.cpu.code.storage import ELEMENTS, Pointer, narrow, widen
from snakefuse.backends.cpu.code.worker import Word, Worker, read_words
from snakefuse.backends.cpu.machine import Machine


class RowsArguments(NamedTuple, Generic[Word]):
    """Two strides for each of the call's tensors follow it: from item to item, and from row to row."""

    batch: Word
    rows: Word
    function: Word


def row_by_row(machine: Machine) -> Function:
    worker = Worker(machine)
    plan = RowsArguments(*read_words(worker.call.plan, len(RowsArguments._fields)))
    strides, extent = Pointer.to(worker.call.plan, "i64") + len(plan), worker.extent(plan.rows)
    for unit in worker.units(plan.batch * extent, together=plan.batch * extent // (worker.call.threads * 8)):
        item, row = unit // extent, unit % extent
        is_inside = (row < worker.length(item, extent)).cast("zext", "i64")
        places = (each.address for each in (worker.addresses, strides, worker.scratch))
        worker.function.call(plan.function, [*places, item, row, is_inside])
    return worker.function


class Vector(NamedTuple):
    """So many adjacent numbers, which are read and written in fp32."""

    start: Pointer
    size: int
    dtype: torch.dtype = torch.float32

    def part(self, offset: Index, size: int) -> "Vector":
        return Vector(self.start + offset, size, self.dtype)

    def pieces(self, is_unrolled: bool = False) -> Iterator[tuple[Index, Value | None]]:
        """A loop over its whole vectors, and then what is left, with a mask."""
        f = self.start.value.function
        whole = self.size // f.lanes * f.lanes
        for offset in (range if is_unrolled else f.range)(0, whole, f.lanes):
            yield offset, None
        if whole < self.size:
            yield whole, f.first_lanes(f.index(self.size - whole))

    def load(self, offset: Index, mask: Value | None) -> Value:
        return widen((self.start + offset).load(mask), self.dtype)

    def store(self, offset: Index, mask: Value | None, value: Value) -> None:
        (self.start + offset).store(narrow(value, self.dtype), mask)

    def clear(self) -> None:
        for at in self.pieces():
            self.store(*at, self.start.value.function.filled(0))


class Row:
    """The function that the driver calls, as it is being written."""

    def __init__(self, machine: Machine) -> None:
        self.function = Function(machine, 6)
        addresses, strides, scratch, self.item, self.number, is_inside = self.function.parameters
        self._addresses, self._strides = Pointer.to(addresses, "i64"), Pointer.to(strides, "i64")
        self.scratch, self.is_inside = Pointer.to(scratch), is_inside.differs(0)

    def of(self, tensor: int, size: int, dtype: torch.dtype = torch.float32) -> Vector:
        """This row of one of the call's tensors."""
        return self.at(tensor, self.item, self.number, size, dtype)

    def at(self, tensor: int, item: Index, row: Index, size: int, dtype: torch.dtype = torch.float32) -> Vector:
        offset = self._strides[2 * tensor] * item + self._strides[2 * tensor + 1] * row
        return Vector(Pointer.to(self._addresses[tensor], ELEMENTS[dtype]) + offset, size, dtype)

    @contextmanager
    def writing(self, y: Vector) -> Iterator[None]:
        """What writes y within the item. Past its end y is zero."""
        with self.function.when(self.is_inside.equals(0)):
            y.clear()
        with self.function.when(self.is_inside):
            yield


def normalise(machine: Machine, channels: int, eps: float, is_centred: bool, dtype: torch.dtype) -> Function:
    row = Row(machine)
    f, (x, gain, bias), y = row.function, (row.of(each, channels) for each in range(3)), row.of(3, channels, dtype)
    with row.writing(y):
        # About the first channel, so that a large mean costs no accuracy.
        origin = x.start[0].splat() if is_centred else f.filled(0)
        totals, squares = f.variable(f.filled(0)), f.variable(f.filled(0))

        def deviation(offset: Index, mask: Value | None, mean: Operand) -> Value:
            value = x.load(offset, mask) - origin - mean
            return value if mask is None else mask.select(value, 0)

        for at in x.pieces() if is_centred else ():
            totals.set(totals.get() + deviation(*at, 0))
        mean = (totals.get().total() / channels).splat()
        for at in x.pieces():
            value = deviation(*at, mean)
            squares.set(value.fma(value, squares.get()))
        scale = (1 / (squares.get().total() / channels + eps).intrinsic("sqrt")).splat()
        for at in x.pieces():
            y.store(*at, (deviation(*at, mean) * scale).fma(gain.load(*at), bias.load(*at)))
    return f


def look_up(machine: Machine, channels: int, books: int, dtype: torch.dtype) -> Function:
    """An entry of the table, and a Book, is a row of its tensor."""
    row = Row(machine)
    f, codes, y, total = row.function, row.of(0, 1).start, row.of(3, channels, dtype), Vector(row.scratch, channels)
    with row.writing(y):
        total.clear()
        for book in f.range(0, books):
            channel, low, high, offset = (row.at(2, 0, book, 4).start[each] for each in range(4))
            code = codes[channel.cast("fptosi", "i64")]
            with f.when((code >= low) & (code < high)):
                entry = row.at(1, 0, (code + offset).cast("fptosi", "i64"), channels)
                for at in total.pieces():
                    total.store(*at, total.load(*at) + entry.load(*at))
        for at in total.pieces():
            y.store(*at, total.load(*at))
    return f
