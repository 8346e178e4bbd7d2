"""One time step of an LSTM or a GRU: ir/ops/recurrence.py has the definition.

Each step is a launch, so no block ever waits for another. A block keeps a few units' weights, for a few items in turn.
"""

import triton
import triton.language as tl

from snakefuse.backends.triton.device import numbers
from snakefuse.backends.triton.device.access import View


@triton.jit
def advance(
    x: View,
    weight: tl.tensor,
    bias: tl.tensor,
    initial: View | None,
    y: View,
    final: View,
    state: tl.tensor,
    lengths: tl.tensor,
    batch: tl.tensor,
    step: tl.tensor,
    units: tl.constexpr,
    is_reversed: tl.constexpr,
    items: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """`state` is (batch, 3, units): h after an even step, h after an odd one, and c. Only a GRU has a `bias`.

    A stream begins with `initial`, and leaves `final` for its next step.
    """
    unit_blocks: tl.constexpr = (units + height - 1) // height
    ours, others = tl.program_id(0) % unit_blocks * height + tl.arange(0, height), tl.arange(0, width)[None, :]
    has_unit = ours < units
    rows, has_weight = weight + ours[:, None] * units + others, has_unit[:, None] & (others < units)
    first, second = tl.load(rows, has_weight, other=0), tl.load(rows + units * units, has_weight, other=0)
    third = tl.load(rows + 2 * units * units, has_weight, other=0)
    if bias is None:
        fourth = tl.load(rows + 3 * units * units, has_weight, other=0)

    item = (tl.program_id(0) // unit_blocks * items).to(tl.int64)
    end = tl.minimum(item + items, batch)
    while item < end:
        length = tl.load(lengths + 1 + item)
        is_live = has_unit & (step < length)
        row = (tl.where(step < length, length - 1 - step, step) if is_reversed else step).to(tl.int64)
        gates, held = x.data + item * x.batch + row * x.row + ours, state + item * 3 * units
        before, cells, has_past = held + (1 - step % 2) * units, held + 2 * units, step > 0
        if initial is not None:
            given = initial.data + item * initial.batch
            before, cells, has_past = tl.where(has_past, before, given), tl.where(has_past, cells, given + units), True
        h = tl.load(before + others, (others < units) & has_past, other=0)
        old_h, old_c = (
            tl.load(before + ours, has_unit & has_past, other=0),
            tl.load(cells + ours, has_unit & has_past, other=0),
        )
        a = tl.sigmoid(tl.load(gates, is_live, other=0).to(tl.float32) + tl.sum(first * h, 1))
        b = tl.sigmoid(tl.load(gates + units, is_live, other=0).to(tl.float32) + tl.sum(second * h, 1))
        candidate, recalled = tl.load(gates + 2 * units, is_live, other=0).to(tl.float32), tl.sum(third * h, 1)
        if bias is None:
            c = b * old_c + a * numbers.tanh(candidate + recalled)
            gate = tl.load(gates + 3 * units, is_live, other=0).to(tl.float32) + tl.sum(fourth * h, 1)
            result = tl.sigmoid(gate) * numbers.tanh(c)
        else:
            n = numbers.tanh(candidate + a * (recalled + tl.load(bias + ours, has_unit, other=0)))
            result, c = n + b * (old_h - n), old_c
        new_h, c = tl.where(is_live, result, old_h), tl.where(is_live, c, old_c)
        tl.debug_barrier()  # several warps may hold one unit, and all must have read the old c
        tl.store(held + step % 2 * units + ours, new_h, has_unit)
        tl.store(held + 2 * units + ours, c, has_unit)
        if initial is not None:
            tl.store(final.data + item * final.batch + ours, new_h, has_unit)
            tl.store(final.data + item * final.batch + units + ours, c, has_unit)
        places = y.data + item * y.batch + row * y.row + ours
        tl.store(places, tl.where(is_live, result, 0.0).to(y.data.dtype.element_ty), has_unit)
        item += 1
