"""Code lookup and attention, through torch's own CPU kernels for a gather and for flash attention."""

from collections.abc import Sequence

from torch import Tensor

from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.ir.problem import Problem


class ItemByItem(Kernel):
    """The operator's composition, on just the rows that each item has."""

    def __init__(self, problem: Problem) -> None:
        self._operation = problem.operation

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        assert ragged
        (y,), (extent, *lengths) = ragged.outputs, ragged.lengths.tolist()
        for item, (rows, input_rows) in enumerate(zip(lengths, ragged.input_lengths.tolist()[1:], strict=True)):
            y[item, :, :rows] = self._operation.compose(x[item : item + 1, :, :input_rows], operands)[0][0]
            y[item, :, rows:extent] = 0
        return [y]
