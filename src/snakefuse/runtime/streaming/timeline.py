"""From the frames that a stream has been given to the quanta that its steps have consumed, and the samples emitted."""

from typing import NamedTuple, TypeVar

from torch import Tensor

from snakefuse.geometry import ceil_div
from snakefuse.ir.length import Length

Count = TypeVar("Count", int, Tensor)


class Timeline(NamedTuple):
    start: int  # the frame, at most 0, from which quanta are counted
    quantum: int  # in frames
    least_quanta: int  # a stream waits for so many, as when it reflects its start
    first_sample: int  # at most 0: the output's row at `start`
    rate: int  # the output's rows to a quantum
    length: Length  # of the full decode

    @property
    def waiting_frames(self) -> int:
        """The most that a stream can have with none consumed."""
        return self.start + self.least_quanta * self.quantum - 1

    @property
    def held_frames(self) -> int:
        """The most that wait in a slot between two steps."""
        return max(self.waiting_frames, self.quantum - 1)

    def consumed(self, frames: Count) -> Count:
        if (self.start, self.quantum, self.least_quanta) == (0, 1, 1):
            return frames
        quanta = (frames - self.start) // self.quantum
        return quanta * (quanta >= self.least_quanta)

    def emitted(self, frames: int) -> int:
        return max(0, self.first_sample + self.rate * self.consumed(frames))

    def bounds_of_step(self, frames: int) -> tuple[int, int]:
        """The most quanta and the most samples that so many more frames can bring."""
        quanta, first = ceil_div(frames, self.quantum), self.waiting_frames + frames
        return max(quanta, self.consumed(first)), max(quanta * self.rate, self.emitted(first))

    def bounds_of_flush(self) -> tuple[int, int]:
        """The same for the end of a stream of any length."""
        long = (self.least_quanta - self.first_sample) * self.quantum  # from here on it repeats with each quantum
        lengths = [*range(1, self.waiting_frames + 1), *range(long, long + self.quantum)]
        quanta = (self.last_quantum(self.length.at(each)) - self.consumed(each) for each in lengths)
        return max(0, *quanta), max(0, *(self.length.at(each) - self.emitted(each) for each in lengths))

    def last_quantum(self, samples: Count) -> Count:
        """The quanta that a stream must consume to emit so many samples."""
        quanta = -((self.first_sample - samples) // self.rate)
        return quanta.clamp(min=self.least_quanta) if isinstance(quanta, Tensor) else max(quanta, self.least_quanta)
