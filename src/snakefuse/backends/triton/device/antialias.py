"""Upsample, activation and downsample in registers, and the same backwards. ir/ops/antialias.py has the formulas.

A thread owns a run of output samples of one or two channels, and reads them with a halo. A window is a tuple with one
block for each sample, so the filters are unrolled, and no thread talks to another. Positions in a window count from
the run's first sample, at the window's own rate.

Each filter's gradient is the other kind of filter, so `upsample` and `downsample` serve both directions.
"""

# Triton has no lists and no `*` in a tuple, so a window grows by concatenation.
# mypy: disable-error-code="assignment"
# ruff: noqa: RUF005

from typing import NamedTuple

import triton
import triton.language as tl

from snakefuse.backends.triton.device.access import View, program_index


class Sizes(NamedTuple):
    length: tl.tensor
    vectors: tl.tensor  # of `Options.width` channels
    runs: tl.tensor
    threads: tl.tensor


class Options(NamedTuple):
    """Known at compile time."""

    ratio: int
    run: int
    lanes: int  # threads of one block
    width: int
    is_time_fastest: bool  # neighbouring threads take neighbouring runs, and not channels
    is_wide: bool
    up_shift: int
    down_shift: int
    margin: int  # how far the upsampler repeats x's edges; past that it sees zeros
    halo: int  # the furthest that any window reaches past the run, at x's rate
    span: int  # a power of two that holds the run and both halos
    before: int  # the activated window's samples before the run
    after: int  # and after it
    has_fast_path: bool  # a second copy of the code, for blocks that touch no edge
    is_ragged: bool
    writes_signal: bool  # the first output; any others are sums


class Tensors(NamedTuple):
    signals: tl.tuple  # x, and for the backward pass the gradient
    up: tl.tuple  # the taps, times the ratio
    down: tl.tuple
    operands: tl.tuple
    constants: tl.tuple
    outputs: tl.tuple


class Place(NamedTuple):
    batch: tl.tensor
    channels: tl.tensor  # (lanes, width)
    start: tl.tensor  # (lanes, 1): the run's first sample
    length: tl.tensor
    rows: tl.tensor  # that are written: more than the length if the problem is ragged


