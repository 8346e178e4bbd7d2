"""Assigns a stage's kernels to CUDA streams, with the events that each waits on. A CUDA graph runs those side by side.

HiFi-GAN and its descendants have three residual blocks that do not depend on each other. A short kernel leaves much of
the GPU idle as it starts and ends, and another block's kernel can fill that.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from snakefuse.ir.graph import Node, Value
from snakefuse.passes.storage import Storage

STREAMS = 3


class Assignment(NamedTuple):
    """When a kernel runs. Kernels go by their number in the stage."""

    kernel: int
    finished: int  # a bit for each kernel that is sure to have finished when it starts
    stream: int | None = None  # None: it runs alone
    waits_for: tuple[int, ...] = ()  # kernels on other streams
    depth: int = 0  # how many kernels run before it, one after another. Launching in this order feeds all streams.


def assign_streams(kernels: Sequence[Node], is_short: Sequence[bool], storage: Storage) -> list[Assignment]:
    """Only short kernels share the GPU."""
    assignments: list[Assignment] = []
    for may_share, group in groupby(range(len(kernels)), is_short.__getitem__):
        numbers = list(group)
        shared = _earliest_start(numbers, _dependencies(kernels, numbers, storage)) if may_share else []
        assignments += shared if any(each.stream for each in shared) else one_by_one(numbers)
    return assignments


def one_by_one(numbers: Iterable[int]) -> list[Assignment]:
    return [Assignment(number, (1 << number) - 1) for number in numbers]


def _earliest_start(numbers: list[int], dependencies: Iterable[set[int]]) -> list[Assignment]:
    """Each kernel takes the stream on which it can start soonest, if all kernels take equally long."""
    assigned: dict[int, Assignment] = {}
    depths: dict[int, int] = defaultdict(int)
    latest = [-1] * STREAMS  # each stream's last kernel so far
    for number, needs in zip(numbers, dependencies, strict=True):
        ready = max((depths[each] for each in needs), default=0)
        stream = min(range(STREAMS), key=lambda each: (max(ready, depths[latest[each]]), -latest[each]))
        finished, waits_for = (1 << numbers[0]) - 1, []
        for each in [latest[stream], *sorted(needs, reverse=True)]:
            if each in assigned and not finished >> each & 1:
                finished |= 1 << each | assigned[each].finished
                waits_for += [each] if assigned[each].stream != stream else []
        depths[number], latest[stream] = 1 + max(ready, depths[latest[stream]]), number
        assigned[number] = Assignment(number, finished, stream, tuple(waits_for), depths[number])
    return list(assigned.values())


def _dependencies(kernels: Sequence[Node], numbers: list[int], storage: Storage) -> Iterator[set[int]]:
    """For each kernel, the earlier ones that write a buffer that it uses, or use one that it writes."""
    writers: dict[Value, set[int]] = defaultdict(set)
    users: dict[Value, set[int]] = defaultdict(set)
    for number in numbers:
        written = set(storage.written_by(kernels[number]))
        used = written.union(storage.read_by(kernels[number]))
        yield {each for buffer in used for each in (users if buffer in written else writers)[buffer]}
        for buffer in used:
            users[buffer].add(number)
        for buffer in written:
            writers[buffer].add(number)
