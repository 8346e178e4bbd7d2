"""The driver of pointwise programs and of padding: one stage from tensors to tensors, block by block."""

from typing import Generic

from typing_extensions import NamedTuple

from snakefuse.backends.cpu.code.ir import Function, Index, Value
from snakefuse.backends.cpu.code.panels import Signal
from snakefuse.backends.cpu.code.stage import Block
from snakefuse.backends.cpu.code.worker import Word, Worker, read_words
from snakefuse.backends.cpu.machine import Machine


class ElementwiseArguments(NamedTuple, Generic[Word]):
    batch: Word
    input_rows: Word
    rows: Word
    columns: Word
    block_rows: Word
    block_columns: Word
    left: Word  # rows of padding
    mode: Word
    program: Word
    padding: Word  # the stage that fills where the mode reads nothing
    zeros: Word


def elementwise(machine: Machine) -> Function:
    worker = Worker(machine)
    f, plan = worker.function, ElementwiseArguments(*read_words(worker.call.plan, len(ElementwiseArguments._fields)))
    extent = worker.extent(plan.rows)
    blocks, bands = extent.ceil_div(plan.block_rows), plan.columns.ceil_div(plan.block_columns)
    count = plan.batch * blocks * bands
    # Long runs keep each thread's reads in order, for the processor to foresee.
    for unit in worker.units(count, together=count // (worker.call.threads * 8)):
        item, block, column = unit // bands // blocks, unit // bands % blocks, unit % bands * plan.block_columns
        first = block * plan.block_rows
        stop = (first + plan.block_rows).at_most(extent)
        end = worker.length(item, extent).at_least(first).at_most(stop)
        place = Block(item, first, 0, column, (plan.columns - column).at_most(plan.block_columns), slot=block)

        def copy(row: Value, rows: Index, shift: Index, place: Block = place) -> None:
            worker.run(plan.program, place._replace(row=row + plan.left, rows=rows, shift=-plan.left + shift))

        signal = Signal(worker.input_length(item, plan.input_rows), plan.mode, plan.left, plan.rows - plan.left)
        low, high = (each + plan.left for each in signal.copy(first - plan.left, end - plan.left, copy))
        worker.run(plan.padding, place._replace(rows=low - first))
        worker.run(plan.padding, place._replace(row=high, rows=end - high))
        worker.run(plan.zeros, place._replace(row=end, rows=stop - end))
    return f
