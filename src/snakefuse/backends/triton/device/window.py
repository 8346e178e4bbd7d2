"""A block of a stream's rows, padded at its signal's edges: ir/ops/window.py has the definition."""

import triton
import triton.language as tl

from snakefuse.backends.triton.device.access import View


@triton.jit
def edges_of(edges: View, item: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    pair = edges.data + item * edges.batch
    return tl.load(pair).to(tl.int32), tl.load(pair + 1).to(tl.int32)


@triton.jit
def copy_rows(
    x: View,
    edges: View,
    own_edges: View,
    y: View,
    lengths: tl.tensor,
    row_blocks: tl.tensor,
    input_rows: tl.tensor,
    offset: tl.tensor,
    shift: tl.tensor,
    value: tl.tensor,
    mode: tl.constexpr,
    channels: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    column_blocks: tl.constexpr = (channels + width - 1) // width
    block, columns = tl.program_id(0) // column_blocks, tl.program_id(0) % column_blocks * width + tl.arange(0, width)
    item, rows = (block // row_blocks).to(tl.int64), block % row_blocks * height + tl.arange(0, height)[:, None]
    first, end = edges_of(edges, item)
    own_first, own_end = edges_of(own_edges, item)
    places, is_own = rows + offset + tl.where(shift > 0, first, 0), (rows >= own_first) & (rows < own_end)
    is_read = is_own & (places >= first) & (places < end) if mode == "zeros" else is_own
    if mode == "reflect":
        places = end - 1 - tl.abs(end - 1 - first - tl.abs(places - first))
    places = tl.minimum(tl.maximum(places, first), end - 1) - tl.where(shift < 0, first, 0)
    places = tl.minimum(tl.maximum(places, 0), input_rows - 1).to(tl.int64)
    has_column = columns[None, :] < channels
    values = tl.load(x.data + item * x.batch + places * x.row + columns[None, :], is_read & has_column, other=0)
    values = tl.where(is_read, values, tl.where(is_own, value, 0.0).to(values.dtype))
    targets = y.data + item * y.batch + rows.to(tl.int64) * y.row + columns[None, :]
    tl.store(targets, values, (rows < tl.load(lengths)) & has_column)
