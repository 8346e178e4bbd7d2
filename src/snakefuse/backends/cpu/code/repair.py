"""The part of the convolution's driver that computes directly the rows which Winograd would get wrong.

They are rare, so no second packed weight is kept for them: the original is gathered into a panel, a piece at a time.
"""

from typing import Generic

from typing_extensions import NamedTuple

from snakefuse.backends.cpu.code.ir import Value
from snakefuse.backends.cpu.code.panels import Panels, Signal
from snakefuse.backends.cpu.code.stage import Block
from snakefuse.backends.cpu.code.storage import Pointer
from snakefuse.backends.cpu.code.worker import Word, read_words

PIECE_CHANNELS = 96


class Repair(NamedTuple, Generic[Word]):
    """A `DirectTap` for each tap follows it."""

    taps: Word
    run_rows: Word  # that `multiply` takes at once
    marks: Word  # see levels.Screening; this and the next are places in the scratch memory
    piece: Word
    read: Word  # a stage over the original weight, whose item is the group and whose slot is the tap
    gains: Word  # their index among the addresses
    screen: Word
    screening: Word  # its record


class DirectTap(NamedTuple, Generic[Word]):
    index: Word  # type: ignore[assignment]  # in the weight
    source: Word  # in the input's panel
    target: Word  # from the start of the strip in the band
    adds: Word  # it is not the first of its phase


class Strip(NamedTuple):
    """One strip of a block: its place in the weight, the input's panel, and where its results lie in the band."""

    group: Value
    column: Value
    columns: Value
    width: Value
    rows: Value
    channels: Value
    pitch: Value  # of the input's panel
    out: Pointer
    out_pitch: Value


def mark(panels: Panels, record: Value, panel: Block, rows: Value, kept: tuple[Value, Value]) -> None:
    """For the block of `rows` whose input is in `panel`. `kept` is the range of its outputs that will be stored."""
    worker, plan = panels.worker, Repair(*read_words(record, len(Repair._fields)))
    gains = Pointer.to(worker.addresses[plan.gains]) + panel.column
    worker.function.call(plan.screen, [plan.screening, worker.scratch.address, gains.address, panel.rows, rows, *kept])


def redo_marked(panels: Panels, record: Value, multiply: Value, strip: Strip) -> None:
    """Overwrite the strip's marked rows, and the others of the register tiles that they lie in."""
    worker, plan = panels.worker, Repair(*read_words(record, len(Repair._fields)))
    f, zero = worker.function, worker.function.index(0)
    marks, piece = Pointer.to(worker.scratch.address, "i32") + plan.marks, (worker.scratch + plan.piece).address
    with f.when(marks[0].differs(0)):
        for channel in f.range(0, strip.channels, PIECE_CHANNELS):
            depth = (strip.channels - channel).at_most(PIECE_CHANNELS)
            for number in f.range(0, plan.taps):
                words = Pointer.to(record, "i64") + (number * len(DirectTap._fields) + len(Repair._fields))
                tap = DirectTap(*read_words(words.address, len(DirectTap._fields)))
                place = Block(strip.group, channel, depth, strip.column, strip.columns, piece, strip.width, tap.index)
                panels.gather(plan.read, Signal(strip.channels, zero, zero, zero), place)
                for first in f.range(0, strip.rows, plan.run_rows):
                    found = f.variable(marks[0].like(0))
                    for row in f.range(first, (first + plan.run_rows).at_most(strip.rows)):
                        found.set(found.get() | marks[row + 1])
                    with f.when(found.get().differs(0)):
                        source = worker.scratch + (tap.source + first * strip.pitch + channel)
                        target = strip.out + (tap.target + first * strip.out_pitch)
                        sizes = strip.out_pitch, plan.run_rows, depth
                        f.call(multiply, [source.address, piece, target.address, *sizes, tap.adds | channel])
