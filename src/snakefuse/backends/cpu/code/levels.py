"""Finds the rows of a block that Winograd would get wrong, from the levels of the input's rows.

A tile mixes all its input rows into each of its outputs, and the rows outside an output's taps cancel only to rounding.
That error is in proportion to their size, and a NaN or an infinity does not cancel at all.

A row's level is its largest |sample| × gain, where a channel's gain is its largest |weight|. Levels are compared by
their bits, as integers, which puts NaN above infinity.
"""

import struct
from typing import Generic

from typing_extensions import NamedTuple

from snakefuse.backends.cpu.code.ir import Function, Type, Value, Variable
from snakefuse.backends.cpu.code.storage import Pointer
from snakefuse.backends.cpu.code.worker import Word, read_words
from snakefuse.backends.cpu.machine import Machine

# With gains of at least the first, no transform or sum overflows for levels up to the second.
LEAST_GAIN, MOST_LEVEL = 2.0**-40, 2.0**64


class Screening(NamedTuple, Generic[Word]):
    """For each phase, a `Window` follows it. Places are in the scratch memory, which starts with the input's panel."""

    channels: Word
    pitch: Word
    phases: Word
    dilation: Word
    span: Word  # the input rows that an output's tile may read, from the output's own row on
    before: Word  # and before it
    ratio: Word  # see Scheme.most_ratio
    levels: Word  # with room for `before` rows on either side
    marks: Word  # whether any row is marked, and then a word for each row


class Window(NamedTuple, Generic[Word]):
    """The input rows that one phase's taps read, `dilation` apart."""

    start: Word
    stop: Word


def screen(machine: Machine) -> Function:
    """Marks the rows with an output that must be computed directly.

    It takes its record, the scratch memory, the gains, the panel's rows, the block's, and the range of the outputs
    that are kept.
    """
    f = Function(machine, 7)
    record, scratch, gains, input_rows, rows, first, stop = f.parameters
    plan = Screening(*read_words(record, len(Screening._fields)))
    levels, marks = (Pointer.to(scratch, "i32") + place for place in (plan.levels, plan.marks))
    lowest, highest = _measure(plan, Pointer.to(scratch), Pointer.to(gains), levels, input_rows)
    ratio = plan.ratio.cast("sitofp", "float")
    marks.store(f.constant(0, Type("i32")))
    # Most blocks are even throughout.
    with f.when(_is_too_loud(highest, lowest, ratio)):
        zeros = f.constant(0, Type("i32", f.lanes))
        # Rows outside the panel are in none of its tiles.
        for row in f.range(0, plan.before, f.lanes):
            (levels + (-row - f.lanes)).store(zeros)
            (levels + (input_rows + row)).store(zeros)
        found, lanes = f.variable(zeros), f.vector(range(f.lanes), "i64")
        for row in f.range(0, rows, f.lanes):
            mixed = _loudest(levels + row, Window(-plan.before, plan.span), plan.dilation)
            marked = f.variable(zeros)
            for phase in f.range(0, plan.phases):
                words = Pointer.to(record, "i64") + (phase * len(Window._fields) + len(Screening._fields))
                read = _loudest(levels + row, Window(*read_words(words.address, len(Window._fields))), plan.dilation)
                outputs = (lanes + row.splat()) * plan.phases.splat() + phase.splat()
                is_kept = (outputs >= first.splat()) & (outputs < stop.splat())
                marked.set(marked.get() | (is_kept & _is_too_loud(mixed, read, ratio.splat())).cast("zext", "i32"))
            (marks + (row + 1)).store(marked.get())
            found.set(found.get() | marked.get())
        marks.store(found.get().reduce("or"))
    return f


def _measure(
    plan: Screening[Value], panel: Pointer, gains: Pointer, levels: Pointer, rows: Value
) -> tuple[Value, Value]:
    """Store each row's level. Return the lowest and the highest."""
    f = rows.function
    zeros = f.constant(0, Type("i32", f.lanes))
    lowest, highest = f.variable(zeros.like(_bits(MOST_LEVEL))), f.variable(zeros)
    whole = plan.channels & -f.lanes
    for first in f.range(0, rows, f.lanes):
        peaks = [f.variable(zeros) for _ in range(f.lanes)]

        def take(channel: Value, mask: Value | None, first: Value = first, peaks: list[Variable] = peaks) -> None:
            gain, samples = (gains + channel).load(mask), (panel + (first * plan.pitch + channel)).opaque()
            for peak in peaks:
                peak.set(peak.get().intrinsic("smax", magnitude(samples.load(mask) * gain)))
                samples = (samples + plan.pitch).opaque()

        for channel in f.range(0, whole, f.lanes):
            take(channel, None)
        with f.when(whole < plan.channels):
            take(whole, f.first_lanes(plan.channels - whole))
        is_row, level = f.first_lanes(rows - first), _largest_of_each([peak.get() for peak in peaks])
        lowest.set(is_row.select(lowest.get().intrinsic("smin", level), lowest.get()))
        highest.set(is_row.select(highest.get().intrinsic("smax", level), highest.get()))
        (levels + first).store(level)
    return lowest.get().reduce("smin"), highest.get().reduce("smax")


def magnitude(value: Value) -> Value:
    """The bits of |value|."""
    return value.cast("bitcast", "i32") & 0x7FFFFFFF


def _largest_of_each(vectors: list[Value]) -> Value:
    """Lane n is the largest of vector n. Each round halves the vectors, and the lanes that are left of each."""
    lanes = len(vectors)
    # Shuffles within 128 bits are the cheap ones, so they come first.
    for unit, span in [(1, 4), (1, 4), *[(4, lanes)] * (lanes.bit_length() - 3)]:
        starts = [
            side + start
            for square in range(0, lanes, span)
            for side in (0, lanes)
            for start in range(square, square + span, 2 * unit)
        ]
        even = [start + lane for start in starts for lane in range(unit)]
        odd = [pick + unit for pick in even]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [left.shuffle(right, even).intrinsic("smax", left.shuffle(right, odd)) for left, right in pairs]
    return vectors[0]


def _loudest(levels: Pointer, window: Window[Value], step: Value) -> Value:
    f = step.function
    peak = f.variable(f.constant(0, Type("i32", f.lanes)))
    for row in f.range(window.start, window.stop, step):
        peak.set(peak.get().intrinsic("smax", (levels + row).load()))
    return peak.get()


def _is_too_loud(level: Value, beside: Value, ratio: Value) -> Value:
    is_uneven = level.cast("bitcast", "float") > beside.cast("bitcast", "float") * ratio
    return is_uneven | (level > _bits(MOST_LEVEL))


def _bits(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")
