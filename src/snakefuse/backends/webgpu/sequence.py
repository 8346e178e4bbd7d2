"""The launches of the operators that only an accelerated model runs, so they are only recorded."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from torch import Tensor

from snakefuse.backends.audio import SequenceOperator
from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.backends.webgpu.commands import Commands
from snakefuse.backends.webgpu.launch import Access, Box, Launch, Lengths, Pace, scaled
from snakefuse.backends.webgpu.memory import Array, Scratch, Triple
from snakefuse.geometry import ceil_div
from snakefuse.ir.ops.argmax import Argmax
from snakefuse.ir.ops.attention import Attention, AttentionStep
from snakefuse.ir.ops.lookup import Lookup
from snakefuse.ir.ops.normalise import Normalise
from snakefuse.ir.ops.phase import Phase
from snakefuse.ir.ops.recurrence import GATES, Recurrence
from snakefuse.ir.ops.window import Window

_QUADS, _ROWS = 16, 8  # of a lookup's or a norm's workgroup
_QUERIES = _THREADS = 64
_PHASE_RUN = 256  # rows of one thread


class SequenceKernel(Kernel):
    def __init__(self, operation: SequenceOperator) -> None:
        self._operation = operation

    def record(
        self, commands: Commands, x: Array, operands: Sequence[Array], outputs: Sequence[Array], lengths: Lengths
    ) -> None:
        y, *final = outputs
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
                launches = [*_phase(commands.scratch, x, y, lengths, [*operands, *final])]
            case Recurrence():
                launches = [*_recurrence(op, commands.scratch, x, operands, outputs, lengths)]
            case Window():
                launches = [_window(op, x, operands, y, lengths)]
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
    first_query, state = (op.first_query, op.state_of(operands)) if isinstance(op, AttentionStep) else (0, ())
    given = zip(("frequencies", "slopes", "edges", "cursor"), (*op.split(operands), *state), strict=False)
    settings = {"has_rotary": op.has_rotary, "has_slopes": op.has_slopes, "is_step": bool(state)}

    def read(box: Box) -> Box:
        return box[0], scaled(box[1], _QUERIES, op.before - first_query, op.after + first_query), range(x.shape[2])

    numbers = {"heads": op.heads, "key_heads": op.key_heads, "first_query": first_query, "block": op.block}
    return Launch(
        "attention",
        {"threads": _QUERIES, "width": op.width, **settings},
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


def _window(op: Window, x: Array, operands: Sequence[Array], y: Array, lengths: Lengths) -> Launch:
    (items, rows, columns), (edges, own_edges) = y.shape, (Access.whole(each, 1) for each in operands)

    def read(box: Box) -> Box:
        return box[0], scaled(box[1], _ROWS, op.farthest, op.farthest), scaled(box[2], 4 * _QUADS)

    return Launch(
        "window",
        {"quads": _QUADS, "rows": _ROWS, "mode": op.mode},
        (items, ceil_div(rows, _ROWS), ceil_div(columns, 4 * _QUADS)),
        {
            "columns": columns,
            "last_row": x.shape[1] - 1,
            "offset": op.offset,
            "shift": op.shift,
            "value": float(op.value),
        },
        {"x": Access(x, read), "edges": edges, "own_edges": own_edges},
        [Access(y, lambda box: (box[0], scaled(box[1], _ROWS), scaled(box[2], 4 * _QUADS)))],
        lengths=lengths,
        pace=Pace(_ROWS),
    )


def _phase(scratch: Scratch, x: Array, y: Array, lengths: Lengths, carried: Sequence[Array]) -> Iterator[Launch]:
    (items, rows, columns), stretch = y.shape, _THREADS * _PHASE_RUN
    for number, (old, new) in enumerate(_states(scratch, (items, 3, columns), ceil_div(rows, stretch), carried)):
        first = number * stretch
        yield Launch(
            "phase",
            {"threads": _THREADS, "run": _PHASE_RUN},
            (items, 1, ceil_div(columns, 4)),
            {"columns": columns, "first_row": first, "has_past": int(bool(number or carried))},
            {"x": _rows_of(x, range(first, first + stretch)), "state": Access.whole(old)},
            [_rows_of(y, range(first, first + stretch)), Access.whole(new)],
            lengths=lengths,
        )


def _recurrence(
    op: Recurrence, scratch: Scratch, x: Array, operands: Sequence[Array], outputs: Sequence[Array], lengths: Lengths
) -> Iterator[Launch]:
    """One for each time step, since workgroups cannot wait for one another."""
    (y, *final), split = outputs, len(operands) - op.has_state
    (items, rows, units), operands, carried = y.shape, operands[:split], [*operands[split:], *final]
    quad_step = 1 if units % 4 else 4
    constants = {name: Access.whole(each, quad_step) for name, each in zip(("weight", "bias"), operands, strict=False)}
    for step, (old, new) in enumerate(_states(scratch, (items, 2, units), rows, carried)):
        touched = range(rows) if op.is_reversed else range(step, step + 1)
        yield Launch(
            "recurrence",
            {"threads": _THREADS, "gates": GATES[op.name], "is_reversed": op.is_reversed},
            (items, 1, ceil_div(units, 4)),
            {"units": units, "step": step, "has_past": int(bool(step or carried))},
            {"x": _rows_of(x, touched, quad_step), "state": Access.whole(old, 1), **constants},
            [_rows_of(y, touched), Access.whole(new)],
            lengths=lengths,
        )


def _states(scratch: Scratch, shape: Triple, turns: int, carried: Sequence[Array]) -> Iterator[tuple[Array, Array]]:
    """For each turn, the one to read and the one to write. A launch may not do both to one buffer, so they swap. A
    stream's first and last are `carried`, with their rows side by side."""
    states = [scratch.array(("state", turn % 2), shape) for turn in range(turns + 1)]
    if carried:
        states[0], states[-1] = (each._replace(shape=shape, strides=(each.strides[0], shape[2], 1)) for each in carried)
    return pairwise(states)


def _rows_of(array: Array, rows: range, quad_step: int = 4) -> Access:
    return Access(array, lambda box: (box[0], rows, range(array.shape[2])), quad_step)
