"""The padding of a stream's step."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from snakefuse.backends.protocol import Kernel, Ragged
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