@triton.jit
def antialias(
    tensors: Tensors,
    sizes: Sizes,
    lengths: tl.tensor | None,  # see protocol.Ragged
    direction: tl.constexpr,
    program: tl.constexpr,
    options: Options,
) -> None:
    # The last blocks are at an edge and take longer, so they start first.
    block = program_index(options.is_wide) - tl.minimum(8, tl.num_programs(0))
    block += tl.where(block < 0, tl.num_programs(0), 0)
    # Spare threads repeat the last one's work.
    lanes = tl.arange(0, options.lanes)[:, None]
    if options.is_time_fastest:
        # A warp takes 32 runs of one channel.
        run_blocks, channel_blocks = (sizes.runs + 31) // 32, tl.cdiv(sizes.vectors, options.lanes // 32)
        first_run, line = block % run_blocks * 32, block // run_blocks
        last_run, run, batch = first_run + 31, first_run + lanes % 32, line // channel_blocks
        vector = tl.minimum(line % channel_blocks * (options.lanes // 32) + lanes // 32, sizes.vectors - 1)
    else:
        first = block * options.lanes
        first_run, last_run = first // sizes.vectors, (first + options.lanes - 1) // sizes.vectors
        thread = tl.minimum(first + lanes, sizes.threads - 1)
        vector, line = thread % sizes.vectors, thread // sizes.vectors
        run, batch = line % sizes.runs, line // sizes.runs
    begin = first_run % sizes.runs * options.run
    end = begin + (last_run - first_run + 1) * options.run
    length, first_length = sizes.length, sizes.length
    if lengths is not None:
        length, first_length = tl.load(lengths + 1 + batch), tl.load(lengths + 1 + first_run // sizes.runs)
        # A block that goes on into the next item has work there.
        if (begin >= tl.load(lengths)) & (end <= sizes.runs * options.run):
            return
    channels = vector * options.width + tl.arange(0, options.width)[None, :]
    at = Place(batch, channels, run * options.run, length, sizes.length)

    operands = ()
    for slot in tl.static_range(len(tensors.operands)):
        operands += (tl.load(line_of(tensors.operands[slot], at)).to(tl.float32),)

    # Most blocks are far from both edges, and skip their clamps and masks.
    if not options.has_fast_path:
        direction(tensors, operands, at, program, options, True)
    elif (begin >= options.halo) & (end + options.halo <= first_length):
        direction(tensors, operands, at, program, options, False)
    else:
        direction(tensors, operands, at, program, options, True)


@triton.jit
def forward(
    tensors: Tensors, operands: tl.tuple, at: Place, activate: tl.constexpr, options: Options, at_edge: tl.constexpr
) -> None:
    upsampled = upsampled_input(tensors, at, options, at_edge)
    activated = ()
    for index in tl.static_range(len(upsampled)):
        activated += activate(upsampled[index], operands, tensors.constants)
    if at_edge:
        activated = repeat_edges(activated, at, options)
    results = downsample(activated, -options.before, tensors.down, options.down_shift, 0, options.run, options.ratio)
    write(tensors.outputs[0], results, at, options, at_edge)


@triton.jit
def backward(
    tensors: Tensors, operands: tl.tuple, at: Place, derive: tl.constexpr, options: Options, at_edge: tl.constexpr
) -> None:
    ratio: tl.constexpr = options.ratio
    upsampled = upsampled_input(tensors, at, options, at_edge)

    # The gradient of the activated signal. At an edge, that of the padding beyond goes to the sample that it repeats.
    beyond: tl.constexpr = len(tensors.down) // 2 if at_edge else 0
    count: tl.constexpr = len(upsampled) + 2 * beyond
    gradient = read(tensors.signals[1], at, 0, options, at_edge)
    incoming = upsample(
        gradient, -options.halo, tensors.down, options.down_shift, -options.before - beyond, count, ratio
    )
    if at_edge:
        incoming = fold_edges(incoming, -options.before - beyond, at.start * ratio, at.length * ratio)

    derived = ()
    for index in tl.static_range(len(upsampled)):
        values = derive(upsampled[index], (incoming[beyond + index],) + operands, tensors.constants)
        if at_edge:
            values = zero_outside(values, at.start * ratio + index - options.before, at.length * ratio)
        derived += (values,)

    for slot in tl.static_range(len(tensors.outputs)):
        window = ()
        for index in tl.static_range(len(derived)):
            window += (derived[index][slot],)
        if options.writes_signal and slot == 0:
            write_input_gradient(tensors, window, at, options, at_edge)
        else:
            total = tl.zeros(at.channels.shape, tl.float32)
            for index in tl.static_range(options.before, options.before + options.run * ratio):
                total += window[index]
            share = at.start // options.run * tensors.outputs[slot].row
            tl.store(line_of(tensors.outputs[slot], at) + share, total, at.start < at.length)


@triton.jit
def upsampled_input(tensors: Tensors, at: Place, options: Options, at_edge: tl.constexpr) -> tl.tuple:
    samples = read(tensors.signals[0], at, options.margin, options, at_edge)
    count: tl.constexpr = options.before + options.run * options.ratio + options.after
    return upsample(samples, -options.halo, tensors.up, options.up_shift, -options.before, count, options.ratio)


@triton.jit
def write_input_gradient(
    tensors: Tensors, window: tl.tuple, at: Place, options: Options, at_edge: tl.constexpr
) -> None:
    beyond: tl.constexpr = options.margin if at_edge else 0
    count: tl.constexpr = options.run + 2 * beyond
    padded = downsample(window, -options.before, tensors.up, options.up_shift, -beyond, count, options.ratio)
    if at_edge:
        # Wherever the run lies against the end, the padding stops `margin` samples past it.
        inside = ()
        for index in tl.static_range(count):
            inside += zero_outside((padded[index],), at.start + index, at.length + 2 * beyond)
        padded = fold_edges(inside, -beyond, at.start, at.length)
    results = ()
    for index in tl.static_range(options.run):
        results += (padded[beyond + index],)
    write(tensors.outputs[0], results, at, options, at_edge)


@triton.jit
def upsample(
    window: tl.tuple,
    first: tl.constexpr,
    taps: tl.tuple,
    shift: tl.constexpr,
    start: tl.constexpr,
    count: tl.constexpr,
    ratio: tl.constexpr,
) -> tl.tuple:
    """Σ_t window[t] taps[n + shift - ratio t], for `count` values of n from `start`. The window begins at `first`."""
    results = ()
    for n in tl.static_range(start, start + count):
        total = tl.zeros(window[0].shape, tl.float32)
        for tap in tl.static_range((n + shift) % ratio, len(taps), ratio):
            total += taps[tap] * window[(n + shift - tap) // ratio - first]
        results += (total,)
    return results


@triton.jit
def downsample(
    window: tl.tuple,
    first: tl.constexpr,
    taps: tl.tuple,
    shift: tl.constexpr,
    start: tl.constexpr,
    count: tl.constexpr,
    ratio: tl.constexpr,
) -> tl.tuple:
    """Σ_k taps[k] window[ratio t + k - shift], for `count` values of t from `start`. Outside the window lie zeros."""
    results = ()
    for t in tl.static_range(start, start + count):
        total = tl.zeros(window[0].shape, tl.float32)
        for tap in tl.static_range(len(taps)):
            if ratio * t + tap - shift >= first and ratio * t + tap - shift < first + len(window):
                total += taps[tap] * window[ratio * t + tap - shift - first]
        results += (total,)
    return results


@triton.jit
def repeat_edges(window: tl.tuple, at: Place, options: Options) -> tl.tuple:
    """Each activated sample that lies outside the signal takes the value of its neighbour on the inside."""
    remaining = (at.length - at.start) * options.ratio
    results = (window[options.before],)
    for index in tl.static_range(options.before + 1, len(window)):
        results += (tl.where(index - options.before < remaining, window[index], results[len(results) - 1]),)
    for back in tl.static_range(1, options.before + 1):
        inside = back <= at.start * options.ratio
        results = (tl.where(inside, window[options.before - back], results[0]),) + results
    return results


@triton.jit
def fold_edges(window: tl.tuple, first: tl.constexpr, start: tl.tensor, length: tl.tensor) -> tl.tuple:
    """The gradient of repeating edges: each sample outside the signal is added to its neighbour on the inside."""
    forwards = (window[0],)
    for index in tl.static_range(1, len(window)):
        if first + index <= 0:
            forwards += (window[index] + tl.where(start + first + index <= 0, forwards[index - 1], 0.0),)
        else:
            forwards += (window[index],)
    results = (forwards[len(window) - 1],)
    for back in tl.static_range(2, len(window) + 1):
        is_last_or_past = start + (first + len(window) - back + 1) >= length
        results = (forwards[len(window) - back] + tl.where(is_last_or_past, results[0], 0.0),) + results
    return results


@triton.jit
def zero_outside(values: tl.tuple, position: tl.tensor, length: tl.tensor) -> tl.tuple:
    results = ()
    for index in tl.static_range(len(values)):
        results += (tl.where((position >= 0) & (position < length), values[index], 0.0),)
    return results


@triton.jit
def line_of(view: View, at: Place) -> tl.tensor:
    return view.data + (at.batch * view.batch + at.channels * view.column)


# A window is loaded and stored as one (samples, lanes, width) block, since Triton's time to compile grows with the
# number of accesses times the square of the kernel's size. Where channels are adjacent, the samples stay in their
# thread. Where samples are, Triton deals them out again, so that a warp's accesses are adjacent too.


@triton.jit
def read(view: View, at: Place, margin: tl.constexpr, options: Options, at_edge: tl.constexpr) -> tl.tuple:
    """The run and its halo. The edges repeat for `margin` samples."""
    offsets = tl.arange(0, options.span)[:, None, None] - options.halo
    times, is_read = at.start + offsets, offsets < options.run + options.halo
    if at_edge:
        is_read &= (times >= -margin) & (times < at.length + margin)
        addresses = line_of(view, at) + tl.minimum(tl.maximum(times, 0), at.length - 1) * view.row
    else:
        addresses = line_of(view, at) + at.start * view.row + offsets * view.row
    addresses, is_read = by_thread(addresses, is_read, options)
    return unstack(tl.load(addresses, is_read, other=0).reshape(options.span, options.lanes, options.width), unstack)


@triton.jit
def write(view: View, window: tl.tuple, at: Place, options: Options, at_edge: tl.constexpr) -> None:
    offsets = tl.arange(0, options.run)[:, None, None]
    addresses = line_of(view, at) + at.start * view.row + offsets * view.row
    addresses, is_written = by_thread(addresses, at.start + offsets < at.rows if at_edge else offsets >= 0, options)
    samples = stack(window, stack)
    if at_edge and options.is_ragged:
        samples = tl.where(at.start + offsets < at.length, samples, 0.0)
    tl.store(addresses, samples.reshape(addresses.shape), is_written)


@triton.jit
def by_thread(addresses: tl.tensor, mask: tl.tensor, options: Options) -> tl.tuple:
    """With no axis adjacent in memory, Triton 3.6 spreads threads over the first. A flat block leaves it no choice."""
    if options.is_time_fastest:
        return addresses, mask
    else:
        size: tl.constexpr = addresses.shape[0] * options.lanes * options.width
        flat, flat_mask = addresses.reshape(size), tl.broadcast_to(mask, addresses.shape).reshape(size)
        if options.width == 2:
            return tl.max_contiguous(tl.multiple_of(flat, 4), 2), tl.max_constancy(flat_mask, 2)
        else:
            return flat, flat_mask


# These two are handed themselves, since Triton 3.4 never finishes hashing a function that calls itself by name.


@triton.jit
def unstack(block: tl.tensor, itself: tl.constexpr) -> tl.tuple:
    if block.shape[0] == 1:
        return (block.reshape(block.shape[1], block.shape[2]).to(tl.float32),)
    else:
        halves = block.reshape(2, block.shape[0] // 2, block.shape[1], block.shape[2]).permute(1, 2, 3, 0).split()
        return itself(halves[0], itself) + itself(halves[1], itself)


@triton.jit
def stack(window: tl.tuple, itself: tl.constexpr) -> tl.tensor:
    if len(window) == 1:
        return window[0].reshape(1, window[0].shape[0], window[0].shape[1])
    else:
        halves = tl.join(itself(window[: len(window) // 2], itself), itself(window[len(window) // 2 :], itself))
        return halves.permute(3, 0, 1, 2).reshape(len(window), window[0].shape[0], window[0].shape[1])
