"""The driver of the anti-aliased activation and of its backward pass, on blocks that stay in the cache.

ir/ops/antialias.py has the formulas. Here a frame is a row of x, and stands for `ratio` upsampled rows. A block is
upsampled with a halo of frames on each side, which is as far as the second filter reads.
"""

from typing import Generic

from typing_extensions import NamedTuple

from snakefuse.backends.cpu.code.ir import Function, Index, Value
from snakefuse.backends.cpu.code.panels import Panels, Signal, clear
from snakefuse.backends.cpu.code.stage import Block
from snakefuse.backends.cpu.code.storage import Pointer
from snakefuse.backends.cpu.code.worker import Word, Worker, read_words
from snakefuse.backends.cpu.machine import Machine
from snakefuse.geometry import PADDING_MODES


class Pass(NamedTuple, Generic[Word]):
    """A resampling filter. For a frame it reads from `before` frames earlier to `after` frames later."""

    code: Word
    taps: Word  # their index among the addresses
    before: Word
    after: Word


class AntialiasArguments(NamedTuple, Generic[Word]):
    """Three passes follow it: x's way up, the way down, and in a backward pass the gradient's way up."""

    batch: Word
    frames: Word
    channels: Word
    ratio: Word
    block_frames: Word
    pitch: Word
    margin: Word  # the frames by which x is padded
    down_margin: Word  # and the most by which the activated signal is
    upsampled: Word  # places in the scratch memory
    gradient: Word
    spare: Word
    spare_slot: Word  # the first of those whose partial sums are thrown away
    writes: Word  # 0 if only sums are wanted
    read: Word  # stages
    read_gradient: Word
    activate: Word
    write: Word
    zeros: Word
    transpose: Word


def antialias(machine: Machine, is_backward: bool) -> Function:
    return _Driver(Worker(machine)).write(is_backward)


class _Driver:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._f = worker, worker.function
        fields, size = len(AntialiasArguments._fields), len(Pass._fields)
        words = read_words(worker.call.plan, fields + 3 * size)
        self._plan = plan = AntialiasArguments(*words[:fields])
        self._up, self._down, self._back = (Pass(*words[at : at + size]) for at in range(fields, len(words), size))
        self._panels = Panels(worker, plan.transpose, worker.scratch + plan.spare)
        self._upsampled = worker.scratch + plan.upsampled

    def write(self, is_backward: bool) -> Function:
        f, worker, plan = self._f, self._worker, self._plan
        extent = worker.extent(plan.frames)
        blocks, bands = extent.ceil_div(plan.block_frames), plan.channels.ceil_div(plan.pitch)
        for unit in worker.units(plan.batch * blocks * bands, together=bands):
            item, block, column = unit // bands // blocks, unit // bands % blocks, unit % bands * plan.pitch
            first, length = block * plan.block_frames, worker.length(item, extent)
            stop = (first + plan.block_frames).at_most(extent)
            end = length.at_least(first).at_most(stop)
            columns = (plan.channels - column).at_most(plan.pitch)
            place = Block(item, first, end - first, column, columns, worker.scratch.address, plan.pitch, block)
            with f.when(end > first):
                (self._backward if is_backward else self._forward)(place, first, end, length)
            worker.run(plan.zeros, place._replace(row=end, rows=stop - end))
        return f

    def _forward(self, place: Block, first: Value, end: Value, length: Value) -> None:
        plan, low, high = self._plan, first - self._down.before, end + self._down.after
        self._upsample(self._up, plan.read, self._padded(length), place, low, high, self._upsampled)
        # From here on, rows count from the panel's first.
        start, stop = (low.at_least(0) - low) * plan.ratio, (high.at_most(length) - low) * plan.ratio
        self._activate(place, low, start, stop)
        self._spread(self._upsampled, start, 0, start)
        self._spread(self._upsampled, stop - 1, stop, (high - low) * plan.ratio)
        self._filter(self._down, self._upsampled, self._worker.scratch, end - first, place)
        self._panels.emit(plan.write, place)

    def _backward(self, place: Block, first: Value, end: Value, length: Value) -> None:
        """The gradient of padding that repeats an edge is added to that edge, at both rates."""
        f, plan, scratch = self._f, self._plan, self._worker.scratch
        top, bottom = first.equals(0).select(-plan.margin, first), end.equals(length).select(end + plan.margin, end)
        low, high = top - self._down.before - plan.down_margin, bottom + self._down.after + plan.down_margin
        gradient, zero = scratch + plan.gradient, f.index(0)
        self._upsample(self._up, plan.read, self._padded(length), place, low, high, self._upsampled)
        self._upsample(self._back, plan.read_gradient, Signal(length, zero, zero, zero), place, low, high, gradient)

        start, own, own_end, stop, rows = (
            (each - low) * plan.ratio for each in (low.at_least(0), first, end, high.at_most(length), high)
        )
        self._fold(gradient, start, 0, start)
        self._fold(gradient, stop - 1, stop, rows)
        self._activate(place, low, own, own_end)
        with f.when(plan.writes.differs(0)):
            halo = place._replace(slot=plan.spare_slot + place.slot)  # its sums are another block's to take
            self._activate(halo, low, start, own)
            self._activate(halo, low, own_end, stop)
            clear(self._upsampled, start * plan.pitch)
            clear(self._upsampled + stop * plan.pitch, (rows - stop) * plan.pitch)
            source = self._upsampled + plan.down_margin * plan.ratio * plan.pitch
            self._filter(self._down, source, scratch, bottom - top, place)
            self._fold(scratch, first - top, 0, first - top)
            self._fold(scratch, end - top - 1, end - top, bottom - top)
            self._panels.emit(plan.write, place._replace(panel=(scratch + (first - top) * plan.pitch).address))

    def _padded(self, length: Value) -> Signal:
        return Signal(length, length.like(PADDING_MODES.index("replicate")), self._plan.margin, self._plan.margin)

    def _upsample(
        self, filter: Pass[Value], stage: Value, signal: Signal, place: Block, low: Value, high: Value, target: Pointer
    ) -> None:
        rows = high - low + filter.before + filter.after
        self._panels.gather(stage, signal, place._replace(row=low - filter.before, rows=rows))
        self._filter(filter, self._worker.scratch, target, high - low, place)

    def _filter(self, filter: Pass[Value], source: Pointer, target: Pointer, frames: Value, place: Block) -> None:
        taps = self._worker.addresses[filter.taps]
        self._f.call(filter.code, [source.address, target.address, taps, frames, place.columns])

    def _activate(self, place: Block, low: Value, start: Value, stop: Value) -> None:
        panel = (self._upsampled + start * self._plan.pitch).address
        rows = place._replace(row=low * self._plan.ratio + start, rows=stop - start, panel=panel)
        self._worker.run(self._plan.activate, rows)

    def _spread(self, panel: Pointer, edge: Value, start: Index, stop: Value) -> None:
        """Copy a row into others."""
        f, pitch = self._f, self._plan.pitch
        for row in f.range(start, stop):
            for column in f.range(0, pitch, f.lanes):
                (panel + row * pitch + column).store((panel + edge * pitch + column).load())

    def _fold(self, panel: Pointer, edge: Value, start: Index, stop: Value) -> None:
        """Add others to a row."""
        f, pitch = self._f, self._plan.pitch
        for row in f.range(start, stop):
            for column in f.range(0, pitch, f.lanes):
                total = panel + edge * pitch + column
                total.store(total.load() + (panel + row * pitch + column).load())
