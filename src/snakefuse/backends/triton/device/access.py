"""How programs read operands and write outputs. Every value is a 2-D block of rows by columns, or broadcasts to one."""

from typing import NamedTuple

import triton
import triton.language as tl


class View(NamedTuple):
    """A tensor, with its strides in elements."""

    data: tl.tensor
    batch: tl.tensor
    row: tl.tensor
    column: tl.tensor


class Site(NamedTuple):
    """The block that a program works on."""

    batch: tl.tensor
    rows: tl.tensor  # (R, 1)
    columns: tl.tensor  # (1, C)
    has_row: tl.tensor
    has_column: tl.tensor


@triton.jit
def program_index(is_wide: tl.constexpr) -> tl.tensor:
    """Grids have one axis, since the others stop at 65,535. Offsets that are made from a wide index have 64 bits."""
    index = tl.program_id(0)
    if is_wide:
        index = index.to(tl.int64)
    return index


@triton.jit
def padded(
    times: tl.tensor, length: tl.tensor, reflects: tl.constexpr, replicates: tl.constexpr, wraps: tl.constexpr
) -> tl.tensor:
    """The sample that stands at each time. Under zero padding a time past an edge stays there, and must be masked."""
    last = length - 1
    if reflects:
        times = last - tl.abs(last - tl.abs(times))
    elif replicates:
        times = tl.minimum(tl.maximum(times, 0), last)
    elif wraps:
        times += tl.where(times < 0, length, tl.where(times > last, -length, 0))
    return times


@triton.jit
def address(view: View, at: Site) -> tl.tensor:
    return view.data + at.batch * view.batch + at.rows * view.row + at.columns * view.column


@triton.jit
def load_full(view: View, at: Site) -> tl.tensor:
    return tl.load(address(view, at), at.has_row & at.has_column, other=0).to(tl.float32)


@triton.jit
def load_per_row(view: View, at: Site) -> tl.tensor:
    return tl.load(view.data + at.batch * view.batch + at.rows * view.row, at.has_row, other=0).to(tl.float32)


@triton.jit
def load_per_column(view: View, at: Site) -> tl.tensor:
    return tl.load(view.data + at.batch * view.batch + at.columns * view.column, at.has_column, other=0).to(tl.float32)


@triton.jit
def load_for_all_items(view: View, at: Site) -> tl.tensor:
    return tl.load(view.data + at.columns * view.column, at.has_column, other=0).to(tl.float32)


@triton.jit
def constant(value: tl.tensor) -> tl.tensor:
    return tl.full((1, 1), value, tl.float32)


@triton.jit
def zero_tail(lengths: tl.tensor, at: Site, value: tl.tensor) -> tl.tensor:
    """For a ragged problem, whose rows are time. See protocol.Ragged."""
    return tl.where(at.rows < tl.load(lengths + 1 + at.batch), value, 0.0)


@triton.jit
def store(view: View, at: Site, share: tl.tensor, value: tl.tensor) -> None:
    pointers = address(view, at)
    tl.store(pointers, tl.broadcast_to(value, pointers.shape), at.has_row & at.has_column)


# A block writes its partial sums to a row of their own, its `share`. The host adds the shares up.


@triton.jit
def sum_down(view: View, at: Site, share: tl.tensor, value: tl.tensor) -> None:
    total = tl.sum(tl.where(at.has_row & at.has_column, value, 0.0), 0, keep_dims=True)
    tl.store(view.data + at.batch * view.batch + share * view.row + at.columns * view.column, total, at.has_column)


@triton.jit
def sum_across(view: View, at: Site, share: tl.tensor, value: tl.tensor) -> None:
    total = tl.sum(tl.where(at.has_row & at.has_column, value, 0.0), 1, keep_dims=True)
    tl.store(view.data + at.batch * view.batch + share * view.row + at.rows * view.column, total, at.has_row)
