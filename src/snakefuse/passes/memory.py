"""Where each buffer lies in a device's memory. Buffers that are never alive together share their bytes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, islice
from typing import NamedTuple

from snakefuse.geometry import round_up
from snakefuse.ir.graph import Node, Value
from snakefuse.ir.problem import TensorInfo
from snakefuse.passes.overlap import Assignment
from snakefuse.passes.storage import Storage

_ALIGNMENT = 256


class Lifetimes(NamedTuple):
    conflicts: dict[Value, set[Value]]  # for each buffer with bytes of its own, those that may be alive with it
    in_place: dict[Value, Value]  # each buffer that is written over another, with the first to have had those bytes


class Placement(NamedTuple):
    block_sizes: list[int]  # in bytes, of each allocation
    places: dict[Value, tuple[int, int]]  # each buffer's block, and its offset there in bytes


class StatePart(NamedTuple):
    """Some rows of a stream's state, which are packed one part after another."""

    name: str
    first: Value  # the buffer that starts with them
    last: Value  # the one that ends with them after a step
    rows: int
    pitch: int  # of a row, in elements

    @property
    def bytes(self) -> int:
        return self.rows * self.pitch * self.first.type.dtype.itemsize


class _Event(NamedTuple):
    """A kernel, or the arrival of a stage's inputs, or the departure of its outputs."""

    buffers: list[Value]
    finished: int  # a bit for each event that has ended when it starts
    kernel: Node | None = None


def lifetimes(storage: Storage, assignments: Sequence[Sequence[Assignment]], may_overwrite: bool) -> Lifetimes:
    """`assignments` are by stage."""
    events = _events(storage, assignments)
    uses: dict[Value, int] = defaultdict(int)  # a bit for each event
    born_after: dict[Value, int] = {}  # the events that all its uses follow
    for number, (buffers, finished, _) in enumerate(events):
        for buffer in buffers:
            is_state = buffer.op.state_rows > 0  # and so alive throughout
            uses[buffer] |= -1 if is_state else 1 << number
            born_after[buffer] = 0 if is_state else born_after.get(buffer, -1) & finished

    in_place: dict[Value, Value] = {}
    for number, (_, finished, kernel) in enumerate(events if may_overwrite else ()):
        pairs = _overwritable(kernel, storage) if kernel else ()
        for old, new in islice((pair for pair in pairs if uses[pair[0]] & ~finished == 1 << number), 1):
            in_place[new] = in_place.get(old, old)
    for new, first in in_place.items():
        uses[first] |= uses.pop(new)

    conflicts: dict[Value, set[Value]] = {buffer: set() for buffer in uses}
    spans = [(buffer, used, ~born_after[buffer]) for buffer, used in uses.items()]
    for (one, its_uses, its_future), (other, others_uses, others_future) in combinations(spans, 2):
        if its_uses & others_future and others_uses & its_future:
            conflicts[one].add(other)
            conflicts[other].add(one)
    return Lifetimes(conflicts, in_place)


def _events(storage: Storage, assignments: Sequence[Sequence[Assignment]]) -> list[_Event]:
    events: list[_Event] = []
    for stage, its_assignments in zip(storage.stages, assignments, strict=True):
        events.append(_Event([storage.homes[each].buffer for each in stage.inputs.values()], (1 << len(events)) - 1))
        first = len(events)
        for kernel, assignment in zip(stage.kernels, its_assignments, strict=True):
            buffers = storage.read_by(kernel) + storage.written_by(kernel)
            events.append(_Event(buffers, assignment.finished << first | (1 << first) - 1, kernel))
        events.append(_Event([storage.homes[each].buffer for each in stage.outputs.values()], (1 << len(events)) - 1))
    return events


def _overwritable(kernel: Node, storage: Storage) -> Iterator[tuple[Value, Value]]:
    """Each buffer that it reads, with one that it may write over that: see `Ragged` in backends/protocol.py."""
    for input_number, output_number in kernel.op.overwritable():
        read, written = kernel.inputs[input_number], kernel.outputs[output_number]
        if read in storage.homes and read.type == written.type and read.channels >= 8:
            (old, *corner), (new, *new_corner) = storage.homes[read], storage.homes[written]
            is_alike = (old.type, corner) == (new.type, new_corner) and not new.op.state_rows
            if is_alike and storage.read_by(kernel).count(old) == 1:
                yield old, new


def lay_out(buffer: Value, batch: int, rows: int, is_state: bool) -> TensorInfo:
    """Channels-last. Rows start on 16 bytes, as TMA needs, unless that would be mostly padding."""
    is_padded = (buffer.channels > 4 and rows > 1) or is_state
    row = round_up(buffer.channels, 8) if is_padded else buffer.channels
    return TensorInfo((batch, buffer.channels, rows), (rows * row, 1, row), buffer.type.dtype)


def state_layout(storage: Storage) -> list[StatePart]:
    """Those of one dtype lie together."""
    parts = (
        StatePart(f"{first.op.name}.{number}", first, last, first.op.state_rows, round_up(first.channels, 8))
        for number, (first, last) in enumerate(storage.states.items())
    )
    return sorted(parts, key=lambda each: -each.first.type.dtype.itemsize)


def bytes_of(info: TensorInfo) -> int:
    return round_up(info.shape[0] * info.strides[0] * info.dtype.itemsize, _ALIGNMENT)


def in_one_block(sizes: Mapping[Value, int], lives: Lifetimes) -> Placement:
    """An arena. The largest buffers go first, each into the lowest gap."""
    offsets: dict[Value, int] = {}
    for buffer in sorted(lives.conflicts, key=sizes.__getitem__, reverse=True):
        offset, taken = 0, {(offsets[each], sizes[each]) for each in lives.conflicts[buffer] if each in offsets}
        for start, size in sorted(taken):
            if offset + sizes[buffer] <= start:
                break
            offset = max(offset, start + size)
        offsets[buffer] = offset
    offsets |= {new: offsets[first] for new, first in lives.in_place.items()}
    size = max((offsets[buffer] + sizes[buffer] for buffer in sizes), default=0)
    return Placement([size], {buffer: (0, offset) for buffer, offset in offsets.items()})


def in_many_blocks(sizes: Mapping[Value, int], lives: Lifetimes) -> Placement:
    """Blocks that each hold one buffer at a time. The largest come first."""
    blocks: list[list[Value]] = []
    for buffer in sorted(sizes, key=sizes.__getitem__, reverse=True):
        block = next(filter(lives.conflicts[buffer].isdisjoint, blocks), None)
        if block is None:
            blocks.append(block := [])
        block.append(buffer)
    places = {buffer: (number, 0) for number, block in enumerate(blocks) for buffer in block}
    return Placement([sizes[block[0]] for block in blocks], places)
