"""Norms, lookups and a stream's attention, bound to the driver in code/rows.py."""

from collections.abc import Sequence

from torch import Tensor

from snakefuse.backends.cpu.code import attention
from snakefuse.backends.cpu.code.rows import RowsArguments, look_up, normalise, row_by_row
from snakefuse.backends.cpu.compiler import address_of
from snakefuse.backends.cpu.launch import Launcher, Record, addresses_of
from snakefuse.backends.cpu.machine import Machine
from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.geometry import round_up
from snakefuse.ir.ops.attention import AttentionStep
from snakefuse.ir.ops.lookup import Lookup
from snakefuse.ir.ops.normalise import Normalise
from snakefuse.ir.problem import Problem


class RowByRow(Kernel):
    def __init__(self, op: Normalise | Lookup | AttentionStep, problem: Problem, machine: Machine) -> None:
        (batch, channels, rows), (y,), scratch = problem.shape, problem.outputs, 0
        if isinstance(op, Normalise):
            function = address_of(normalise, machine, channels, op.eps, op.is_centred, y.dtype)
        elif isinstance(op, Lookup):
            function = address_of(look_up, machine, channels, problem.operands[1].shape[1], y.dtype)
            scratch = round_up(channels, 16)
        else:
            function, scratch = address_of(attention.attend, machine, op, y.dtype), attention.scratch_floats(op)
        strides = [each.broadcast_strides(3) for each in (problem.x, *problem.operands, y)]
        assert all(channel <= 1 for _, channel, _ in strides)
        plan = Record([*RowsArguments(batch, rows, function), *(it for each in strides for it in each[::2])])
        self._launch = Launcher(address_of(row_by_row, machine), plan, scratch, batch * rows, 16 * op.cost(problem))

    @property
    def tiling(self) -> str:
        return "one row"

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        assert ragged
        self._launch(addresses_of(x, *operands, *ragged.outputs), (ragged.lengths, ragged.input_lengths))
        return [*ragged.outputs]
