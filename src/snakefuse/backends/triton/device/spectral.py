"""What comes before and after a library's FFT: framing and overlap-add. ir/ops/spectral.py has the formulas.

A position counts from the first frame's first sample, and a time from the signal's.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from snakefuse.backends.triton.device.access import View, padded, program_index
from snakefuse.ir.ops.spectral import SMALLEST_ENVELOPE

_SMALLEST_ENVELOPE = tl.constexpr(SMALLEST_ENVELOPE)


class Sizes(NamedTuple):
    batch: tl.tensor
    frames: tl.tensor
    length: tl.tensor  # of the signal
    runs: tl.tensor  # the pieces that one item's work is cut into


class Options(NamedTuple):
    """Known at compile time."""

    n_fft: int
    hop: int
    overlaps: int  # the most frames that share a sample
    window_start: int
    win_length: int
    start: int  # the position of time 0
    reflects: bool
    replicates: bool
    wraps: bool
    divides: bool  # by the envelope
    scale: float
    mirror_gain: float  # the weight of the bins between 0 Hz and the Nyquist frequency
    height: int  # of a program's block
    width: int
    is_wide: bool


@triton.jit
def cut_frames(x: View, window: tl.tuple, frames: tl.tensor, sizes: Sizes, options: Options) -> None:
    """Pad, frame and window x. A block's rows are frames, of any items."""
    pieces: tl.constexpr = (options.n_fft + options.width - 1) // options.width
    index = program_index(options.is_wide)
    rows = index // pieces * options.height + tl.arange(0, options.height)[:, None]
    offsets = index % pieces * options.width + tl.arange(0, options.width)[None, :]
    is_inside = (rows < sizes.batch * sizes.frames) & (offsets < options.n_fft)
    positions = rows % sizes.frames * options.hop + offsets
    samples = read_padded(x, rows // sizes.frames, positions, is_inside, sizes.length, options)
    if options.divides:
        envelope = tl.zeros(samples.shape, tl.float32)
        for back in range(options.overlaps):
            _, offset, is_covered = covering_frame(positions, back, sizes.frames, options)
            weights = read_window(window, offset, options)
            envelope += tl.where(is_covered, weights * weights, 0.0)
        samples = divide(samples, envelope)
    weights = read_window(window, offsets, options) * options.scale
    tl.store(frames + rows * options.n_fft + offsets, samples * weights, is_inside)


@triton.jit
def overlap_add(frames: tl.tensor, window: tl.tuple, y: tl.tensor, sizes: Sizes, options: Options) -> None:
    """Each sample of y gathers from the frames that cover it, so nothing is added in memory."""
    index = program_index(options.is_wide)
    item, times = index // sizes.runs, index % sizes.runs * options.width + tl.arange(0, options.width)
    first_frame = frames + item * sizes.frames * options.n_fft
    total, envelope = tl.zeros(times.shape, tl.float32), tl.zeros(times.shape, tl.float32)
    for back in tl.range(options.overlaps, loop_unroll_factor=4):
        frame, offset, is_covered = covering_frame(times + options.start, back, sizes.frames, options)
        weights = tl.where(is_covered, read_window(window, offset, options), 0.0)
        total += tl.load(first_frame + (frame * options.n_fft + offset), is_covered, other=0) * weights
        envelope += weights * weights
    total *= options.scale
    if options.divides:
        total = divide(total, envelope)
    tl.store(y + item * sizes.length + times, total, times < sizes.length)


@triton.jit
def covering_frame(positions: tl.tensor, back: tl.tensor, frames: tl.tensor, options: Options) -> tl.tuple:
    """The frame `back` before the last one to start by each position, the offset in it, and whether both exist."""
    frame, offset = positions // options.hop - back, positions % options.hop + back * options.hop
    return frame, offset, (frame >= 0) & (frame < frames) & (offset < options.n_fft)


@triton.jit
def read_padded(
    x: View, item: tl.tensor, positions: tl.tensor, is_read: tl.tensor, length: tl.tensor, options: Options
) -> tl.tensor:
    times = padded(positions - options.start, length, options.reflects, options.replicates, options.wraps)
    if not (options.reflects or options.replicates or options.wraps):
        is_read &= (times >= 0) & (times < length)
    return tl.load(x.data + item * x.batch + times * x.row, is_read, other=0).to(tl.float32)


@triton.jit
def read_window(window: tl.tuple, offsets: tl.tensor, options: Options) -> tl.tensor:
    """`window` is its address and its stride, or is empty for a window of ones."""
    taps = offsets - options.window_start
    is_inside = (taps >= 0) & (taps < options.win_length)
    if len(window) == 0:
        return is_inside.to(tl.float32)
    else:
        return tl.load(window[0] + taps * window[1], is_inside, other=0).to(tl.float32)


@triton.jit
def divide(values: tl.tensor, envelope: tl.tensor) -> tl.tensor:
    return values / tl.maximum(envelope, _SMALLEST_ENVELOPE, propagate_nan=tl.PropagateNan.ALL)
