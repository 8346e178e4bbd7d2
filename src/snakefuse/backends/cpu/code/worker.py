"""A driver's entry: every thread calls it with the same words, and takes units of work until none is left."""

from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from snakefuse.backends.cpu.code.ir import Function, Index, Value
from snakefuse.backends.cpu.code.stage import Block, run_stage
from snakefuse.backends.cpu.code.storage import Pointer
from snakefuse.backends.cpu.machine import Machine

# A record's fields are integers where the host fills it in, and values where a kernel reads it.
Word = TypeVar("Word", int, Value)


class Call(NamedTuple, Generic[Word]):
    """The addresses of the call's tensors follow it."""

    next_unit: Word
    next_thread: Word
    threads: Word
    scratch: Word
    scratch_floats: Word  # for each thread
    plan: Word  # the address of the driver's own record
    lengths: Word  # see protocol.Ragged; 0 if the items have none
    input_lengths: Word


def read_words(address: Value, count: int) -> list[Value]:
    words = Pointer.to(address, "i64")
    return [words[index] for index in range(count)]


class Worker:
    def __init__(self, machine: Machine) -> None:
        # A driver's time goes to the functions that it calls, and optimising it would take seven times as long.
        self.function = Function(machine, 1, is_optimised=False)
        (address,) = self.function.parameters
        self._words = Pointer.to(address, "i64")
        self.call = Call(*read_words(address, len(Call._fields)))
        self.addresses = self._words + len(Call._fields)
        thread = (self._words + Call._fields.index("next_thread")).fetch_add(1)
        self.scratch = Pointer.to(self.call.scratch) + thread * self.call.scratch_floats

    def run(self, stage: Value, block: Block) -> None:
        f = self.function
        with f.when((f.index(block.rows) > 0) & (f.index(block.columns) > 0)):
            run_stage(stage, self.addresses, block)

    def extent(self, capacity: Value) -> Value:
        return self._listed(self.call.lengths, 0, capacity)

    def length(self, item: Value, capacity: Value) -> Value:
        return self._listed(self.call.lengths, item + 1, capacity)

    def input_length(self, item: Value, capacity: Value) -> Value:
        return self._listed(self.call.input_lengths, item + 1, capacity)

    def _listed(self, lengths: Value, index: Index, capacity: Value) -> Value:
        length = self.function.variable(capacity)
        with self.function.when(lengths.differs(0)):
            length.set(Pointer.to(lengths, "i32")[index].cast("sext", "i64").at_least(0).at_most(capacity))
        return length.get()

    def units(self, count: Value, together: Value) -> Iterator[Value]:
        """A loop over this thread's units. It takes them in runs, and singly near the end, so that all end at once."""
        f, counter = self.function, self._words + Call._fields.index("next_unit")
        taken = f.variable(f.index(0))
        with f.repeat(taken, count):
            # The last run does not count, since a signal's last block may be almost empty.
            is_plenty = counter.fetch_add(0) + together * (self.call.threads + 1) <= count
            run = is_plenty.select(together, 1)
            first = counter.fetch_add(run)
            yield from f.range(first, (first + run).at_most(count))
            taken.set(first + run)
