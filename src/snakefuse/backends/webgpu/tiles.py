"""How a convolution is cut into workgroups, and its sum into stages. Both follow from the layer, not from a length."""

from typing import NamedTuple

from snakefuse.backends.webgpu.source import WORKGROUP_BYTES
from snakefuse.geometry import Polyphase, ceil_div, round_up


class Tile(NamedTuple):
    """A workgroup's share of the output."""

    rows: int
    rows_per_thread: int
    column_threads: int
    quads_per_thread: int

    @property
    def columns(self) -> int:
        return 4 * self.column_threads * self.quads_per_thread

    @property
    def threads(self) -> int:
        return self.rows // self.rows_per_thread * self.column_threads

    def cost(self, columns: int) -> float:
        """For one row and one quad of channels, in multiply-adds. A load from workgroup memory counts as eight."""
        rows, quads = self.rows_per_thread, self.quads_per_thread
        return round_up(columns, self.columns) * (1 + 8 * (rows + 4 * quads) / (16 * rows * quads))


class Stage(NamedTuple):
    """The most that workgroup memory holds at a time."""

    taps: int
    quads: int  # of channels
    halo: int  # rows

    def bytes_for(self, tile: Tile) -> int:
        return 16 * self.quads * (tile.rows + self.halo + self.taps * tile.columns)


TILES = (
    Tile(128, 8, 8, 2),
    Tile(128, 8, 6, 2),
    Tile(128, 8, 8, 1),
    Tile(128, 8, 6, 1),
    Tile(128, 4, 4, 1),
    Tile(128, 1, 1, 1),
)
STAGES = (Stage(1, 4, 0), Stage(4, 2, 64), Stage(8, 1, 64), Stage(12, 1, 64))
DEPTHWISE_TILE, DEPTHWISE_STAGE = Tile(64, 4, 8, 1), Stage(64, 1, 64)
assert all(stage.bytes_for(tile) <= WORKGROUP_BYTES for stage in STAGES for tile in TILES)


def tile_for(columns: int) -> Tile:
    return min(TILES, key=lambda tile: tile.cost(columns))


def stage_for(polyphase: Polyphase, channels: int) -> Stage:
    longest = max(run.length for phase in polyphase.phases for run in phase)
    stage = next((stage for stage in STAGES if longest <= stage.taps), STAGES[-1])
    return stage._replace(quads=min(stage.quads, 1 << (ceil_div(channels, 4) - 1).bit_length()))


def run_table(polyphase: Polyphase, tile: Tile, stage: Stage) -> list[tuple[int, int, int, int]]:
    """polyphase.wgsl's TapRuns: each fits a stage, and empty ones give every phase the same count."""
    most = min(stage.taps, stage.halo // polyphase.row_step + 1)
    phases = []
    for phase in polyphase.phases:
        pieces = []
        for first_tap, length, offset in phase:
            size = ceil_div(length, ceil_div(length, most))
            for done in range(0, length, size):
                taps, delay = min(size, length - done), done * polyphase.row_step * polyphase.input_step
                rows = tile.rows + (taps - 1) * polyphase.row_step
                pieces.append((first_tap + done * polyphase.tap_step, taps, offset + delay, rows))
        phases.append(pieces)
    count = max(map(len, phases))
    return [piece for pieces in phases for piece in [*pieces, *[(0, 0, 0, 0)] * (count - len(pieces))]]
