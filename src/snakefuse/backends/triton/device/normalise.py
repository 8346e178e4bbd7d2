"""Layer norm and RMS norm, on a block of whole rows: ir/ops/normalise.py has the definition."""

import triton
import triton.language as tl

from snakefuse.backends.triton.device.access import View


@triton.jit
def scale_rows(
    x: View,
    gain: tl.tensor,
    bias: tl.tensor,
    y: View,
    lengths: tl.tensor,
    row_blocks: tl.tensor,
    eps: tl.tensor,
    is_centred: tl.constexpr,
    channels: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    item = (tl.program_id(0) // row_blocks).to(tl.int64)
    rows = (tl.program_id(0) % row_blocks).to(tl.int64) * height + tl.arange(0, height)[:, None]
    columns = tl.arange(0, width)[None, :]
    has_row, has_column = rows < tl.load(lengths + 1 + item), columns < channels
    values = tl.load(x.data + item * x.batch + rows * x.row + columns, has_row & has_column, other=0)
    if is_centred:
        values = tl.where(has_column, values - tl.sum(values, 1, keep_dims=True) / channels, 0.0)
    values /= tl.sqrt_rn(tl.sum(values * values, 1, keep_dims=True) / channels + eps)
    values = values * tl.load(gain + columns, has_column, other=0) + tl.load(bias + columns, has_column, other=0)
    places = y.data + item * y.batch + rows * y.row + columns
    tl.store(places, tl.where(has_row, values, 0.0).to(y.data.dtype.element_ty), (rows < tl.load(lengths)) & has_column)
