"""The driver that packs a weight: each term of each strip is a mix of a few taps, which is summed in float64."""

from typing import Generic, NamedTuple

from snakefuse.backends.cpu.code.ir import Function, Type, Value
from snakefuse.backends.cpu.code.panels import Panels, Signal
from snakefuse.backends.cpu.code.stage import Block
from snakefuse.backends.cpu.code.storage import Pointer
from snakefuse.backends.cpu.code.worker import Word, Worker, read_words
from snakefuse.backends.cpu.machine import Machine


class Plan(NamedTuple, Generic[Word]):
    """For each term, `mixed` pairs of a tap and its float64 factor follow it. The first address is the result's."""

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


def packing(machine: Machine) -> Function:
    worker = Worker(machine)
    f, plan = worker.function, Plan(*read_words(worker.call.plan, len(Plan._fields)))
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

        for term in f.range(0, plan.terms):
            pairs = Pointer.to(worker.call.plan, "i64") + (term * plan.mixed * 2 + len(Plan._fields))
            target = (
                Pointer.to(worker.addresses[0]) + ((strip * plan.terms + term) * plan.channels + first) * plan.width
            )
            for lane in f.range(0, plan.width, f.lanes):
                is_column, is_in_strip = f.first_lanes((columns - lane).at_least(0)), f.first_lanes(plan.width - lane)
                for channel in f.range(0, count):
                    total = _mix(plan, pairs, worker.scratch + (channel * plan.taps * plan.pitch + lane))
                    (target + (channel * plan.width + lane)).store(is_column.select(total, 0), is_in_strip)
    return f


def _mix(plan: Plan[Value], pairs: Pointer, taps: Pointer) -> Value:
    f = plan.mixed.function
    total = f.variable(f.constant(0, Type("double", f.lanes)))
    for index in f.range(0, plan.mixed * 2, 2):
        tap = (taps + pairs[index] * plan.pitch).load().cast("fpext", "double")
        total.set(tap.fma(pairs[index + 1].cast("bitcast", "double").splat(), total.get()))
    return total.get().cast("fptrunc", "float")
