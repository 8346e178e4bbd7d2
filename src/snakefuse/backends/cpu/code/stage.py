"""A program over a block of rows and columns. Any tensor that it reads or writes may be a panel.

Vectors lie *along* a row, and the loops also go *across* rows. A turned stage exchanges the two axes, for tensors
whose time steps are adjacent; its panels are then turned too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import torch

from snakefuse.backends.cpu.code.ir import Function, Index, Value
from snakefuse.backends.cpu.code.numbers import PRIMITIVES
from snakefuse.backends.cpu.code.storage import ELEMENTS, Pointer, narrow, rounded, widen
from snakefuse.backends.cpu.machine import Machine
from snakefuse.expr.program import Node, Output

# A stage's record is its code's address, whether it is turned, these for each tensor, and then its constants.
# The place is an index among the call's addresses, or for a panel an offset. The others are strides.
HEADER_WORDS = 2
TENSOR_WORDS = ("place", "item", "row", "column", "slot")

_BAND_ROWS = 16  # that share the values which depend on the column alone


class Access(NamedTuple):
    """All that the code knows of a tensor. A panel holds fp32, which is rounded to `dtype` on the way in."""

    dtype: torch.dtype
    along: Literal["broadcast", "adjacent", "strided"] = "adjacent"
    varies_across: bool = True
    is_panel: bool = False


class Form(NamedTuple):
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]
    sources: tuple[Access, ...]  # the input, then the operands
    targets: tuple[Access, ...]
    is_turned: bool
    sums_along: bool  # or else across; sums are added to what their target holds


class Block(NamedTuple):
    """Where a stage is to work. A panel starts at the block's first row and column."""

    item: Index
    row: Index
    rows: Index
    column: Index
    columns: Index
    panel: Index = 0
    pitch: Index = 0
    slot: Index = 0  # of partial sums
    shift: Index = 0  # from the block's rows to those of the tensors that it reads


def stage(machine: Machine, form: Form) -> Function:
    f = Function(machine, 2 + len(Block._fields))
    _Writer(f, form).write()
    return f


def run_stage(record: Value, addresses: Pointer, block: Block) -> None:
    record.function.call(Pointer.to(record, "i64")[0], [record, addresses.address, *block])


def is_turned(record: Value) -> Value:
    return Pointer.to(record, "i64")[1].differs(0)


class _Tensor(NamedTuple):
    access: Access
    start: Pointer
    across: Value
    along: Value

    def at(self, across: Index, along: Index) -> Pointer:
        offset = self.along * along if self.access.along == "strided" else along
        row = self.start + self.across * across if self.access.varies_across else self.start
        return row if self.access.along == "broadcast" else row + offset

    def lanes_at(self, across: Index, along: Index) -> Pointer:
        pointer, f = self.at(across, along), self.along.function
        if self.access.along == "strided":
            return pointer + self.along.splat() * f.vector(range(f.lanes), "i64")
        return pointer

    def read(self, across: Index, along: Index, mask: Value | None) -> Value:
        if self.access.along == "broadcast":
            return widen(self.at(across, along)[0], self.access.dtype).splat()
        return widen(self.lanes_at(across, along).load(mask), self.access.dtype)

    def write(self, value: Value, across: Index, along: Index, mask: Value | None) -> None:
        convert = rounded if self.access.is_panel else narrow
        self.lanes_at(across, along).store(convert(value, self.access.dtype), mask)


