"""Small transforms as one kernel each way: the DFT's sums, unrolled in fp32 registers.

Every value is a column with one entry for each thread, and no thread talks to another until the store. `cosines` and
`sines` hold one turn in n_fft steps, and are known at compile time, so their zeros cost nothing.

Triton has no complex type, so a complex number is one integer of twice the width. That also makes it one load.
"""

# Triton has no lists, so a tuple grows by concatenation.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from snakefuse.backends.triton.device.access import View, program_index
from snakefuse.backends.triton.device.spectral import Options, Sizes, divide, read_padded


@triton.jit
def analyse(
    x: View, window: tl.tuple, spectra: tl.tensor, sizes: Sizes, options: Options, cosines: tl.tuple, sines: tl.tuple
) -> None:
    """A thread transforms one frame."""
    n_fft: tl.constexpr = options.n_fft
    bins: tl.constexpr = n_fft // 2 + 1
    thread, item, frame, is_live = locate(sizes, options)
    weights = window_taps(window, options)
    samples = ()
    for n in tl.static_range(n_fft):
        sample = read_padded(x, item, frame * options.hop + n, is_live, sizes.length, options)
        if options.divides:
            sample = divide(sample, envelope_at(weights, frame, n, sizes.frames, options))
        samples += (sample * weights[n],)

    # The cosines see only the frame's even part and the sines its odd part, which halves the sums.
    even, odd = (samples[0],), (samples[0],)
    for n in tl.static_range(1, bins):
        even += (samples[n] if 2 * n == n_fft else samples[n] + samples[n_fft - n],)
        odd += (samples[n_fft - n] - samples[n],)
    results = ()
    for k in tl.static_range(bins):
        real, imaginary = even[0], tl.zeros(thread.shape, tl.float32)
        for n in tl.static_range(1, bins):
            if cosines[k * n % n_fft] != 0:
                real += even[n] * cosines[k * n % n_fft]
            if sines[k * n % n_fft] != 0:
                imaginary += odd[n] * sines[k * n % n_fft]
        gain = options.scale if 2 * k % n_fft == 0 else options.scale * options.mirror_gain
        results += (pack(real * gain, imaginary * gain),)

    columns = tl.arange(0, options.width)[None, :]
    tl.store(spectra + thread * bins + columns, as_block(results, options.width, as_block), is_live & (columns < bins))


@triton.jit
def synthesise(
    x: View, window: tl.tuple, y: tl.tensor, sizes: Sizes, options: Options, cosines: tl.tuple, sines: tl.tuple
) -> None:
    """A thread makes one hop of samples. Its neighbours read the same frames, but each transforms another part."""
    hop: tl.constexpr = options.hop
    _, item, run, is_live = locate(sizes, options)
    last_frame = run + options.start // hop
    weights = window_taps(window, options)
    totals = ()
    for _phase in tl.static_range(hop):
        totals += (tl.zeros(run.shape, tl.float32),)
    for back in tl.static_range(options.overlaps):
        frame = last_frame - back
        is_read = is_live & (frame >= 0) & (frame < sizes.frames)
        real, imaginary = read_spectrum(x.data + item * x.batch + frame * x.row, x.column, is_read, options)
        totals = add_frame(totals, real, imaginary, weights, back * hop, options, cosines, sines)

    results = ()
    for phase in tl.static_range(hop):
        sample = totals[phase] * (options.scale * options.mirror_gain)
        if options.divides:
            sample = divide(sample, envelope_at(weights, last_frame, phase, sizes.frames, options))
        results += (sample,)

    phases = tl.arange(0, options.width)[None, :]
    times = last_frame * hop - options.start + phases
    is_stored = is_live & (phases < hop) & (times >= 0) & (times < sizes.length)
    tl.store(y + item * sizes.length + times, as_block(results, options.width, as_block), is_stored)


