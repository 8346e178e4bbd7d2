"""One direction of one LSTM or GRU layer. What the input adds to the gates is an ordinary product, made beforehand.

With torch's order of gates, x the input's share of them, and s = weight @ h the state's share:

    lstm   i, f, g, o = x + s         c = sigmoid(f) c + sigmoid(i) tanh(g)     h = sigmoid(o) tanh(c)
    gru    r, z = sigmoid(x + s)      n = tanh(x[n] + r (s[n] + bias))          h = n + z (h - n)

h and c start at zero, and stay in fp32.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snakefuse.ir.composition import without_autocast, zero_tails
from snakefuse.ir.operator import Operator, Reach, UnstreamableError
from snakefuse.ir.problem import Problem
from snakefuse.ir.types import Type, require

GATES = {"lstm": 4, "gru": 3}
MAX_UNITS = 2048  # a kernel keeps a whole row of the weight in registers


@dataclass(frozen=True)
class Recurrence(Operator):
    """Its inputs are x, the weight, (gates × units, units), and for a GRU the bias of its last gate."""

    name: str  # a key of GATES
    is_reversed: bool = False  # it starts at each item's last row

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, weight, *bias = inputs
        require(self.name in GATES and len(weight.shape) == 2, "it is no LSTM or GRU")
        units = weight.shape[1]
        require(units <= MAX_UNITS, f"it has {units} units, and kernels take {MAX_UNITS}")
        require(x.is_timed and x.channels == weight.shape[0] == GATES[self.name] * units, "x is not its gates")
        require([each.channels for each in bias] == [units] * (self.name == "gru"), "only a GRU has a bias, and one")
        return [x._replace(channels=units)]

    def describe(self, inputs: Sequence[Type]) -> str:
        return f"{self.name} {inputs[1].shape[1]}" + ", reversed" * self.is_reversed

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        return [self.apply(x, operands, None)]

    def compose_ragged(self, x: Tensor, operands: Sequence[Tensor], ends: Tensor, output_ends: Tensor) -> list[Tensor]:
        return [zero_tails(self.apply(x, operands, ends), output_ends)]

    def apply(self, x: Tensor, operands: Sequence[Tensor], ends: Tensor | None) -> Tensor:
        (weight, *bias), (batch, _, rows) = operands, x.shape
        units, transposed = weight.shape[1], weight.T.contiguous()
        h = c = x.new_zeros(batch, units, dtype=torch.float32)
        inputs, results = x.permute(2, 0, 1).float(), x.new_empty(rows, batch, units)
        with without_autocast(x.device):
            for row in reversed(range(rows)) if self.is_reversed else range(rows):
                if self.name == "lstm":
                    gates = torch.addmm(inputs[row], h, transposed)
                    i, f, _, o = gates.sigmoid().chunk(4, 1)
                    c = torch.addcmul(f * c, i, gates[:, 2 * units : 3 * units].tanh())
                    h = o * c.tanh()
                else:
                    ours, theirs = (each.split(2 * units, 1) for each in (h @ transposed, inputs[row]))
                    r, z = (ours[0] + theirs[0]).sigmoid().chunk(2, 1)
                    h = torch.addcmul(theirs[1], r, ours[1] + bias[0].flatten()).tanh().lerp(h, z)
                if self.is_reversed and ends is not None:
                    h, c = (each.masked_fill(ends[:, None] <= row, 0) for each in (h, c))
                results[row] = h
        return results.permute(1, 2, 0)

    def cost(self, problem: Problem) -> int:
        return 2 * math.prod(problem.shape) * problem.x.shape[1]

    def is_heavy(self, inputs: Sequence[Type]) -> bool:
        return True

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        raise UnstreamableError(f"its state sums up the whole {'future' if self.is_reversed else 'past'}")
