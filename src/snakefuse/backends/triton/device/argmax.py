"""The largest channel of each row: ir/ops/argmax.py has the definition."""

import triton
import triton.language as tl

from snakefuse.backends.triton.device.access import View


@triton.jit
def search(
    x: View,
    y: View,
    lengths: tl.tensor,
    row_blocks: tl.tensor,
    channels: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    item = (tl.program_id(0) // row_blocks).to(tl.int64)
    rows = (tl.program_id(0) % row_blocks).to(tl.int64) * height + tl.arange(0, height)[:, None]
    has_row = rows < tl.load(lengths + 1 + item)
    peak, found = tl.full((height, 1), float("-inf"), tl.float32), tl.zeros((height, 1), tl.int32)
    for first in range(0, channels, width):
        columns = first + tl.arange(0, width)[None, :]
        places = x.data + item * x.batch + rows * x.row + columns
        values = tl.load(places, has_row & (columns < channels), other=float("-inf"))
        values = tl.where(values == values, values, float("inf"))
        highest = tl.max(values, 1, keep_dims=True)
        earliest = tl.min(tl.where(values == highest, columns, channels), 1, keep_dims=True)
        peak, found = tl.maximum(peak, highest), tl.where(highest > peak, earliest, found)
    tl.store(y.data + item * y.batch + rows * y.row, found.to(tl.float32), rows < tl.load(lengths))
