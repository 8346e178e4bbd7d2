"""Where each buffer lies in the arena. Buffers that are never alive together share their bytes."""

from collections.abc import Mapping, Sequence

from snakefuse.backends.protocol import TensorInfo
from snakefuse.engine.plan import Stage
from snakefuse.geometry import round_up
from snakefuse.graph.steps import Buffer

_ALIGNMENT = 256


def lifetimes(stages: Sequence[Stage]) -> dict[Buffer, range]:
    moments = []
    for stage in stages:
        moments.append([port.window for port in stage.imports])
        moments += [step.windows for step in stage.steps]
        moments.append([port.window for port in stage.exports])
    lives: dict[Buffer, range] = {}
    for moment, windows in enumerate(moments):
        for window in windows:
            lives[window.buffer] = range(lives.get(window.buffer, [moment])[0], moment + 1)
    return lives


def lay_out(buffer: Buffer, batch: int, rows: int) -> TensorInfo:
    """Channels-last. Rows start on 16 bytes, as TMA needs, unless that would be mostly padding."""
    row = round_up(buffer.channels, 8) if buffer.channels > 4 and rows > 1 else buffer.channels
    return TensorInfo((batch, buffer.channels, rows), (rows * row, 1, row), buffer.dtype)


def place(infos: Mapping[Buffer, TensorInfo], lives: Mapping[Buffer, range]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset in bytes, and the arena's size. The largest go first, each into the lowest gap."""
    sizes = {
        buffer: round_up(info.shape[0] * info.strides[0] * info.dtype.itemsize, _ALIGNMENT)
        for buffer, info in infos.items()
    }
    offsets: dict[Buffer, int] = {}
    alive: dict[int, list[tuple[int, int]]] = {}  # by moment, the bytes that are taken
    for buffer in sorted(sizes, key=sizes.__getitem__, reverse=True):
        offset = 0
        for start, end in sorted({taken for moment in lives[buffer] for taken in alive.get(moment, ())}):
            if offset + sizes[buffer] <= start:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
        for moment in lives[buffer]:
            alive.setdefault(moment, []).append((offset, offset + sizes[buffer]))
    return offsets, max((offsets[buffer] + sizes[buffer] for buffer in sizes), default=0)
