"""Where each buffer lies in the arena. Buffers that are never alive together share their bytes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from snakefuse.backends.protocol import TensorInfo
from snakefuse.engine.plan import Stage
from snakefuse.geometry import round_up
from snakefuse.graph.steps import Buffer, Step, Window
from snakefuse.reference.contraction import Operation

_ALIGNMENT = 256


class Lives(NamedTuple):
    moments: dict[Buffer, range]
    heirs: dict[Buffer, Buffer]  # those that take over another's bytes, with the first to have had them


def lifetimes(stages: Sequence[Stage], in_place: bool = True) -> Lives:
    moments: list[tuple[list[Window], Step | None]] = []
    for stage in stages:
        moments.append(([port.window for port in stage.imports], None))
        moments += [(step.windows, step) for step in stage.steps]
        moments.append(([port.window for port in stage.exports], None))
    lives: dict[Buffer, range] = {}
    for moment, (windows, _) in enumerate(moments):
        for window in windows:
            lives[window.buffer] = range(lives.get(window.buffer, [moment])[0], moment + 1)
    lives |= {buffer: range(len(moments)) for buffer in lives if buffer.history}

    heirs: dict[Buffer, Buffer] = {}
    for moment, (_, step) in enumerate(moments if in_place else ()):
        ending = ((skip, output) for skip, output in (_skips(step) if step else ()) if lives[skip][-1] == moment)
        for skip, output in islice(ending, 1):
            heirs[output] = heirs.get(skip, skip)
    for heir, first in heirs.items():
        lives[first] = range(lives[first][0], lives[heir][-1] + 1)
    return Lives(lives, heirs)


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


def place(infos: Mapping[Buffer, TensorInfo], lives: Lives) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset in bytes, and the arena's size. The largest go first, each into the lowest gap."""
    sizes = {buffer: bytes_of(info) for buffer, info in infos.items() if buffer not in lives.heirs}
    offsets: dict[Buffer, int] = {}
    alive: dict[int, list[tuple[int, int]]] = {}  # by moment, the bytes that are taken
    for buffer in sorted(sizes, key=sizes.__getitem__, reverse=True):
        offset = 0
        for start, end in sorted({taken for moment in lives.moments[buffer] for taken in alive.get(moment, ())}):
            if offset + sizes[buffer] <= start:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
        for moment in lives.moments[buffer]:
            alive.setdefault(moment, []).append((offset, offset + sizes[buffer]))
    offsets |= {heir: offsets[first] for heir, first in lives.heirs.items()}
    return offsets, max((offsets[buffer] + sizes[buffer] for buffer in sizes), default=0)


def share_slots(sizes: Mapping[Buffer, int], lives: Lives) -> list[list[Buffer]]:
    """Instead of one arena, slots that hold one buffer at a time. The largest come first, also within a slot."""
    slots: list[tuple[list[Buffer], set[int]]] = []  # with the moments that are taken
    for buffer in sorted(sizes, key=sizes.__getitem__, reverse=True):
        moments = lives.moments[buffer]
        slot = next((each for each in slots if each[1].isdisjoint(moments)), None)
        if slot is None:
            slots.append(slot := ([], set()))
        slot[0].append(buffer)
        slot[1].update(moments)
    return [buffers for buffers, _ in slots]
