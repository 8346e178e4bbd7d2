"""Sums over time, and sums of squared deviations from the mean, in one pass over x.

E[x²] - E[x]² would cancel. So each tile is centred on its own mean c while it is in registers, and leaves c, Σ(x - c)
and Σ(x - c)². The second is what rounding c left over. With it, moving the centre by d = c - mean is exact:

    Σ(x - mean)² = Σ(x - c)² + d (2 Σ(x - c) + count d)
"""

import triton
import triton.language as tl

from snakefuse.backends.triton.device.access import Site, View, address, load_full


@triton.jit
def of_tile(x: View, partials: tl.tuple, at: Site, share: tl.tensor, lengths: tl.tensor, height: tl.constexpr) -> None:
    """A tile past its item's end writes nothing, and `merge` does not read it."""
    length = tl.load(lengths + 1 + at.batch)
    count = tl.minimum(length - share * height, height)
    if count > 0:
        has_row = at.rows < length
        values = load_full(x, Site(at.batch, at.rows, at.columns, has_row, at.has_column))
        centre = tl.sum(values, 0, keep_dims=True) / count.to(tl.float32)
        deviations = tl.where(has_row, values - centre, 0.0)
        place = Site(at.batch, share, at.columns, at.has_row, at.has_column)
        tl.store(address(partials[0], place), centre, at.has_column)
        tl.store(address(partials[1], place), tl.sum(deviations, 0, keep_dims=True), at.has_column)
        tl.store(address(partials[2], place), tl.sum(deviations * deviations, 0, keep_dims=True), at.has_column)


@triton.jit
def merge(
    centres: tl.tensor,
    residues: tl.tensor,
    scatters: tl.tensor,
    total_out: tl.tensor,
    scatter_out: tl.tensor,
    lengths: tl.tensor,
    channels: tl.tensor,
    share_stride: tl.tensor,
    tile_height: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """(shares, batch, channels) to (batch, channels)"""
    column_blocks = (channels + width - 1) // width
    item = tl.program_id(0) // column_blocks
    columns = tl.program_id(0) % column_blocks * width + tl.arange(0, width)[None, :]
    has_column, places = columns < channels, item * channels + columns
    length = tl.load(lengths + 1 + item)
    shares = (length + tile_height - 1) // tile_height

    sums, squares = tl.zeros((height, width), tl.float32), tl.zeros((height, width), tl.float32)
    first = 0
    while first < shares:
        rows = first + tl.arange(0, height)[:, None]
        offsets, exists = rows.to(tl.int64) * share_stride + places, (rows < shares) & has_column
        counts = tl.minimum(length - rows * tile_height, tile_height).to(tl.float32)
        sums += counts * tl.load(centres + offsets, exists, other=0) + tl.load(residues + offsets, exists, other=0)
        squares += tl.load(scatters + offsets, exists, other=0)
        first += height
    total = tl.sum(sums, 0, keep_dims=True)
    mean = total / length.to(tl.float32)

    first = 0
    while first < shares:
        rows = first + tl.arange(0, height)[:, None]
        offsets, exists = rows.to(tl.int64) * share_stride + places, (rows < shares) & has_column
        counts = tl.minimum(length - rows * tile_height, tile_height).to(tl.float32)
        shifts = tl.where(exists, tl.load(centres + offsets, exists, other=0) - mean, 0.0)
        squares += shifts * (2 * tl.load(residues + offsets, exists, other=0) + counts * shifts)
        first += height
    tl.store(total_out + places, total, has_column)
    scatter = tl.sum(squares, 0, keep_dims=True)
    tl.store(scatter_out + places, tl.where(scatter < 0, 0.0, scatter), has_column)  # a constant's can round below 0
