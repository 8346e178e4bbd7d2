"""The operators that only a stream's step has. They read each item's edges, and touch only the rows that count."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.ir.ops.attention import AttentionStep
from snakefuse.ir.ops.window import Window
from snakefuse.ir.problem import Problem


class WindowCopy(Kernel):
    def __init__(self, problem: Problem) -> None:
        assert isinstance(problem.operation, Window)
        self._op = problem.operation

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        assert ragged
        op, (y,), (extent, *lengths) = self._op, ragged.outputs, ragged.lengths.tolist()
        pairs = zip(lengths, *(each[..., 0].tolist() for each in operands), strict=True)
        # Far from a stream's two ends, it is a plain copy.
        if all(
            not rows or ((first, own) == (0, [0, rows]) and end >= op.offset + rows)
            for rows, (first, end), own in pairs
        ):
            y[..., :extent] = x[..., op.offset : op.offset + extent]
        else:
            y[..., :extent] = replace(op, capacity=extent).compose(x, operands)[0]
        return [y]


class RingAttention(Kernel):
    def __init__(self, problem: Problem) -> None:
        assert isinstance(problem.operation, AttentionStep)
        self._op = problem.operation

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        assert ragged
        op, (y,) = self._op, ragged.outputs
        edges, cursors, ring = op.state_of(operands)
        numbers = torch.cat([ragged.lengths[1:, None], edges[..., 0], cursors[..., 0]], 1).int().tolist()
        for item, (rows, first, end, slot, head, size, place_in_block) in enumerate(numbers):
            if rows:
                queries, pairs = x[item].T.tensor_split([op.heads * op.width], 1)
                kept, old = ring[slot].T, max(0, op.before - first)
                parts = [kept[each] for each in _spans(head - old, old, size)]
                seen = torch.cat([*parts, pairs[max(0, first - op.before) : max(0, end - op.before)]])
                spans = _spans(head, rows, size)
                for span, part in zip(
                    spans, pairs[:rows].split([each.stop - each.start for each in spans]), strict=True
                ):
                    kept[span] = part
                skipped = min(rows, max(0, first - op.before))  # queries before the signal's start
                rows = min(rows, end - op.before)
                if skipped < rows:
                    keys, values = op.heads_of(seen[None]).chunk(2, 1)
                    asking = op.heads_of(queries[None, skipped:rows])
                    y[item, :, skipped:rows] = op.in_runs(
                        asking, keys, values, operands, None, old, place_in_block + skipped
                    )[0]
        return [y]


@lru_cache(4096)
def _spans(first: int, count: int, size: int) -> tuple[slice, slice]:
    """So many rows of a ring, up to its end and then from its start."""
    first %= size
    return slice(first, min(first + count, size)), slice(0, max(0, first + count - size))
