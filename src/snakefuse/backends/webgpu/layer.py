"""A convolution with zero padding: its packed weight, and the launch of convolution.wgsl or depthwise.wgsl."""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.backends.webgpu import tiles
from snakefuse.backends.webgpu.commands import Commands
from snakefuse.backends.webgpu.gpu import Gpu
from snakefuse.backends.webgpu.launch import COPY, Access, Box, Launch, Lengths, Pace, scaled
from snakefuse.backends.webgpu.memory import Array, upload
from snakefuse.expr.program import Program
from snakefuse.geometry import ConvSpec, ceil_div, polyphase, round_up

MAX_RUNS = 2048  # of taps; their table must fit a uniform buffer
_EPILOGUE_ITERATIONS = 1000


class Shape(NamedTuple):
    """Of a weight. The columns and the channels are one group's."""

    groups: int
    taps: int
    columns: int
    channels: int


class Layer:
    def __init__(self, spec: ConvSpec, shape: Shape) -> None:
        self._shape, self._polyphase = shape, polyphase(spec, shape.taps)
        self._is_depthwise = shape.groups > 1 and shape.channels == shape.columns == 1
        if self._is_depthwise:
            self.tile, self.stage = tiles.DEPTHWISE_TILE, tiles.DEPTHWISE_STAGE
        else:
            self.tile, self.stage = tiles.tile_for(shape.columns), tiles.stage_for(self._polyphase, shape.channels)
        self.table = tiles.run_table(self._polyphase, self.tile, self.stage)
        self._phases = len(self._polyphase.phases)
        self._channel_blocks = ceil_div(shape.channels, 4 * self.stage.quads)
        # To the depthwise kernel the layer is one group, whose columns each have a channel of their own.
        self._groups, self._columns = (1, shape.groups) if self._is_depthwise else (shape.groups, shape.columns)

        # Packed taps lie run by run, and a phase's runs together, so a dispatch need bind only its own phases' weights.
        # The order does not depend on the padding, so a stream shares them with its model.
        step = self._polyphase.tap_step
        runs = [range(first, first + taps * step, step) for first, taps, _, _ in self.table if taps]
        self._runs = tuple(sorted(runs, key=lambda run: (run.start % step, run.start)))
        if not self._is_depthwise:
            ends = accumulate(map(len, self._runs))
            places = {run.start: end - len(run) for run, end in zip(self._runs, ends, strict=True)}
            self.table = [(places[run[0]] if run[1] else 0, *run[1:]) for run in self.table]

    @property
    def weight_format(self) -> Hashable:
        return self.tile.columns, self.stage.quads, self._runs

    @property
    def iterations(self) -> int:
        """A bound on those of one thread's loops together."""
        runs, longest = len(self.table) // self._phases, max(taps for _, taps, _, _ in self.table)
        loading = 10 if self._is_depthwise else 2
        return self._channel_blocks * runs * (longest * self.stage.quads + loading) + _EPILOGUE_ITERATIONS

    def pack(self, gpu: Gpu, weight: Tensor) -> Array:
        """From (items, groups, taps, columns, channels). A row holds a tile's weights as its stages read them."""
        if self._is_depthwise:
            return upload(gpu, [weight.flatten(2).mT])[0]
        width, depth = self.tile.columns, 4 * self.stage.quads
        columns, channels = self._shape.columns, self._shape.channels
        padded = F.pad(weight, (0, round_up(channels, depth) - channels, 0, round_up(columns, width) - columns))
        # To (items, groups, column tiles, channel blocks, taps, channels, columns).
        ordered = padded.unflatten(4, (-1, depth)).unflatten(3, (-1, width)).permute(0, 1, 3, 5, 2, 6, 4)
        runs = [ordered[:, :, :, :, list(run)].flatten(3) for run in self._runs]
        return upload(gpu, [torch.cat(runs, 3).flatten(1, 2)])[0]

    def record(
        self,
        commands: Commands,
        x: Array,
        weight: Array,
        outputs: Sequence[Array],
        epilogue: Program = COPY,
        operands: Sequence[Array] = (),
        lengths: Lengths | None = None,
    ) -> None:
        """Every output is stored whole, even one that the epilogue calls a sum."""
        (items, rows, _), tile, phases, columns = outputs[0].shape, self.tile, self._phases, self._columns
        _, tap_step, row_step, input_step = self._polyphase
        channels = columns if self._is_depthwise else self._shape.channels
        column_tiles = ceil_div(columns, tile.columns)
        runs = [(offset, offset + (count - tile.rows) * input_step) for _, taps, offset, count in self.table if taps]
        before, after = -min(first for first, _ in runs), max(last for _, last in runs)

        def row_tiles(box: Box) -> range:
            return range(box[1].start // phases, ceil_div(box[1].stop, phases))

        def written(box: Box) -> Box:
            first, last = (
                at // column_tiles * columns + at % column_tiles * tile.columns for at in (box[2][0], box[2][-1])
            )
            return box[0], scaled(row_tiles(box), tile.rows * phases), range(first, last + tile.columns)

        def read(box: Box) -> Box:
            groups = range(box[2].start // column_tiles, ceil_div(box[2].stop, column_tiles))
            return box[0], scaled(row_tiles(box), tile.rows * input_step, before, after), scaled(groups, channels)

        def weighed(box: Box) -> Box:
            count, tap_size = len(self.table) // phases, weight.shape[2] // self._shape.taps
            used = [run for at in box[1][:phases] for run in self.table[at % phases * count :][:count] if run[1]]
            taps = range(min((run[0] for run in used), default=0), max((run[0] + run[1] for run in used), default=0))
            return box[0], box[2], scaled(taps, tap_size)

        numbers = {
            **{"rows": rows, "input_rows": x.shape[1], "columns": columns, "channels": channels},
            **{"column_tiles": column_tiles, "channel_blocks": self._channel_blocks},
            **{"phases": phases, "runs": len(self.table) // phases},
            **{"tap_step": tap_step, "row_step": row_step, "input_step": input_step},
        }
        commands.launch(
            Launch(
                "depthwise" if self._is_depthwise else "convolution",
                {"tile": tile, "stage": self.stage},
                (items, ceil_div(rows, phases * tile.rows) * phases, self._groups * column_tiles),
                numbers,
                {
                    "x": Access(x, read, channels),
                    "weight": Access.whole(weight) if self._is_depthwise else Access(weight, weighed),
                },
                [Access(each, written, columns) for each in outputs],
                epilogue,
                [Access(each, written, columns) for each in operands],
                lengths,
                self.table,
                Pace(phases * tile.rows, phases),
            )
        )
