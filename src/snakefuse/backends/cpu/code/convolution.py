"""The driver of every convolution and product. It is compiled once: all that differs between layers is in its plan.

A unit of work is a band of columns in a block of rows. For a new block, the input is gathered into a panel through the
prologue, and for Winograd spread into one plane for each point. Each strip of the band then takes a list of products,
which Winograd's inverse turns into rows. The few that it would get wrong are computed again, directly. Last, the band
leaves through the epilogue.
"""

from typing import Generic, NamedTuple

from snakefuse.backends.cpu.code import repair
from snakefuse.backends.cpu.code.ir import Function, Value
from snakefuse.backends.cpu.code.panels import Panels, Signal
from snakefuse.backends.cpu.code.stage import Block
from snakefuse.backends.cpu.code.storage import Pointer
from snakefuse.backends.cpu.code.transforms import Walk
from snakefuse.backends.cpu.code.worker import Word, Worker, read_words
from snakefuse.backends.cpu.machine import Machine


class Product(NamedTuple, Generic[Word]):
    """One call of `multiply`. It takes the next `depth` rows of the strip's weights."""

    source: Word  # in the scratch memory
    target: Word  # from the start of the strip's sums
    depth: Word
    adds: Word


class Geometry(NamedTuple, Generic[Word]):
    """What no length changes. A row here is one step of the input's stride, and gives `phases` rows of the output."""

    groups: Word
    channels: Word  # of one group, as the columns are
    columns: Word
    phases: Word
    stride: Word
    span: Word  # the input rows that one row reads
    block_rows: Word
    width: Word  # of a strip
    band_columns: Word
    strip_floats: Word  # of the packed weight
    is_depthwise: Word
    passes: Word  # one for each phase with Winograd, and otherwise one
    products: Word  # that each pass takes
    tile_rows: Word  # that one Winograd tile gives, `dilation` apart; both are 1 for the direct path
    dilation: Word
    halo_tiles: Word
    # Places in the scratch memory, which starts with the input's panel.
    pitch: Word
    planes: Word
    plane_floats: Word
    sums: Word
    sum_floats: Word
    band: Word
    band_pitch: Word
    spare: Word


class ConvolutionArguments(NamedTuple, Generic[Word]):
    """The geometry follows it, and then the products. The first of the addresses is the weight's."""

    batch: Word
    input_rows: Word
    output_rows: Word
    origin: Word  # the first input row that is read
    crop: Word  # output rows that the first block drops
    mode: Word
    before: Word
    after: Word
    item_floats: Word  # from one item's weight to the next's
    sums_rows: Word  # or else a sum runs over the columns
    prologue: Word
    epilogue: Word
    zeros: Word
    transpose: Word
    multiply: Word
    spread: Word  # 0 for the direct path
    collect: Word
    repair: Word  # its record


def convolution(machine: Machine) -> Function:
    return _Driver(Worker(machine)).write()


