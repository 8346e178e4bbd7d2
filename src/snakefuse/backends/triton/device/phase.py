"""A running sum of turns, for one channel of one item: ir/ops/phase.py has the definition."""

import triton
import triton.language as tl

from snakefuse.backends.triton.device import numbers
from snakefuse.backends.triton.device.access import View


@triton.jit
def accumulate(
    x: View,
    initial: View | None,
    y: View,
    final: View,
    lengths: tl.tensor,
    channels: tl.constexpr,
    sum_bits: tl.constexpr,
    result_bits: tl.constexpr,
    height: tl.constexpr,
) -> None:
    item, column = (tl.program_id(0) // channels).to(tl.int64), tl.program_id(0) % channels
    extent, length = tl.load(lengths), tl.load(lengths + 1 + item)
    total, spoilt_from, top = tl.zeros((1,), tl.int64), tl.zeros((1,), tl.int32) + extent, extent * 0
    low_bits: tl.constexpr = sum_bits - result_bits
    if initial is not None:
        state = initial.data + item * initial.batch + column
        total += (tl.load(state).to(tl.int64) << low_bits) + tl.load(state + channels).to(tl.int64)
        spoilt_from = tl.where(tl.load(state + 2 * channels) > 0, -1, spoilt_from)
    while top < extent:
        rows = top + tl.arange(0, height)
        values = tl.load(x.data + item * x.batch + rows.to(tl.int64) * x.row + column, rows < length, other=0)
        is_finite = tl.abs(values) < float("inf")
        spoilt_from = tl.minimum(spoilt_from, tl.min(tl.where(is_finite, extent, rows), 0, keep_dims=True))
        steps = (tl.where(is_finite, values - numbers.round_to_even(values), 0.0) * 2.0**sum_bits).to(tl.int64)
        sums = total + tl.cumsum(steps, 0)
        turns = ((sums >> low_bits) & (2**result_bits - 1)).to(tl.float32) * 2.0**-result_bits
        turns = tl.where(rows < length, tl.where(rows < spoilt_from, turns, float("nan")), 0.0)
        places = y.data + item * y.batch + rows.to(tl.int64) * y.row + column
        tl.store(places, turns.to(y.data.dtype.element_ty), rows < extent)
        total = (total + tl.sum(steps, 0, keep_dims=True)) & (2**sum_bits - 1)
        top += height
    if initial is not None:
        state = final.data + item * final.batch + column + tl.arange(0, 1)
        tl.store(state, (total >> low_bits).to(tl.float32))
        tl.store(state + channels, (total & (2**low_bits - 1)).to(tl.float32))
        tl.store(state + 2 * channels, (spoilt_from < extent).to(tl.float32))
