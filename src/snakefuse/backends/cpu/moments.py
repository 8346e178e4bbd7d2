"""Moments, as two passes of the elementwise kernel."""

from collections.abc import Sequence

from torch import Tensor

from snakefuse.backends.cpu.elementwise import Elementwise
from snakefuse.backends.cpu.machine import Machine
from snakefuse.backends.protocol import AudioProblem, Ragged
from snakefuse.reference.moments import SCATTER, TOTAL
from snakefuse.reference.pointwise import Pointwise


class TwoPasses:
    def __init__(self, problem: AudioProblem, machine: Machine) -> None:
        total = problem.outputs[0]
        summed = problem._replace(outputs=(total._replace(shape=total.shape[:2], strides=total.strides[:2]),))
        self._total, self._scatter = (
            Elementwise(Pointwise(program, "moments"), summed._replace(operands=operands), machine)
            for program, operands in ((TOTAL, ()), (SCATTER, (total, *problem.operands)))
        )

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        assert ragged
        total, scatter = ragged.outputs
        self._total.run(x, (), ragged._replace(outputs=[total[..., 0]]))
        self._scatter.run(x, (total, *operands), ragged._replace(outputs=[scatter[..., 0]]))
        return [total, scatter]