class _Driver:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._f = worker, worker.function
        words = read_words(worker.call.plan, len(ConvolutionArguments._fields) + len(Geometry._fields))
        self._plan, self._shape = (
            ConvolutionArguments(*words[: len(ConvolutionArguments._fields)]),
            Geometry(*words[len(ConvolutionArguments._fields) :]),
        )
        self._products = Pointer.to(worker.call.plan, "i64") + len(words)
        self._panels = Panels(worker, self._plan.transpose, worker.scratch + self._shape.spare)
        self._is_winograd = self._plan.spread.differs(0)

    def write(self) -> Function:
        f, worker, plan, shape = self._f, self._worker, self._plan, self._shape
        extent, height = worker.extent(plan.output_rows), shape.block_rows * shape.phases
        blocks, bands = (extent + plan.crop).ceil_div(height), shape.columns.ceil_div(shape.band_columns)
        gathered = f.variable(f.index(-1))
        for unit in worker.units(plan.batch * blocks * shape.groups * bands, together=bands):
            task, band = unit // bands, unit % bands
            item, block, group = task // shape.groups // blocks, task // shape.groups % blocks, task % shape.groups
            top, left = block * height - plan.crop, band * shape.band_columns
            first, stop = top.at_least(0), (top + height).at_most(extent)
            end = worker.length(item, extent).at_least(first).at_most(stop)
            columns = (shape.columns - left).at_most(shape.band_columns)
            place = Block(item, first, end - first, group * shape.columns + left, columns)
            with f.when(end > first):
                tiles = (end - top).ceil_div(shape.phases * shape.tile_rows * shape.dilation)
                with f.when(gathered.get().differs(task)):
                    self._gather(item, block, group, tiles, kept=(first - top, end - top))
                    gathered.set(task)
                for column in f.range(left, left + columns, shape.width):
                    self._strip(item, group, column, worker.scratch + shape.band + (column - left), tiles)
                panel = worker.scratch + shape.band + (first - top) * shape.band_pitch
                slot = plan.sums_rows.differs(0).select(block, band)
                self._panels.emit(plan.epilogue, place._replace(panel=panel.address, pitch=shape.band_pitch, slot=slot))
            worker.run(plan.zeros, place._replace(row=end, rows=stop - end))
        return f

    def _gather(self, item: Value, block: Value, group: Value, tiles: Value, kept: tuple[Value, Value]) -> None:
        """`tiles` counts those of one phase of the dilation. `kept` is the range of the outputs to be stored."""
        worker, plan, shape = self._worker, self._plan, self._shape
        signal = Signal(worker.input_length(item, plan.input_rows), plan.mode, plan.before, plan.after)
        first = plan.origin + block * shape.block_rows * shape.stride
        rows = (tiles * shape.tile_rows * shape.dilation - 1) * shape.stride + shape.span
        panel, pitch = worker.scratch.address, shape.pitch
        place = Block(item, first, rows, group * shape.channels, shape.channels, panel, pitch)
        self._panels.gather(plan.prologue, signal, place)
        with self._f.when(self._is_winograd):
            repair.mark(self._panels, plan.repair, place, tiles * shape.tile_rows * shape.dilation, kept)
            step = shape.dilation * pitch
            source = Walk(panel, shape.tile_rows * step, pitch, step)
            target = Walk((worker.scratch + shape.planes).address, step, pitch, shape.plane_floats)
            self._f.call(plan.spread, [*source, *target, tiles + shape.halo_tiles, shape.dilation, shape.channels])

    def _strip(self, item: Value, group: Value, column: Value, out: Pointer, tiles: Value) -> None:
        f, worker, plan, shape = self._f, self._worker, self._plan, self._shape
        strip = group * shape.columns.ceil_div(shape.width) + column // shape.width
        start = Pointer.to(worker.addresses[0]) + (item * plan.item_floats + strip * shape.strip_floats)
        weights = f.variable(start.address)
        row_pitch = shape.band_pitch * shape.phases
        sums = Pointer.to(self._is_winograd.select((worker.scratch + shape.sums).address, out.address))
        sum_pitch = self._is_winograd.select(shape.width, row_pitch)
        for phase in f.range(0, shape.passes):
            for index in f.range(0, shape.products):
                record = self._products + index * len(Product._fields)
                product = Product(*read_words(record.address, len(Product._fields)))
                source = worker.scratch + product.source + shape.is_depthwise * column
                addresses = source.address, weights.get(), (sums + product.target).address
                f.call(plan.multiply, [*addresses, sum_pitch, tiles * shape.dilation, product.depth, product.adds])
                weights.set((Pointer.to(weights.get()) + product.depth * shape.width).address)
            with f.when(self._is_winograd):
                step = shape.dilation * row_pitch
                planes = Walk(sums.address, shape.dilation * shape.width, shape.width, shape.sum_floats)
                rows = Walk((out + phase * shape.band_pitch).address, shape.tile_rows * step, row_pitch, step)
                f.call(plan.collect, [*planes, *rows, tiles, shape.dilation, shape.width])
        with f.when(self._is_winograd):
            columns, height = (shape.columns - column).at_most(shape.width), tiles * shape.tile_rows * shape.dilation
            strip_rows = repair.Strip(
                group, column, columns, shape.width, height, shape.channels, shape.pitch, out, row_pitch
            )
            repair.redo_marked(self._panels, plan.repair, plan.multiply, strip_rows)
