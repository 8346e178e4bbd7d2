"""The operators that only an accelerated model has, through torch's own CPU kernels, such as flash attention."""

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


class AllItems(ItemByItem):
    """Up to the longest. A recurrence is bound by reading its weight, which then serves every item."""

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        assert ragged
        (y,), extent, ends = ragged.outputs, int(ragged.lengths[0]), ragged.lengths[1:]
        y[..., :extent] = self._operation.compose_ragged(x[..., :extent], operands, ends, ends)[0]
        return [y]