class _Writer:
    def __init__(self, f: Function, form: Form) -> None:
        self._f, self._form = f, form
        record, addresses = (Pointer.to(each, "i64") for each in f.parameters[:2])
        block = Block(*f.parameters[2:])
        extents = f.index(block.rows), f.index(block.columns)
        self._height, self._width = extents[::-1] if form.is_turned else extents

        tensors = []
        for number, access in enumerate(form.sources + form.targets):
            words = record + (HEADER_WORDS + number * len(TENSOR_WORDS))
            place, item, row, column, slot = (words[index] for index in range(len(TENSOR_WORDS)))
            if access.is_panel:
                start = Pointer.to(f.index(block.panel)) + place
                tensors.append(_Tensor(access, start, f.index(block.pitch), f.index(1)))
                continue
            first_row = f.index(block.row) + (block.shift if number < len(form.sources) else 0)
            start = Pointer.to(addresses[place], ELEMENTS[access.dtype])
            start += item * block.item + row * first_row + column * block.column + slot * block.slot
            tensors.append(_Tensor(access, start, *((column, row) if form.is_turned else (row, column))))
        self._sources, targets = tensors[: len(form.sources)], tensors[len(form.sources) :]
        pairs = list(zip(form.outputs, targets, strict=True))
        self._stores = [(output.node, target) for output, target in pairs if not output.is_sum]
        self._sums = [(output.node, target) for output, target in pairs if output.is_sum]
        self._constants = record + (HEADER_WORDS + len(tensors) * len(TENSOR_WORDS))
        # The innermost loop is the one that sums, or else the one that leaves the parameters unchanged.
        has_parameters = any(each.along != "broadcast" and not each.varies_across for each in form.sources)
        self._goes_down_columns = not form.sums_along if self._sums else has_parameters
        # The processor foresees only long runs: not a walk down columns, or the narrow block beside a panel.
        is_foreseen = not self._goes_down_columns and not any(each.access.is_panel for each in tensors)
        streams = [each for each in (*self._sources, *(target for _, target in self._stores)) if _streams(each.access)]
        self._prefetched = [] if is_foreseen else streams

    def write(self) -> None:
        known = self._evaluate({}, lambda access: access.along == "broadcast" and not access.varies_across, 0, 0)
        if self._goes_down_columns:
            for band in self._f.range(0, self._height, _BAND_ROWS):
                self._for_vectors(partial(self._down_column, known, band))
        else:
            for across in self._f.range(0, self._height):
                self._along_row(known, across)

    def _along_row(self, known: dict[int, Value], across: Value) -> None:
        of_row = self._evaluate(known, lambda access: access.along == "broadcast", across, 0)
        totals = [self._f.variable(self._f.filled(0)) for _ in self._sums]

        def step(along: Value, mask: Value | None) -> None:
            for total, term in zip(totals, self._element(of_row, across, along, mask, rows_ahead=4), strict=True):
                total.set(total.get() + (term if mask is None else mask.select(term, 0)))

        self._for_vectors(step)
        for total, (_, target) in zip(totals, self._sums, strict=True):
            place = target.at(across, 0)
            place.store(place[0] + total.get().total())

    def _down_column(self, known: dict[int, Value], band: Value, along: Value, mask: Value | None) -> None:
        of_column = self._evaluate(known, lambda access: not access.varies_across, 0, along, mask)
        totals = [self._f.variable(self._f.filled(0)) for _ in self._sums]
        for across in self._f.range(band, (band + _BAND_ROWS).at_most(self._height)):
            terms = self._element(of_column, across, along, mask, rows_ahead=_BAND_ROWS)
            for total, term in zip(totals, terms, strict=True):
                total.set(total.get() + term)
        for total, (_, target) in zip(totals, self._sums, strict=True):
            target.write(target.read(0, along, mask) + total.get(), 0, along, mask)

    def _for_vectors(self, step: Callable[[Value, Value | None], None]) -> None:
        f = self._f
        whole = self._width & -f.lanes
        for along in f.range(0, whole, f.lanes):
            step(along, None)
        with f.when(whole < self._width):
            step(whole, f.first_lanes(self._width - whole))

    def _element(
        self, known: dict[int, Value], across: Value, along: Value, mask: Value | None, rows_ahead: int
    ) -> Sequence[Value]:
        """Store one vector of each output, and return the sums' terms."""
        for tensor in self._prefetched:
            tensor.at(across + rows_ahead, along).prefetch()
        values = self._evaluate(known, lambda access: True, across, along, mask)
        for node, target in self._stores:
            target.write(values[node], across, along, mask)
        return [values[node] for node, _ in self._sums]

    def _evaluate(
        self,
        known: dict[int, Value],
        can_read: Callable[[Access], bool],
        across: Index,
        along: Index,
        mask: Value | None = None,
    ) -> dict[int, Value]:
        """What is known, and every node that follows from it and from the tensors that can be read here."""
        values = dict(known)
        for index, node in enumerate(self._form.nodes):
            if index in values:
                continue
            if node.op == "const":
                values[index] = widen(self._constants[node.slot].cast("bitcast", "double"), torch.float64).splat()
            elif not node.args:
                source = self._sources[0 if node.op == "input" else 1 + node.slot]
                if can_read(source.access):
                    values[index] = source.read(across, along, mask)
            elif all(arg in values for arg in node.args):
                values[index] = PRIMITIVES[node.op](*(values[arg] for arg in node.args))
        return values


def _streams(access: Access) -> bool:
    return access.along == "adjacent" and access.varies_across and not access.is_panel
