"""Convolution, transposed convolution and matmul with a fused prologue and epilogue.

`conv` finds its block and runs the epilogue. One of four contractions does the sums in between:

    dense      an implicit GEMM on tensor cores
    depthwise  for groups of very few input channels: a block spans many groups, and each column reads its own
    narrow     for groups of very few output channels: a block is one column, reduced across the input channels
    one_row    a matrix times a vector, of which `dense` would pad the vector to a tile

Where the items are short, a block's rows run on from one item into the next, and each row knows its own item.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from snakefuse.backends.triton.device.access import Site, View, address, padded, program_index
from snakefuse.backends.triton.device.numbers import round_to_tf32


class Weight(NamedTuple):
    """Strides in elements. `column` and `channel` count within a group."""

    data: tl.tensor
    batch: tl.tensor
    group: tl.tensor
    tap: tl.tensor
    column: tl.tensor
    channel: tl.tensor


class Sizes(NamedTuple):
    input_rows: tl.tensor
    output_rows: tl.tensor
    channels: tl.tensor  # of one group
    columns: tl.tensor  # of one group
    width: tl.tensor  # the columns that blocks divide among them: one group's, or for `depthwise` all
    slices: tl.tensor  # how many such widths there are
    row_blocks: tl.tensor
    items: tl.tensor
    steps: tl.tensor  # of the contraction's loop


class Geometry(NamedTuple):
    """Known at compile time. See geometry.Polyphase; a strided convolution is one run here, as nothing is reused."""

    taps: int
    run_length: int
    transposed: bool
    phases: int
    input_step: int
    dilation: int
    left: int
    reflects: bool
    replicates: bool
    wraps: bool
    common: int  # gcd(phases, dilation)
    inverse: int  # of dilation / common, modulo phases / common


class Options(NamedTuple):
    """Known at compile time."""

    rows: int
    columns: int
    channels: int
    uses_tf32: bool
    is_wide: bool  # some offset needs 64 bits
    sums_down: bool
    has_prologue: bool
    shares_blocks: bool  # between items


class Block(NamedTuple):
    batch: tl.tensor  # one for each row, if items share it
    group: tl.tensor
    phase: tl.tensor
    first_row: tl.tensor  # counted within the phase, as are its rows
    rows: tl.tensor
    first_column: tl.tensor  # counted within the width


class Inputs(NamedTuple):
    x: View
    weight: Weight
    operands: tl.tuple  # the prologue's
    constants: tl.tuple


@triton.jit
def conv(
    inputs: Inputs,
    operands: tl.tuple,
    constants: tl.tuple,
    outputs: tl.tuple,
    lengths: tl.tensor | None,  # see protocol.Ragged
    sizes: Sizes,
    contract: tl.constexpr,
    prologue: tl.constexpr,
    epilogue: tl.constexpr,
    geometry: Geometry,
    options: Options,
) -> None:
    # Columns vary fastest, so neighbours share their input in L2.
    index = program_index(options.is_wide)
    column_blocks = (sizes.width + options.columns - 1) // options.columns
    column_block, index = index % column_blocks, index // column_blocks
    phase, index = index % geometry.phases, index // geometry.phases
    group, index = index % sizes.slices, index // sizes.slices
    row_block, batch = index % sizes.row_blocks, index // sizes.row_blocks
    first_row = row_block * options.rows
    rows = first_row + tl.arange(0, options.rows)[:, None]
    if options.shares_blocks:
        height = tl.maximum((tl.load(lengths) + geometry.phases - 1) // geometry.phases, 1)
        if first_row >= sizes.items * height:
            return
        batch = tl.minimum(rows // height, sizes.items - 1)  # what is left over lies past the last item's extent
        rows -= batch * height
    elif lengths is not None:  # noqa: SIM102 - only this test is made at compile time
        if first_row * geometry.phases >= tl.load(lengths):
            return

    block = Block(batch, group, phase, first_row, rows, column_block * options.columns)
    accumulator = contract(inputs, sizes, block, prologue, geometry, options)

    rows = rows * geometry.phases + phase
    columns = block.first_column + tl.arange(0, options.columns)[None, :]
    at = Site(batch, rows, group * sizes.width + columns, rows < sizes.output_rows, columns < sizes.width)
    share = row_block * geometry.phases + phase if options.sums_down else column_block
    epilogue(accumulator, at, operands, constants, outputs, share, lengths)


@triton.jit
def find_tap(step: tl.tensor, block: Block, geometry: Geometry) -> tl.tuple:
    """The block's `step`th tap, the input sample that it meets at row 0, and whether there is such a tap."""
    if not geometry.transposed:
        return step, step * geometry.dilation - geometry.left, True
    else:
        # The taps of a phase are those with tap * dilation = phase + left, modulo the stride.
        period: tl.constexpr = geometry.phases // geometry.common
        target = block.phase + geometry.left
        tap = target // geometry.common % period * geometry.inverse % period + step * period
        exists = (target % geometry.common == 0) & (tap < geometry.taps)
        exists = tl.where(exists, True, False)  # Triton 3.9's interpreter would broadcast it as an integer
        return tap, (target - tap * geometry.dilation) // geometry.phases, exists


@triton.jit
def load_input(
    inputs: Inputs,
    sizes: Sizes,
    block: Block,
    offset: tl.tensor,
    channels: tl.tensor,
    has_channel: tl.tensor,
    prologue: tl.constexpr,
    geometry: Geometry,
    options: Options,
) -> tl.tensor:
    """pad(prologue(x)) at one tap, in x's dtype."""
    rows = offset + block.rows * geometry.input_step
    last = sizes.input_rows - 1
    rows = padded(rows, sizes.input_rows, geometry.reflects, geometry.replicates, geometry.wraps)
    at = Site(block.batch, rows, channels, (rows >= 0) & (rows <= last), has_channel)
    x = tl.load(address(inputs.x, at), at.has_row & at.has_column, other=0)
    if options.has_prologue:
        activated = prologue(x.to(tl.float32), at, inputs.operands, inputs.constants)
        x = tl.where(at.has_row & at.has_column, activated, 0.0).to(x.dtype)
    return x


