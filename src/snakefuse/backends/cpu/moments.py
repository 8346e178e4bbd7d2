"""Moments, as two passes of the elementwise kernel."""

from collections.abc import Sequence

from torch import Tensor

from snakefuse.backends.cpu.elementwise import Elementwise
from snakefuse.backends.cpu.machine import Machine
from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.ir.ops.moments import SQUARED_DEVIATIONS, TOTAL
from snakefuse.ir.ops.pointwise import Pointwise
from snakefuse.ir.problem import Problem


class TwoPasses(Kernel):
    def __init__(self, problem: Problem, machine: Machine) -> None:
        total = problem.outputs[0]
        summed = problem._replace(outputs=(total._replace(shape=total.shape[:2], strides=total.strides[:2]),))
        self._total, self._deviations = (
            Elementwise(Pointwise(program, "moments"), summed._replace(operands=operands), machine)
            for program, operands in ((TOTAL, ()), (SQUARED_DEVIATIONS, (total, *problem.operands)))
        )

    @property
    def tiling(self) -> str:
        return self._total.tiling

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        assert ragged
        total, deviations = ragged.outputs
        self._total.run(x, (), ragged._replace(outputs=[total[..., 0]]))
        self._deviations.run(x, (total, *operands), ragged._replace(outputs=[deviations[..., 0]]))
        return [total, deviations]
