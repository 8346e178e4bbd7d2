"""The driver of every convolution and product. It is compiled once: all that differs between layers is in its plan.

A unit of work is a band of columns in a block of rows. For a new block, the input is gathered into a panel through the
prologue, and for Winograd spread into one plane for each point. Each strip of the band then takes a list of products,
which Winograd's inverse turns into rows. The few that it would get wrong are computed again, directly. Last, the band
leaves through the epilogue.

Short items, such as the streams of a step, share a block and so each weight that it loads. They lie one below the
other in the panel, and the few rows that straddle two of them are computed and dropped.
"""

from typing import Generic

from typing_extensions import NamedTuple

from snakefuse.backends.cpu.code import repair
from snakefuse.backends.cpu.code.ir import Function, Value
from snakefuse.backends.cpu.code.panels import Panels, Signal
from snakefuse.backends.cpu.code.stage import Block
from snakefuse.backends.cpu.code.storage import Pointer
from snakefuse.backends.cpu.code.transforms import Walk
from snakefuse.backends.cpu.code.worker import Word, Worker, read_words
from snakefuse.backends.cpu.machine import Machine

_MOST_DROPPED = 6  # rows between two items, which cost about what loading the weights again does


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
        blocks, (together, spacing) = (extent + plan.crop).ceil_div(height), self._sharing(extent)
        tasks, gathered = plan.batch.ceil_div(together) * blocks * shape.groups, f.variable(f.index(-1))
        bands = shape.columns.ceil_div(band_columns := self._band_columns(tasks))
        for unit in worker.units(tasks * bands, together=bands):
            task, band = unit // bands, unit % bands
            run, block, group = task // shape.groups // blocks, task // shape.groups % blocks, task % shape.groups
            items = run * together, ((run + 1) * together).at_most(plan.batch)
            top, left = block * height - plan.crop, band * band_columns
            first, stop = top.at_least(0), (top + height).at_most(extent)
            columns, all_tiles = (shape.columns - left).at_most(band_columns), f.variable(f.index(0))

            for item in f.range(*items):
                end, below = worker.length(item, extent).at_most(stop), (item - items[0]) * spacing
                with f.when(end > first):
                    tiles = (end - top).ceil_div(shape.phases * shape.tile_rows * shape.dilation)
                    all_tiles.set(below + tiles)
                    with f.when(gathered.get().differs(task)):
                        self._gather(item, block, group, tiles, below, kept=(first - top, end - top))
            with f.when(all_tiles.get() > 0):
                gathered.set(task)
                for column in f.range(left, left + columns, shape.width):
                    self._strip(items[0], group, column, worker.scratch + shape.band + (column - left), all_tiles.get())
            for item in f.range(*items):
                end, below = worker.length(item, extent).at_least(first).at_most(stop), (item - items[0]) * spacing
                panel = worker.scratch + shape.band + (below * shape.phases + first - top) * shape.band_pitch
                place = Block(item, first, end - first, group * shape.columns + left, columns)
                with f.when(end > first):
                    slot = plan.sums_rows.differs(0).select(block, band)
                    self._panels.emit(
                        plan.epilogue, place._replace(panel=panel.address, pitch=shape.band_pitch, slot=slot)
                    )
                worker.run(plan.zeros, place._replace(row=end, rows=stop - end))
        return f

    def _band_columns(self, tasks: Value) -> Value:
        """Fewer than there is room for, where the threads outnumber the blocks. A sum over the columns keeps its bands,
        since they decide its bits."""
        shape, parts = self._shape, self._worker.call.threads.ceil_div(tasks.at_least(1))
        bands = shape.columns.ceil_div(shape.band_columns).ceil_div(parts) * parts
        narrowed = shape.columns.ceil_div(shape.width * bands) * shape.width
        return self._plan.sums_rows.differs(0).select(narrowed, shape.band_columns)

    def _sharing(self, extent: Value) -> tuple[Value, Value]:
        """How many items a block takes, and the rows from one to the next. With Winograd it takes one, or an item's
        levels would decide how its neighbour is rounded."""
        plan, shape = self._plan, self._shape
        rows = (extent + plan.crop).ceil_div(shape.phases).at_least(1)
        spacing = rows + (shape.span - 1) // shape.stride
        may_share = plan.spread.equals(0) & plan.item_floats.equals(0) & (spacing <= rows + _MOST_DROPPED)
        return may_share.select((shape.block_rows - rows).at_least(0) // spacing + 1, 1), spacing

    def _gather(
        self, item: Value, block: Value, group: Value, tiles: Value, below: Value, kept: tuple[Value, Value]
    ) -> None:
        """To so many rows below the panel's top. `tiles` counts those of one phase of the dilation. `kept` is the range
        of the outputs to be stored."""
        worker, plan, shape = self._worker, self._plan, self._shape
        signal = Signal(worker.input_length(item, plan.input_rows), plan.mode, plan.before, plan.after)
        first = plan.origin + block * shape.block_rows * shape.stride
        rows = (tiles * shape.tile_rows * shape.dilation - 1) * shape.stride + shape.span
        panel, pitch = (worker.scratch + below * shape.stride * shape.pitch).address, shape.pitch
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
