"""Kernels that work on one tile of rows by columns, and need nothing around it."""

import triton
import triton.language as tl

from snakefuse.backends.triton.device.access import Site, View, address, padded, program_index, zero_tail


@triton.jit
def locate(
    row_count: tl.tensor, column_count: tl.tensor, height: tl.constexpr, width: tl.constexpr, is_wide: tl.constexpr
) -> tl.tuple:
    """This program's tile, its place among the tiles, and its index over the leading axes."""
    index = program_index(is_wide)
    row_blocks, column_blocks = (row_count + height - 1) // height, (column_count + width - 1) // width
    column_block, index = index % column_blocks, index // column_blocks
    row_block, index = index % row_blocks, index // row_blocks
    rows = row_block * height + tl.arange(0, height)[:, None]
    columns = column_block * width + tl.arange(0, width)[None, :]
    return Site(0, rows, columns, rows < row_count, columns < column_count), row_block, column_block, index


@triton.jit
def within_extent(at: Site, batch: tl.tensor, lengths: tl.tensor) -> Site:
    """For a ragged problem; see protocol.Ragged."""
    return Site(batch, at.rows, at.columns, at.has_row & (at.rows < tl.load(lengths)), at.has_column)


@triton.jit
def pad(
    x: View,
    y: View,
    at: Site,
    lengths: tl.tensor | None,
    input_lengths: tl.tensor,
    length: tl.tensor,
    left: tl.tensor,
    value: tl.tensor,
    reflects: tl.constexpr,
    replicates: tl.constexpr,
    wraps: tl.constexpr,
    is_time_in_rows: tl.constexpr,
) -> None:
    if lengths is not None:
        length = tl.load(input_lengths + 1 + at.batch)
    times = padded((at.rows if is_time_in_rows else at.columns) - left, length, reflects, replicates, wraps)
    is_inside = at.has_row & at.has_column
    is_read = is_inside
    if lengths is not None or not (reflects or replicates or wraps):
        is_read &= (times >= 0) & (times < length)
    if is_time_in_rows:
        source = Site(at.batch, times, at.columns, at.has_row, at.has_column)
    else:
        source = Site(0, at.rows, times, at.has_row, at.has_column)
    samples = tl.load(address(x, source), is_read, other=value)
    if lengths is not None:
        samples = zero_tail(lengths, at, samples)
    tl.store(address(y, at), samples, is_inside)


@triton.jit
def add_up(
    partials: tl.tensor, total: tl.tensor, shares: tl.tensor, size: tl.tensor, height: tl.constexpr, width: tl.constexpr
) -> None:
    """(shares, size) to (size,)"""
    columns = tl.program_id(0) * width + tl.arange(0, width)
    sums = tl.zeros((height, width), tl.float32)
    first = 0
    while first < shares:
        rows = first + tl.arange(0, height)[:, None]
        sums += tl.load(partials + rows.to(tl.int64) * size + columns, (rows < shares) & (columns < size), other=0)
        first += height
    tl.store(total + columns, tl.sum(sums, 0), columns < size)
