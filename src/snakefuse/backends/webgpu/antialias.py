"""The launches of antialias.wgsl and antialias_backward.wgsl."""

from collections.abc import Sequence
from functools import lru_cache

import torch

from snakefuse.backends.webgpu.commands import Commands
from snakefuse.backends.webgpu.elementwise import record_sum, sums_of
from snakefuse.backends.webgpu.gpu import Gpu
from snakefuse.backends.webgpu.launch import Access, Launch, Lengths, Pace, Reach, scaled
from snakefuse.backends.webgpu.memory import Array, upload
from snakefuse.backends.webgpu.source import WORKGROUP_BYTES
from snakefuse.geometry import ceil_div
from snakefuse.ir.ops.antialias import Antialias, AntialiasBackward, default_taps, kaiser_sinc

_THREADS, _QUADS = 128, 4
_STAGED_ROWS = WORKGROUP_BYTES // (16 * _QUADS)
MAX_FILTER_TAPS = _STAGED_ROWS  # one frame's upsampled rows must fit


@lru_cache(maxsize=16)
def _default_filter(gpu: Gpu, ratio: int) -> Array:
    return upload(gpu, [kaiser_sinc(default_taps(ratio), ratio, torch.float32, "cpu").view(1, -1, 1)])[0]


def record_antialias(
    commands: Commands,
    operation: Antialias | AntialiasBackward,
    x: Array,
    operands: Sequence[Array],
    outputs: Sequence[Array],
    lengths: Lengths | None,
) -> None:
    (items, rows, columns), ratio, sums = x.shape, operation.resampling.ratio, sums_of(operation.program)
    *filters, operands = operation.resampling.split(operands)
    up, down = ((each or _default_filter(commands.gpu, ratio)).transposed() for each in filters)
    up_taps, down_taps = up.shape[2], down.shape[2]
    is_backward = isinstance(operation, AntialiasBackward)
    frames = (_STAGED_ROWS - (up_taps if is_backward else down_taps)) // ratio + 1
    halo = ceil_div(up_taps + down_taps, ratio) + 1

    def reach(rate: int, margin: int) -> Reach:
        return lambda box: (box[0], scaled(scaled(box[1], frames, margin, margin), rate), scaled(box[2], 4 * _QUADS))

    inputs = {"x": Access(x, reach(1, halo)), "up_filter": Access.whole(up, 1), "down_filter": Access.whole(down, 1)}
    accesses: list[Access | None] = [Access(each, reach(ratio, halo)) for each in operands]
    if is_backward:
        inputs["gradient"], accesses[0] = Access(operands[0], reach(1, halo)), None
    terms = {index: commands.scratch.array(("terms", index), (items, rows * ratio, columns)) for index in sums}
    numbers = {
        **{"rows": rows, "input_rows": rows, "columns": columns, "frames": frames, "ratio": ratio},
        **{"up_taps": up_taps, "up_centre": (up_taps - ratio) // 2, "margin": up_taps // ratio - 1},
        **{"down_taps": down_taps, "down_centre": (down_taps - 1) // 2},
    }
    commands.launch(
        Launch(
            operation.name,
            {"threads": _THREADS, "quads": _QUADS, "staged_rows": _STAGED_ROWS, "sums": sums},
            (items, ceil_div(rows, frames), ceil_div(columns, 4 * _QUADS)),
            numbers,
            inputs,
            [Access(terms.get(at, each), reach(ratio if at in sums else 1, 0)) for at, each in enumerate(outputs)],
            operation.program,
            accesses,
            lengths,
            pace=Pace(frames),
        )
    )
    for index, each in terms.items():
        record_sum(commands, each, outputs[index])