@triton.jit
def dense(
    inputs: Inputs, sizes: Sizes, block: Block, prologue: tl.constexpr, geometry: Geometry, options: Options
) -> tl.tensor:
    weight = inputs.weight
    columns = block.first_column + tl.arange(0, options.columns)[None, :]
    weights = weight.data + block.group * weight.group + columns * weight.column
    if not options.shares_blocks:
        weights += block.batch * weight.batch
    # A zero that ptxas cannot see: after a short loop of wgmma, it would fold where(mask, accumulator, 0) to 0.
    accumulator = tl.zeros((options.rows, options.columns), tl.float32) + (sizes.output_rows >> 31)
    for step in range(sizes.steps):
        tap, offset, exists = find_tap(step % geometry.run_length, block, geometry)
        first_channel = step // geometry.run_length * options.channels
        # A tap that does not exist is masked on both sides, since zero times NaN is NaN.
        channels = first_channel + tl.arange(0, options.channels)
        if options.is_wide:
            channels = channels.to(tl.int64)
        has_channel = (channels < sizes.channels) & exists
        in_x = block.group * sizes.channels + channels
        x = load_input(inputs, sizes, block, offset, in_x[None, :], has_channel[None, :], prologue, geometry, options)
        has_weight = has_channel[:, None] & (columns < sizes.columns)
        w = tl.load(weights + tap * weight.tap + channels[:, None] * weight.channel, has_weight, other=0)
        accumulator = multiply(x, w, accumulator, options)
    return accumulator


@triton.jit
def multiply(x: tl.tensor, w: tl.tensor, accumulator: tl.tensor, options: Options) -> tl.tensor:
    if options.uses_tf32:
        return tl.dot(round_to_tf32(x), w, accumulator, input_precision="tf32")  # packing has rounded the weight
    else:
        return tl.dot(x, w, accumulator, input_precision="ieee")


@triton.jit
def one_row(
    inputs: Inputs, sizes: Sizes, block: Block, prologue: tl.constexpr, geometry: Geometry, options: Options
) -> tl.tensor:
    weight = inputs.weight
    columns = block.first_column + tl.arange(0, options.columns)[:, None]
    weights = weight.data + block.group * weight.group + columns * weight.column
    products = tl.zeros((options.columns, options.channels), tl.float32)
    for step in range(sizes.steps):
        tap, offset, exists = find_tap(step % geometry.run_length, block, geometry)
        channels = step // geometry.run_length * options.channels + tl.arange(0, options.channels)[None, :]
        has_channel = (channels < sizes.channels) & exists
        in_x = block.group * sizes.channels + channels
        x = load_input(inputs, sizes, block, offset, in_x, has_channel, prologue, geometry, options)
        has_weight = has_channel & (columns < sizes.columns)
        w = tl.load(weights + tap * weight.tap + channels * weight.channel, has_weight, other=0)
        products += x.to(tl.float32) * w.to(tl.float32)
    return tl.sum(products, 1)[None, :]


@triton.jit
def depthwise(
    inputs: Inputs, sizes: Sizes, block: Block, prologue: tl.constexpr, geometry: Geometry, options: Options
) -> tl.tensor:
    weight = inputs.weight
    columns = block.first_column + tl.arange(0, options.columns)[None, :]
    groups = columns // sizes.columns
    if weight.column == 1 and weight.group == sizes.columns:
        weights = weight.data + columns  # the same, in a form whose loads Triton widens
    else:
        weights = weight.data + groups * weight.group + columns % sizes.columns * weight.column
    accumulator = tl.zeros((options.rows, options.columns), tl.float32)
    for step in tl.range(sizes.steps, loop_unroll_factor=sizes.steps if sizes.steps < 8 else 4):
        tap, offset, exists = find_tap(step % geometry.run_length, block, geometry)
        channel = step // geometry.run_length
        has_column = (columns < sizes.width) & exists
        in_x = groups * sizes.channels + channel
        x = load_input(inputs, sizes, block, offset, in_x, has_column, prologue, geometry, options)
        w = tl.load(weights + tap * weight.tap + channel * weight.channel, has_column, other=0).to(x.dtype)
        accumulator += x.to(tl.float32) * w.to(tl.float32)
    return accumulator


@triton.jit
def narrow(
    inputs: Inputs, sizes: Sizes, block: Block, prologue: tl.constexpr, geometry: Geometry, options: Options
) -> tl.tensor:
    weight = inputs.weight
    weights = weight.data + block.group * weight.group + block.first_column * weight.column
    products = tl.zeros((options.rows, options.channels), tl.float32)
    for step in tl.range(sizes.steps, loop_unroll_factor=4):
        tap, offset, exists = find_tap(step % geometry.run_length, block, geometry)
        channels = step // geometry.run_length * options.channels + tl.arange(0, options.channels)[None, :]
        if options.is_wide:
            channels = channels.to(tl.int64)
        has_channel = (channels < sizes.channels) & exists
        in_x = block.group * sizes.channels + channels
        x = load_input(inputs, sizes, block, offset, in_x, has_channel, prologue, geometry, options)
        w = tl.load(weights + tap * weight.tap + channels * weight.channel, has_channel, other=0).to(x.dtype)
        products += x.to(tl.float32) * w.to(tl.float32)
    return tl.sum(products, 1, keep_dims=True)