@triton.jit
def add_frame(
    totals: tl.tuple,
    real: tl.tuple,
    imaginary: tl.tuple,
    weights: tl.tuple,
    first: tl.constexpr,
    options: Options,
    cosines: tl.tuple,
    sines: tl.tuple,
) -> tl.tuple:
    """Add a frame's windowed samples, from `first` on."""
    n_fft: tl.constexpr = options.n_fft
    results = ()
    for n in tl.static_range(first, first + len(totals)):
        total = totals[n - first]
        if n < n_fft:
            sample = real[0]
            for k in tl.static_range(1, len(real)):
                if cosines[k * n % n_fft] != 0:
                    sample += real[k] * cosines[k * n % n_fft]
                if sines[k * n % n_fft] != 0:
                    sample -= imaginary[k] * sines[k * n % n_fft]
            total += sample * weights[n]
        results += (total,)
    return results


@triton.jit
def locate(sizes: Sizes, options: Options) -> tl.tuple:
    """Each thread's index, its item, its run in that item, and whether it has work."""
    thread = program_index(options.is_wide) * options.height + tl.arange(0, options.height)[:, None]
    return thread, thread // sizes.runs, thread % sizes.runs, thread < sizes.batch * sizes.runs


@triton.jit
def window_taps(window: tl.tuple, options: Options) -> tl.tuple:
    """n_fft scalars."""
    taps = ()
    for n in tl.static_range(options.n_fft):
        if n < options.window_start or n >= options.window_start + options.win_length:
            taps += (0.0,)
        elif len(window) == 0:
            taps += (1.0,)
        else:
            taps += (tl.load(window[0] + (n - options.window_start) * window[1]).to(tl.float32),)
    return taps


@triton.jit
def envelope_at(weights: tl.tuple, frame: tl.tensor, n: tl.constexpr, frames: tl.tensor, options: Options) -> tl.tensor:
    """At sample n of this frame, which may lie past the last."""
    total = tl.zeros(frame.shape, tl.float32)
    for tap in tl.static_range(n % options.hop, options.n_fft, options.hop):
        other = frame + (n - tap) // options.hop
        total += tl.where((other >= 0) & (other < frames), weights[tap] * weights[tap], 0.0)
    return total


@triton.jit
def read_spectrum(first: tl.tensor, stride: tl.tensor, is_read: tl.tensor, options: Options) -> tl.tuple:
    """The real and the imaginary parts, weighted as against a mirrored bin."""
    reals, imaginaries = (), ()
    for k in tl.static_range(options.n_fft // 2 + 1):
        bits = tl.load(first + k * stride, is_read, other=0)
        if bits.dtype == tl.int64:
            real = bits.to(tl.int32).to(tl.float32, bitcast=True)
            imaginary = (bits >> 32).to(tl.int32).to(tl.float32, bitcast=True)
        else:
            real = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
            imaginary = (bits >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        reals += (real * (1 / options.mirror_gain) if 2 * k % options.n_fft == 0 else real,)
        imaginaries += (imaginary,)
    return reals, imaginaries


@triton.jit
def pack(real: tl.tensor, imaginary: tl.tensor) -> tl.tensor:
    low, high = real.to(tl.uint32, bitcast=True), imaginary.to(tl.uint32, bitcast=True)
    return low.to(tl.int64) | (high.to(tl.int64) << 32)


@triton.jit
def as_block(columns: tl.tuple, width: tl.constexpr, itself: tl.constexpr) -> tl.tensor:
    """Triton deals a block out again before it is stored, so that a warp writes adjacent values.

    `width` is a power of two. The columns past those given are repeats, and must be masked.
    """
    if width == 1:
        return columns[0]
    else:
        pairs = ()
        for index in tl.static_range(width // 2):
            pairs += (tl.interleave(columns[index], columns[(index + width // 2) % len(columns)]),)
        return itself(pairs, width // 2, itself)  # Triton 3.4 never finishes hashing a call by name
