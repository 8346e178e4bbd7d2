"""Code lookup: ir/ops/lookup.py has the definition."""

import triton
import triton.language as tl

from snakefuse.backends.triton.device.access import View


@triton.jit
def look_up(
    codes: View,
    table: tl.tensor,
    books: tl.tensor,
    y: View,
    lengths: tl.tensor,
    row_blocks: tl.tensor,
    book_count: tl.tensor,
    channels: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """The table's rows and the books lie one after another."""
    column_blocks: tl.constexpr = (channels + width - 1) // width
    index = tl.program_id(0)
    item = (index // column_blocks // row_blocks).to(tl.int64)
    rows = (index // column_blocks % row_blocks).to(tl.int64) * height + tl.arange(0, height)[:, None]
    columns = index % column_blocks * width + tl.arange(0, width)[None, :]
    has_row, has_column = rows < tl.load(lengths + 1 + item), columns < channels

    total = tl.zeros((height, width), tl.float32)
    book = 0
    while book < book_count:
        channel, offset = tl.load(books + 4 * book).to(tl.int32), tl.load(books + 4 * book + 3)
        code = tl.load(codes.data + item * codes.batch + rows * codes.row + channel * codes.column, has_row, other=0)
        is_valid = has_row & (code >= tl.load(books + 4 * book + 1)) & (code < tl.load(books + 4 * book + 2))
        entry = tl.where(is_valid, code + offset, 0.0).to(tl.int32)
        total += tl.load(table + entry * channels + columns, is_valid & has_column, other=0)
        book += 1
    places = y.data + item * y.batch + rows * y.row + columns * y.column
    tl.store(places, total.to(y.data.dtype.element_ty), (rows < tl.load(lengths)) & has_column)
