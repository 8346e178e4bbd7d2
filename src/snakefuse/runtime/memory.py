"""Where each buffer lies in the arena. Buffers that are never alive together share their bytes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, islice
from typing import NamedTuple

from snakefuse.backends.protocol import TensorInfo
from snakefuse.frontends.torch.steps import Buffer, Step, Window
from snakefuse.geometry import round_up
from snakefuse.reference.contraction import Operation
from snakefuse.runtime.lanes import Turn
from snakefuse.runtime.plan import Stage

_ALIGNMENT = 256


class Lives(NamedTuple):
    rivals: dict[Buffer, set[Buffer]]  # for each that has bytes of its own, those that may be alive with it
    heirs: dict[Buffer, Buffer]  # those that take over another's bytes, with the first to have had them


class _Moment(NamedTuple):
    """A step, or a stage's imports or exports."""

    windows: list[Window]
    follows: int  # a bit for each moment that has ended when it starts
    step: Step | None = None


def lifetimes(stages: Sequence[Stage], turns: Sequence[Sequence[Turn]], in_place: bool = True) -> Lives:
    moments = _moments(stages, turns)
    uses: dict[Buffer, int] = defaultdict(int)  # a bit for each moment
    born_after: dict[Buffer, int] = {}  # the moments that all its uses follow
    for number, (windows, follows, _) in enumerate(moments):
        for buffer in (window.buffer for window in windows):
            uses[buffer] |= -1 if buffer.history else 1 << number  # a history is alive throughout
            born_after[buffer] = 0 if buffer.history else born_after.get(buffer, -1) & follows

    heirs: dict[Buffer, Buffer] = {}
    for number, (_, follows, step) in enumerate(moments if in_place else ()):
        skips = _skips(step) if step else ()
        for skip, output in islice((pair for pair in skips if uses[pair[0]] & ~follows == 1 << number), 1):
            heirs[output] = heirs.get(skip, skip)
    for heir, first in heirs.items():
        uses[first] |= uses.pop(heir)

    rivals: dict[Buffer, set[Buffer]] = {buffer: set() for buffer in uses}
    spans = [(buffer, used, ~born_after[buffer]) for buffer, used in uses.items()]
    for (one, its_uses, its_future), (other, others_uses, others_future) in combinations(spans, 2):
        if its_uses & others_future and others_uses & its_future:
            rivals[one].add(other)
            rivals[other].add(one)
    return Lives(rivals, heirs)


def _moments(stages: Sequence[Stage], turns: Sequence[Sequence[Turn]]) -> list[_Moment]:
    moments: list[_Moment] = []
    for stage, its_turns in zip(stages, turns, strict=True):
        moments.append(_Moment([port.window for port in stage.imports], (1 << len(moments)) - 1))
        first = len(moments)
        for step, turn in zip(stage.steps, sorted(its_turns), strict=True):
            moments.append(_Moment(step.windows, turn.follows << first | (1 << first) - 1, step))
        moments.append(_Moment([port.window for port in stage.exports], (1 << len(moments)) - 1))
    return moments


def _skips(step: Step) -> Iterator[tuple[Buffer, Buffer]]:
    """Each operand of a convolution's epilogue, with an output that may be written over it: see protocol.Ragged."""
    if not isinstance(step.operation, Operation):
        return
    program, buffers = step.operation.epilogue, [each.buffer for each in step.windows]
    operands = step.operands[step.operation.prologue.operand_count :]
    for index, node in enumerate(program.nodes):
        if node.op == "load" and isinstance(skip := operands[node.slot], Window):
            for output, (buffer, *part) in zip(program.outputs, step.outputs, strict=True):
                is_alike = vars(buffer) == vars(skip.buffer) and part == [*skip[1:]] and skip.channels >= 8
                if is_alike and buffers.count(skip.buffer) == 1 and output.node in program.dependents([index]):
                    yield skip.buffer, buffer


def lay_out(buffer: Buffer, batch: int, rows: int) -> TensorInfo:
    """Channels-last. Rows start on 16 bytes, as TMA needs, unless that would be mostly padding."""
    row = round_up(buffer.channels, 8) if (buffer.channels > 4 and rows > 1) or buffer.history else buffer.channels
    return TensorInfo((batch, buffer.channels, rows), (rows * row, 1, row), buffer.dtype)


def bytes_of(info: TensorInfo) -> int:
    return round_up(info.shape[0] * info.strides[0] * info.dtype.itemsize, _ALIGNMENT)


def place(sizes: Mapping[Buffer, int], lives: Lives) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset in bytes, and the arena's size. The largest go first, each into the lowest gap."""
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(lives.rivals, key=sizes.__getitem__, reverse=True):
        offset = 0
        for start, size in sorted({(offsets[each], sizes[each]) for each in lives.rivals[buffer] if each in offsets}):
            if offset + sizes[buffer] <= start:
                break
            offset = max(offset, start + size)
        offsets[buffer] = offset
    offsets |= {heir: offsets[first] for heir, first in lives.heirs.items()}
    return offsets, max((offsets[buffer] + sizes[buffer] for buffer in sizes), default=0)


def share_slots(sizes: Mapping[Buffer, int], lives: Lives) -> list[list[Buffer]]:
    """Instead of one arena, slots that hold one buffer at a time. The largest come first, also within a slot."""
    slots: list[list[Buffer]] = []
    for buffer in sorted(sizes, key=sizes.__getitem__, reverse=True):
        slot = next(filter(lives.rivals[buffer].isdisjoint, slots), None)
        if slot is None:
            slots.append(slot := [])
        slot.append(buffer)
    return slots
