"""The launches of lookup.wgsl and attention.wgsl. Only an accelerated model runs them, so they are only recorded."""

from collections.abc import Sequence

from torch import Tensor

from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.backends.webgpu.commands import Commands
from snakefuse.backends.webgpu.launch import Access, Box, Launch, Lengths, Pace, scaled
from snakefuse.backends.webgpu.memory import Array
from snakefuse.geometry import ceil_div
from snakefuse.ir.ops.attention import Attention
from snakefuse.ir.ops.lookup import Lookup

_QUADS, _ROWS = 16, 8  # of a lookup's workgroup
_QUERIES = 64


class SequenceKernel(Kernel):
    def __init__(self, operation: Lookup | Attention) -> None:
        self._operation = operation

    def record(
        self, commands: Commands, x: Array, operands: Sequence[Array], outputs: Sequence[Array], lengths: Lengths
    ) -> None:
        (y,), op = outputs, self._operation
        commands.launch(
            _lookup(x, operands, y, lengths) if isinstance(op, Lookup) else _attention(op, x, operands, y, lengths)
        )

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
        return box[0], scaled(box[1], _QUERIES, op.past - op.first_query, op.future + op.first_query), range(x.shape[2])

    numbers = {"heads": op.heads, "key_heads": op.key_heads, "first_query": op.first_query}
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
