"""Attention with an online softmax, for a block of one head's queries. ir/ops/attention.py has the definition.

A head is held as two halves, which rotary positions turn into one another. Rows count from the block's first query.
"""

import triton
import triton.language as tl

from snakefuse.backends.triton.device import numbers
from snakefuse.backends.triton.device.access import View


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
    y: View,
    lengths: tl.tensor,
    input_lengths: tl.tensor,
    row_blocks: tl.tensor,
    first_query: tl.tensor,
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
    length, origin = tl.load(lengths + 1 + item), top + first_query
    i, columns = tl.arange(0, queries)[:, None], tl.arange(0, 2 * half)[None, :]
    rows = x.data + item * x.batch + origin.to(tl.int64) * x.row
    key_head = heads + head // (heads // key_heads)
    q_first, q_second = _halves(rows + i * x.row + head * width, top + i < length, i, frequencies, width, half)

    start, available = tl.maximum(-past - top % block, -origin), tl.load(input_lengths + 1 + item) - origin
    end = tl.where(top < length, tl.minimum(queries + block - 1 + future, available), start)
    peak, total = tl.full((queries, 1), float("-inf"), tl.float32), tl.zeros((queries, 1), tl.float32)
    mixed = tl.zeros((queries, 2 * half), tl.float32)
    while start < end:
        j = start + tl.arange(0, keys)
        key_rows, has_key = rows + j[:, None].to(tl.int64) * x.row + key_head * width, j[:, None] < end
        k_first, k_second = _halves(key_rows, has_key, j[:, None], frequencies, width, half)
        scores = tl.dot(q_first, tl.trans(k_first), input_precision=precision)
        scores = tl.dot(q_second, tl.trans(k_second), scores, input_precision=precision) * scale
        ahead = j[None, :] - i
        if slopes is not None:
            scores -= tl.load(slopes + head) * tl.abs(ahead).to(tl.float32)
        in_block = ahead + (top + i) % block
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
