"""The innermost loops: rows of a panel times a strip of packed weights, with the sums in registers.

    out[row, :width] (+)= Σ_k panel[row × pitch + k × depth_step] × weights[k, :width]      for k < depth

Rows are rounded up to the tile's. What lies past the true ones is multiplied too, and never read.
"""

from typing import Literal, NamedTuple

from snakefuse.backends.cpu.code.ir import Function
from snakefuse.backends.cpu.code.storage import Pointer
from snakefuse.backends.cpu.machine import Machine


class Tile(NamedTuple):
    """dense: vectors of columns, each times one channel. depthwise: each column has a channel of its own.
    narrow: one column, and vectors of channels, which are added up at the end."""

    kind: Literal["dense", "depthwise", "narrow"]
    rows: int
    width: int


def multiply(machine: Machine, tile: Tile, pitch: int, depth_step: int) -> Function:
    f = Function(machine, 7)
    panel, weights, out = map(Pointer.to, f.parameters[:3])
    out_pitch, rows, depth, adds = f.parameters[3:]
    columns = range(0, tile.width, f.lanes)
    for first in f.range(0, rows, tile.rows):
        sums = [[f.variable(f.filled(0)) for _ in columns] for _ in range(tile.rows)]
        # The weights that come next lie right after these. Each tile fetches a share of them.
        ahead = weights + depth * (first // tile.rows * min(tile.width, 16) + tile.width)
        for k in f.range(0, depth, f.lanes if tile.kind == "narrow" else 1):
            if tile.kind == "dense":
                (ahead + k * min(tile.width, 16)).prefetch()
            factors = [(weights + k * tile.width + column).load() for column in columns]
            for row, totals in enumerate(sums):
                samples = panel + (first * pitch + k * depth_step) + row * pitch
                shared = samples[0].splat() if tile.kind == "dense" else None
                for column, factor, total in zip(columns, factors, totals, strict=True):
                    total.set(((samples + column).load() if shared is None else shared).fma(factor, total.get()))

        results = [
            (out + (first + row) * out_pitch + column, total.get().total() if tile.kind == "narrow" else total.get())
            for row, totals in enumerate(sums)
            for column, total in zip(columns, totals, strict=True)
        ]
        with f.when(adds.equals(0)):
            for place, result in results:
                place.store(result)
        with f.when(adds.differs(0)):
            for place, result in results:
                place.store(result + (place[0] if tile.kind == "narrow" else place.load()))
    return f
