"""Pointwise programs, sums over the rows, and padding: the launches of elementwise.wgsl."""

from collections.abc import Sequence
from dataclasses import replace

from snakefuse.backends.webgpu.commands import Commands
from snakefuse.backends.webgpu.launch import COPY, Access, Box, Launch, Lengths, Pace, scaled
from snakefuse.backends.webgpu.memory import Array
from snakefuse.expr.program import Output, Program
from snakefuse.geometry import ceil_div
from snakefuse.ir.ops.pad import Pad

_THREADS, _WIDEST = 128, 32
_ROWS_PER_THREAD, _TERMS_PER_THREAD = 4, 16
_SUM = replace(COPY, outputs=(Output(0, is_sum=True),))


def record_program(
    commands: Commands,
    program: Program,
    x: Array,
    operands: Sequence[Array],
    outputs: Sequence[Array],
    lengths: Lengths | None = None,
    pad: Pad | None = None,
    depth: int = 0,
) -> None:
    """x has the shape that the program runs over, and a sum has one row. `pad` applies to the program's result."""
    (items, input_rows, columns), sums = x.shape, sums_of(program)
    rows = outputs[0].shape[1] if pad else input_rows
    if pad and pad.mode == "circular" and not lengths:
        # As three copies, or a workgroup at a seam would need both ends of x in one binding.
        for shift in (-input_rows, 0, input_rows):
            first, end = max(0, pad.left + shift), min(rows, pad.left + shift + input_rows)
            if first < end:
                source, *rest = (each.rows(first - pad.left - shift, end - first) for each in (x, *operands))
                record_program(commands, program, source, rest, [outputs[0].rows(first, end - first)])
        return

    column_blocks = ceil_div(columns, 4 * _WIDEST)
    quads, run = ceil_div(columns, 4 * column_blocks), _TERMS_PER_THREAD if sums else _ROWS_PER_THREAD
    block_rows = _THREADS // quads * run
    row_blocks = ceil_div(rows, block_rows)

    def written(box: Box) -> Box:
        return box[0], scaled(box[1], block_rows), scaled(box[2], 4 * quads)

    def summed(box: Box) -> Box:
        return box[0], box[1], written(box)[2]

    def read(box: Box) -> Box:
        items, targets, columns = written(box)
        return items, _sources(pad, targets, input_rows, bool(lengths)) if pad else targets, columns

    partials = {
        index: commands.scratch.array(("partial sums", depth, index), (items, row_blocks, columns))
        for index in (sums if row_blocks > 1 else ())
    }
    numbers = {"rows": rows, "input_rows": input_rows, "columns": columns, "quads": quads, "run": run}
    commands.launch(
        Launch(
            "elementwise",
            {"threads": _THREADS, "sums": sums, "mode": pad and pad.mode},
            (items, row_blocks, column_blocks),
            numbers | {"left": pad.left if pad else 0, "fill": float(pad.value if pad else 0)},
            {"x": Access(x, read)},
            [Access(partials.get(at, each), summed if at in sums else written) for at, each in enumerate(outputs)],
            program,
            [Access(each, read) for each in operands],
            lengths,
            pace=None if sums else Pace(block_rows),
        )
    )
    for index, terms in partials.items():
        record_sum(commands, terms, outputs[index], depth + 1)


def record_sum(commands: Commands, terms: Array, total: Array, depth: int = 0) -> None:
    record_program(commands, _SUM, terms, (), [total], depth=depth)


def sums_of(program: Program) -> tuple[int, ...]:
    return tuple(index for index, output in enumerate(program.outputs) if output.is_sum)


def _sources(pad: Pad, targets: range, rows: int, is_ragged: bool) -> range:
    """The rows of x that these rows of the result may copy."""
    first, last = targets.start - pad.left, targets.stop - 1 - pad.left
    end = max(0, first - pad.right) if is_ragged else rows - 1  # the earliest at which an item that gets here ends
    if pad.mode == "reflect":
        return range(min(first, 2 * end - last), max(last, -first) + 1)
    if pad.mode == "circular":
        return range(rows)
    return range(min(first, end), last + 1)
