"""A driver's entry: every thread calls it with the same words, and takes units of work until none is left."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from typing_extensions import NamedTuple

from snakefuse.backends.cpu.code.ir import Function, Index, Value
from snakefuse.backends.cpu.code.stage import Block, run_stage
from snakefuse.backends.cpu.code.storage import Pointer
from snakefuse.backends.cpu.machine import Machine

# A record's fields are integers where the host fills it in, and values where a kernel reads it.
Word = TypeVar("Word", int, Value)

COUNTER_WORDS = 16  # from one counter to the next, so that they share no cache line


class Call(NamedTuple, Generic[Word]):
    """The addresses of the call's tensors follow it."""

    counters: Word  # the address of one for each thread's share of the units, all zero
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
        self._thread = (self._words + Call._fields.index("next_thread")).fetch_add(1)
        self.function.return_if(self._thread >= self.call.threads)  # OpenMP's whole team comes: see threads.py
        self.scratch = Pointer.to(self.call.scratch) + self._thread * self.call.scratch_floats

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
        """A loop over this thread's units: those of its own share, and then what is left of the others'.

        A share is one stretch of the signal, so a thread mostly reads what it wrote in the layer before. Units are
        taken `together` at a time, and singly near a share's end, so that all threads end at once.
        """
        f, threads, together = self.function, self.call.threads, together.at_least(1)
        runs = count.ceil_div(together)
        for turn in f.range(0, threads):
            share = (self._thread + turn) % threads
            counter = Pointer.to(self.call.counters, "i64") + share * COUNTER_WORDS
            start, stop = ((runs * each // threads * together).at_most(count) for each in (share, share + 1))
            taken = f.variable(start)
            with f.repeat(taken, stop):
                # The last run does not count, since a signal's last block may be almost empty.
                is_plenty = start + counter.fetch_add(0) + together * (threads + 1) <= stop
                run = is_plenty.select(together, 1)
                first = start + counter.fetch_add(run)
                yield from f.range(first, (first + run).at_most(stop))
                taken.set(first + run)
