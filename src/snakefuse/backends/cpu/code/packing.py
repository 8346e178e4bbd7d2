"""The driver that packs a weight: each term of each strip is a mix of a few taps, which is summed in float64."""

from typing import Generic

from typing_extensions import NamedTuple

from snakefuse.backends.cpu.code.ir import Function, Type
from snakefuse.backends.cpu.code.levels import magnitude
from snakefuse.backends.cpu.code.panels import Panels, Signal
from snakefuse.backends.cpu.code.stage import Block
from snakefuse.backends.cpu.code.storage import Pointer
from snakefuse.backends.cpu.code.worker import Word, Worker, read_words
from snakefuse.backends.cpu.machine import Machine


class PackingArguments(NamedTuple, Generic[Word]):
    """For each term, `mixed` pairs of a tap and its float64 factor follow it.

    The addresses are the result's, the weight's, and those of `survey`'s peaks and zeros.
    """

    matrices: Word  # items or groups
    channels: Word
    columns: Word
    taps: Word
    width: Word
    terms: Word
    mixed: Word
    block_channels: Word
    run_channels: Word  # whose taps are evenly spaced, and are read as the rows of one tensor
    pitch: Word
    spare: Word
    read: Word  # a stage, whose slot is the channel
    transpose: Word
    mix: Word
    survey: Word  # 0 for the direct path


def packing(machine: Machine) -> Function:
    worker = Worker(machine)
    f, plan = worker.function, PackingArguments(*read_words(worker.call.plan, len(PackingArguments._fields)))
    panels, zero = Panels(worker, plan.transpose, worker.scratch + plan.spare), f.index(0)
    strips, blocks = plan.columns.ceil_div(plan.width), plan.channels.ceil_div(plan.block_channels)
    for unit in worker.units(plan.matrices * strips * blocks, together=blocks):
        strip, first = unit // blocks, unit % blocks * plan.block_channels
        column, count = strip % strips * plan.width, (plan.channels - first).at_most(plan.block_channels)
        columns = (plan.columns - column).at_most(plan.width)
        for channel in f.range(0, count, plan.run_channels):
            rows = (count - channel).at_most(plan.run_channels) * plan.taps
            panel = (worker.scratch + channel * plan.taps * plan.pitch).address
            place = Block(strip // strips, 0, rows, column, columns, panel, plan.pitch, slot=first + channel)
            panels.gather(plan.read, Signal(rows, zero, zero, zero), place)

        with f.when(plan.survey.differs(0)):
            results = [
                (Pointer.to(worker.addresses[each]) + (strip * plan.channels + first)).address for each in (2, 3)
            ]
            f.call(plan.survey, [worker.scratch.address, plan.pitch, plan.taps, count, columns, *results])
        for term in f.range(0, plan.terms):
            pairs = Pointer.to(worker.call.plan, "i64") + (term * plan.mixed * 2 + len(PackingArguments._fields))
            row = (strip * plan.terms + term) * plan.channels + first
            target = Pointer.to(worker.addresses[0]) + row * plan.width
            source = worker.scratch.address, plan.pitch, plan.taps
            f.call(plan.mix, [*source, target.address, plan.width, count, columns, pairs.address, plan.mixed])
    return f


def survey(machine: Machine) -> Function:
    """Each channel's largest magnitude, which is NaN if any is, and its count of zeros. The panel is as for `mix`."""
    f = Function(machine, 7)
    source, pitch, taps, channels, columns, peaks, zeros = f.parameters
    for channel in f.range(0, channels):
        peak, count = f.variable(f.constant(0, Type("i32", f.lanes))), f.variable(f.filled(0))
        for lane in f.range(0, columns, f.lanes):
            is_column = f.first_lanes(columns - lane)
            for row in f.range(channel * taps, (channel + 1) * taps):
                size = magnitude((Pointer.to(source) + (row * pitch + lane)).load(is_column))
                peak.set(peak.get().intrinsic("smax", size))
                count.set(count.get() + (is_column & size.equals(0)).select(1, 0))
        (Pointer.to(peaks, "i32") + channel).store(peak.get().reduce("smax"))
        (Pointer.to(zeros) + channel).store(count.get().total())
    return f


def mix(machine: Machine) -> Function:
    """One term of some channels, from a panel that has a row for each of their taps. Spare columns are zero."""
    f = Function(machine, 9)
    source, pitch, taps, target, width, channels, columns, pairs, mixed = f.parameters
    words = Pointer.to(pairs, "i64")
    for lane in f.range(0, width, f.lanes):
        is_column, is_in_strip = f.first_lanes((columns - lane).at_least(0)), f.first_lanes(width - lane)
        for channel in f.range(0, channels):
            rows = Pointer.to(source) + (channel * taps * pitch + lane)
            total = f.variable(f.constant(0, Type("double", f.lanes)))
            for index in f.range(0, mixed * 2, 2):
                tap = (rows + words[index] * pitch).load().cast("fpext", "double")
                total.set(tap.fma(words[index + 1].cast("bitcast", "double").splat(), total.get()))
            result = is_column.select(total.get().cast("fptrunc", "float"), 0)
            (Pointer.to(target) + (channel * width + lane)).store(result, is_in_strip)
    return f
