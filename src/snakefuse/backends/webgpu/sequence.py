"""The launches of the operators that only an accelerated model runs, so they are only recorded."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from snakefuse.backends.audio import SequenceOperator
from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.backends.webgpu.commands import Commands
from snakefuse.backends.webgpu.launch import Access, Box, Launch, Lengths, Pace, scaled
from snakefuse.backends.webgpu.memory import Array, Scratch, Triple
from snakefuse.geometry import ceil_div
from snakefuse.ir.ops.argmax import Argmax
from snakefuse.ir.ops.attention import Attention
from snakefuse.ir.ops.lookup import Lookup
from snakefuse.ir.ops.normalise import Normalise
from snakefuse.ir.ops.phase import Phase
from snakefuse.ir.ops.recurrence import GATES, Recurrence

_QUADS, _ROWS = 16, 8  # of a lookup's or a norm's workgroup
_QUERIES = _THREADS = 64
_PHASE_RUN = 256  # rows of one thread


class SequenceKernel(Kernel):
    def __init__(self, operation: SequenceOperator) -> None:
        self._operation = operation

    def record(
        self, commands: Commands, x: Array, operands: Sequence[Array], outputs: Sequence[Array], lengths: Lengths
    ) -> None:
        (y,) = outputs
        match op := self._operation:
            case Lookup():
                launches = [_lookup(x, operands, y, lengths)]
            case Argmax():
                launches = [_argmax(x, y, lengths)]
            case Attention():
                launches = [_attention(op, x, operands, y, lengths)]
            case Normalise():
                launches = [_normalise(op, x, operands, y, lengths)]
            case Phase():
                launches = [*_phase(commands.scratch, x, y, lengths)]
            case Recurrence():
                launches = [*_recurrence(op, commands.scratch, x, operands, y, lengths)]
        for launch in launches:
            commands.launch(launch)

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        raise TypeError(f"{self._operation.name} runs only inside a model")


def _lookup(codes: Array, operands: Sequence[Array], y: Array, lengths: Lengths) -> Launch:
    (items, rows, columns), (table, books) = y.shape, operands
    return Launch(
        "lookup",
        {"quads": _QUADS, "rows": _ROWS},
        (items, ceil_div(rows, _ROWS), ceil_div(columns, 4 * _QUADS)),
        {"columns": columns, "book_count": books.shape[1]},
        {
            "x": Access(codes, lambda box: (box[0], scaled(box[1], _ROWS), range(codes.shape[2])), 1),
            "entries": Access.whole(table),
            "books": Access.whole(books),
        },
        [Access(y, lambda box: (box[0], scaled(box[1], _ROWS), scaled(box[2], 4 * _QUADS)))],
        lengths=lengths,
        pace=Pace(_ROWS),
    )


def _attention(op: Attention, x: Array, operands: Sequence[Array], y: Array, lengths: Lengths) -> Launch:
    (items, rows, _), step = y.shape, 1 if op.width % 8 else 4
    given = zip(("frequencies", "slopes"), op.split(operands), strict=True)

    def read(box: Box) -> Box:
        before, after = op.past + op.block - 1 - op.first_query, op.future + op.block - 1 + op.first_query
        return box[0], scaled(box[1], _QUERIES, before, after), range(x.shape[2])

    numbers = {"heads": op.heads, "key_heads": op.key_heads, "first_query": op.first_query, "block": op.block}
    return Launch(
        "attention",
        {"threads": _QUERIES, "width": op.width, "has_rotary": op.has_rotary, "has_slopes": op.has_slopes},
        (items, ceil_div(rows, _QUERIES), op.heads),
        {**numbers, "past": op.past, "future": op.future, "scale": op.scale},
        {"x": Access(x, read, step), **{name: Access.whole(each, 1) for name, each in given if each}},
        [Access(y, lambda box: (box[0], scaled(box[1], _QUERIES), scaled(box[2], op.width)), step)],
        lengths=lengths,
        pace=Pace(_QUERIES),
    )


def _argmax(x: Array, y: Array, lengths: Lengths) -> Launch:
    items, rows, columns = x.shape

    def reach(box: Box) -> Box:
        return box[0], scaled(box[1], _THREADS), range(columns)

    grid, settings = (items, ceil_div(rows, _THREADS), 1), {"threads": _THREADS}
    inputs, outputs = {"x": Access(x, reach)}, [Access(y, reach)]
    return Launch("argmax", settings, grid, {"columns": columns}, inputs, outputs, lengths=lengths, pace=Pace(_THREADS))


def _normalise(op: Normalise, x: Array, operands: Sequence[Array], y: Array, lengths: Lengths) -> Launch:
    (items, rows, columns), (gain, bias) = y.shape, map(Access.whole, operands)

    def reach(box: Box) -> Box:
        return box[0], scaled(box[1], _ROWS), range(columns)

    return Launch(
        "normalise",
        {"threads": _QUADS, "rows": _ROWS, "is_centred": op.is_centred},
        (items, ceil_div(rows, _ROWS), 1),
        {"columns": columns, "eps": float(op.eps)},
        {"x": Access(x, reach), "gain": gain, "bias": bias},
        [Access(y, reach)],
        lengths=lengths,
        pace=Pace(_ROWS),
    )


def _phase(scratch: Scratch, x: Array, y: Array, lengths: Lengths) -> Iterator[Launch]:
    (items, rows, columns), stretch = y.shape, _THREADS * _PHASE_RUN
    for number, first in enumerate(range(0, rows, stretch)):
        old, new = _states(scratch, (items, 3, columns), number)
        yield Launch(
            "phase",
            {"threads": _THREADS, "run": _PHASE_RUN},
            (items, 1, ceil_div(columns, 4)),
            {"columns": columns, "first_row": first},
            {"x": _rows_of(x, range(first, first + stretch)), "state": Access.whole(old)},
            [_rows_of(y, range(first, first + stretch)), Access.whole(new)],
            lengths=lengths,
        )


def _recurrence(
    op: Recurrence, scratch: Scratch, x: Array, operands: Sequence[Array], y: Array, lengths: Lengths
) -> Iterator[Launch]:
    """One for each time step, since workgroups cannot wait for one another."""
    items, rows, units = y.shape
    quad_step = 1 if units % 4 else 4
    constants = {name: Access.whole(each, quad_step) for name, each in zip(("weight", "bias"), operands, strict=False)}
    for step in range(rows):
        old, new = _states(scratch, (items, 2, units), step)
        touched = range(rows) if op.is_reversed else range(step, step + 1)
        yield Launch(
            "recurrence",
            {"threads": _THREADS, "gates": GATES[op.name], "is_reversed": op.is_reversed},
            (items, 1, ceil_div(units, 4)),
            {"units": units, "step": step},
            {"x": _rows_of(x, touched, quad_step), "state": Access.whole(old, 1), **constants},
            [_rows_of(y, touched), Access.whole(new)],
            lengths=lengths,
        )


def _states(scratch: Scratch, shape: Triple, turn: int) -> Iterator[Array]:
    """The one to read and the one to write. A launch may not do both to one buffer, so they swap at each turn."""
    return (scratch.array(("state", each % 2), shape) for each in (turn, turn + 1))


def _rows_of(array: Array, rows: range, quad_step: int = 4) -> Access:
    return Access(array, lambda box: (box[0], rows, range(array.shape[2])), quad_step)
