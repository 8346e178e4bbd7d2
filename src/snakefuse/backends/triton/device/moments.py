"""Sums over time, and sums of squared deviations from the mean, in one pass over x.

E[x²] - E[x]² would cancel. So each tile is centred on its own mean while it is in registers, and the tiles are merged
as Chan, Golub and LeVeque do: their scatters add up, and so does each one's count times its mean's squared deviation.
"""

import triton
import triton.language as tl

from snakefuse.backends.triton.device.access import Site, View, load_full


@triton.jit
def of_tile(
    x: View, totals: View, scatters: View, at: Site, share: tl.tensor, lengths: tl.tensor, height: tl.constexpr
) -> None:
    """A tile past its item's end writes nothing, and `merge` does not read it."""
    length = tl.load(lengths + 1 + at.batch)
    count = tl.minimum(length - share * height, height)
    if count > 0:
        has_row = at.rows < length
        values = load_full(x, Site(at.batch, at.rows, at.columns, has_row, at.has_column))
        total = tl.sum(values, 0, keep_dims=True)
        deviations = tl.where(has_row, values - total / count.to(tl.float32), 0.0)
        offsets = at.batch * totals.batch + share * totals.row + at.columns
        tl.store(totals.data + offsets, total, at.has_column)
        tl.store(scatters.data + offsets, tl.sum(deviations * deviations, 0, keep_dims=True), at.has_column)


@triton.jit
def merge(
    totals: tl.tensor,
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
        sums += tl.load(totals + offsets, exists, other=0)
        squares += tl.load(scatters + offsets, exists, other=0)
        first += height
    total = tl.sum(sums, 0, keep_dims=True)
    mean = total / length.to(tl.float32)

    first = 0
    while first < shares:
        rows = first + tl.arange(0, height)[:, None]
        offsets, exists = rows.to(tl.int64) * share_stride + places, (rows < shares) & has_column
        counts = tl.minimum(length - rows * tile_height, tile_height).to(tl.float32)
        deviations = tl.load(totals + offsets, exists, other=0) / counts - mean
        squares += tl.where(exists, counts * deviations * deviations, 0.0)
        first += height
    tl.store(total_out + places, total, has_column)
    tl.store(scatter_out + places, tl.sum(squares, 0, keep_dims=True), has_column)
