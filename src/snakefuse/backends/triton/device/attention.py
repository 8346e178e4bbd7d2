"""Attention with an online softmax, for a block of one head's queries. ir/ops/attention.py has the definition.

A head is held as two halves, which rotary positions turn into one another. Rows count from the block's first query.
In a stream's step, the keys from before x's first row lie in a ring. It has room for x's too, so no block waits.
"""

import triton
import triton.language as tl

from snakefuse.backends.triton.device import numbers
from snakefuse.backends.triton.device.access import View
from snakefuse.backends.triton.device.window import edges_of


@triton.jit
def _halves(
    head: tl.tensor,
    has_row: tl.tensor,
    rows: tl.tensor,
    frequencies: tl.tensor,
    width: tl.constexpr,
    half: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`head` points at each row's first channel. `half` is half the width, rounded up to a block."""
    columns = tl.arange(0, half)[None, :]
    first = tl.load(head + columns, has_row & (columns < (width + 1) // 2), other=0)
    second = tl.load(head + (width + 1) // 2 + columns, has_row & (columns < width // 2), other=0)
    if frequencies is not None:
        angles = rows.to(tl.float32) * tl.load(frequencies + columns, columns < width // 2, other=0)
        cos, sin = numbers.cosine(angles), numbers.sine(angles)
        first, second = (first * cos - second * sin).to(first.dtype), (second * cos + first * sin).to(first.dtype)
    return first, second


@triton.jit
def attend(
    x: View,
    frequencies: tl.tensor,
    slopes: tl.tensor,
    edges: View | None,
    cursor: View,
    ring: View,
    y: View,
    lengths: tl.tensor,
    input_lengths: tl.tensor,
    row_blocks: tl.tensor,
    past: tl.tensor,
    future: tl.tensor,
    scale: tl.tensor,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    block: tl.constexpr,
    width: tl.constexpr,
    half: tl.constexpr,
    queries: tl.constexpr,
    keys: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    head, top, item = index % heads, index // heads % row_blocks * queries, (index // heads // row_blocks).to(tl.int64)
    length = tl.load(lengths + 1 + item)
    i, columns = tl.arange(0, queries)[:, None], tl.arange(0, 2 * half)[None, :]
    rows = x.data + item * x.batch + top.to(tl.int64) * x.row
    key_head = heads + head // (heads // key_heads)
    q_first, q_second = _halves(rows + i * x.row + head * width, top + i < length, i, frequencies, width, half)

    if edges is None:
        first, available, in_first_block = 0, tl.load(input_lengths + 1 + item), top % block
    else:
        first, available = edges_of(edges, item)
        first, available = first - (past + block - 1), available - (past + block - 1)
        place = cursor.data + item * cursor.batch
        newest, size = tl.load(place + 1).to(tl.int32) + top, tl.load(place + 2).to(tl.int32)
        in_first_block = (tl.load(place + 3).to(tl.int32) + top) % block
        kept = ring.data + tl.load(place).to(tl.int64) * ring.batch + (key_head - heads) * width
        if head % (heads // key_heads) == 0:
            is_new = (top + i < length) & (columns < width)
            for part in tl.static_range(2):  # the keys, and the values
                lanes = part * key_heads * width + columns
                new = tl.load(rows + i * x.row + key_head * width + lanes, is_new)
                tl.store(kept + (newest + i) % size * ring.row + lanes, new, is_new)

    start = tl.maximum(-past - in_first_block, first - top)
    end = tl.where(top < length, tl.minimum(queries + block - 1 + future, available - top), start)
    peak, total = tl.full((queries, 1), float("-inf"), tl.float32), tl.zeros((queries, 1), tl.float32)
    mixed = tl.zeros((queries, 2 * half), tl.float32)
    while start < end:
        j = start + tl.arange(0, keys)
        key_rows, has_key = rows + j[:, None].to(tl.int64) * x.row + key_head * width, j[:, None] < end
        if edges is not None:
            key_rows = tl.where(top + j[:, None] < 0, kept + (newest + j[:, None] + size) % size * ring.row, key_rows)
        k_first, k_second = _halves(key_rows, has_key, j[:, None], frequencies, width, half)
        scores = tl.dot(q_first, tl.trans(k_first), input_precision=precision)
        scores = tl.dot(q_second, tl.trans(k_second), scores, input_precision=precision) * scale
        ahead = j[None, :] - i
        if slopes is not None:
            scores -= tl.load(slopes + head) * tl.abs(ahead).to(tl.float32)
        in_block = ahead + (in_first_block + i) % block
        scores = tl.where((in_block >= -past) & (in_block < block + future) & (j[None, :] < end), scores, float("-inf"))

        highest = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        shift = tl.where(highest == float("-inf"), 0.0, highest)  # a query may have seen no key yet
        weights, decay = tl.exp(scores - shift), tl.exp(peak - shift)
        values = tl.load(key_rows + key_heads * width + columns, has_key & (columns < width), other=0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay, input_precision=precision)
        peak, total = highest, total * decay + tl.sum(weights, 1, keep_dims=True)
        start += keys

    result = tl.where(top + i < length, mixed / total, 0.0)
    places = y.data + item * y.batch + (top + i).to(tl.int64) * y.row + head * width + columns
    tl.store(places, result.to(y.data.dtype.element_ty), (top + i < tl.load(lengths)) & (columns < width))
