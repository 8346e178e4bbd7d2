"""Between tensors and panels: padding as index arithmetic, and transposing for the stages that are turned."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from snakefuse.backends.cpu.code.ir import FLOAT, Function, Index, Value
from snakefuse.backends.cpu.code.stage import Block, is_turned
from snakefuse.backends.cpu.code.storage import Pointer
from snakefuse.backends.cpu.code.worker import Worker
from snakefuse.backends.cpu.machine import Machine
from snakefuse.geometry import PADDING_MODES

_TURNED_COLUMNS = 32  # at a time, so that they are still in the cache when they are transposed


def spare_floats(rows: int) -> int:
    """What `Panels` needs to turn this many rows."""
    return _TURNED_COLUMNS * (rows + 32)


class Signal(NamedTuple):
    """An item's rows. The mode pads it by `before` and `after`, and what lies beyond is the caller's to fill."""

    length: Value
    mode: Value  # an index of PADDING_MODES
    before: Value
    after: Value

    def copy(self, first: Value, stop: Value, copy: Callable[[Value, Index, Index], None]) -> tuple[Value, Value]:
        """Call `copy(row, rows, shift to the source's)` for the rows from `first` to `stop`. Return the part done."""
        f, length = first.function, self.length
        pads = self.mode.differs(PADDING_MODES.index("zeros")) & (length > 0)
        low, high = (each.at_least(first).at_most(stop) for each in (-self.before, length + self.after))
        start, end = (each.at_least(first).at_most(stop) for each in (f.index(0), length))
        low, high = pads.select(low.at_most(start), start), pads.select(high.at_least(end), end)
        copy(start, end - start, 0)
        for edge in f.range(low, high - (end - start)):
            row = (edge < start).select(edge, edge + end - start)
            copy(row, 1, self._source_of(row) - row)
        return low, high

    def _source_of(self, row: Value) -> Value:
        last = self.length - 1
        row = self.mode.equals(PADDING_MODES.index("reflect")).select(last - abs(last - abs(row)), row)
        wrapped = (row % self.length + self.length) % self.length
        return self.mode.equals(PADDING_MODES.index("circular")).select(wrapped, row).at_most(last).at_least(0)


class Panels(NamedTuple):
    """Panels must have room for their rows and their columns to be rounded up to whole vectors, or a pitch of 1."""

    worker: Worker
    transpose: Value
    spare: Pointer

    def gather(self, stage: Value, signal: Signal, block: Block) -> None:
        """Fill the block's panel through `stage`. Its rows may lie outside the signal, where the padding is."""
        f = self.worker.function
        first, stop = f.index(block.row), f.index(block.row) + block.rows
        low, high = f.variable(first), f.variable(first)
        for piece, panel, is_spare in self._pieces(stage, block):

            def copy(row: Value, rows: Index, shift: Index, piece: Block = piece) -> None:
                offset = (row - first) * is_turned(stage).select(first.like(1), piece.pitch)
                start = Pointer.to(f.index(piece.panel)) + offset
                self.worker.run(stage, piece._replace(row=row, rows=rows, panel=start.address, shift=shift))

            for bound, value in zip((low, high), signal.copy(first, stop, copy), strict=True):
                bound.set(value)
            with f.when(is_spare):
                f.call(self.transpose, [piece.panel, piece.pitch, panel, block.pitch, piece.columns, block.rows])
        start = Pointer.to(f.index(block.panel))
        clear(start, (low.get() - first) * block.pitch)
        clear(start + (high.get() - first) * block.pitch, (stop - high.get()) * block.pitch)

    def emit(self, stage: Value, block: Block) -> None:
        """Take the block's panel through `stage`."""
        f = self.worker.function
        for piece, panel, is_spare in self._pieces(stage, block):
            with f.when(is_spare):
                f.call(self.transpose, [panel, block.pitch, piece.panel, piece.pitch, block.rows, piece.columns])
            self.worker.run(stage, piece)

    def _pieces(self, stage: Value, block: Block) -> Iterator[tuple[Block, Value, Value]]:
        """A loop over what the stage is given, with the address in the true panel, and whether the two differ."""
        f = self.worker.function
        columns = f.index(block.columns)
        is_spare = is_turned(stage) & (f.index(block.pitch) > 1)
        step = is_spare.select(_TURNED_COLUMNS, columns)
        pitch = is_spare.select((f.index(block.rows) + 15) & -16 | 16, block.pitch)  # an odd number of cache lines
        for offset in f.range(0, columns, step):
            panel = (Pointer.to(f.index(block.panel)) + offset).address
            piece = block._replace(column=offset + block.column, columns=(columns - offset).at_most(step))
            yield piece._replace(panel=is_spare.select(self.spare.address, panel), pitch=pitch), panel, is_spare


def clear(start: Pointer, floats: Value) -> None:
    f = floats.function
    whole = floats & -f.lanes
    for offset in f.range(0, whole, f.lanes):
        (start + offset).store(f.filled(0))
    for offset in f.range(whole.at_least(0), floats):
        (start + offset).store(f.constant(0, FLOAT))


def transpose(machine: Machine) -> Function:
    """In whole squares of a vector's width. The rows and columns are the source's."""
    f = Function(machine, 6)
    source, source_pitch, target, target_pitch, rows, columns = f.parameters
    for row in f.range(0, rows, f.lanes):
        for column in f.range(0, columns, f.lanes):
            reads = (Pointer.to(source) + (row * source_pitch + column)).opaque()
            writes = (Pointer.to(target) + (column * target_pitch + row)).opaque()
            square = [(reads + source_pitch * each).load() for each in range(f.lanes)]
            # Shuffles within 128 bits are the cheap ones, so squares of four are turned first, and then moved whole.
            for first in range(0, f.lanes, 4):
                square[first : first + 4] = _transposed(square[first : first + 4], unit=1)
            for first in range(4):
                square[first::4] = _transposed(square[first::4], unit=4)
            for each, vector in enumerate(square):
                (writes + target_pitch * each).store(vector)
    return f


def _transposed(rows: list[Value], unit: int) -> list[Value]:
    """The rows hold squares side by side, whose entries are `unit` lanes wide. Each square is transposed."""
    lanes, half, span = rows[0].type.lanes, len(rows) // 2, len(rows) * unit
    starts = [square + entry * unit for square in range(0, lanes, span) for entry in range(half)]
    low = [start + side + lane for start in starts for side in (0, lanes) for lane in range(unit)]
    zips = low, [pick + span // 2 for pick in low]
    for _ in range(half.bit_length()):
        rows = [rows[each].shuffle(rows[each + half], picks) for each in range(half) for picks in zips]
    return rows
