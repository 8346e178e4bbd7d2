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
        """Each step is a few calls on small tensors, so all their memory and views are made beforehand."""
        (weight, *bias), (batch, _, rows) = operands, x.shape
        units, transposed = weight.shape[1], weight.T.contiguous()
        results, gates = weight.new_empty(rows, batch, units), weight.new_empty(batch, len(weight))
        (h, c, spare), parts = weight.new_zeros(3, batch, units), gates.split(units, 1)
        steps = list(enumerate(zip(x.permute(2, 0, 1).float(), results, strict=True)))
        with without_autocast(x.device):
            for row, (given, result) in reversed(steps) if self.is_reversed else steps:
                if self.name == "lstm":
                    torch.addmm(given, h, transposed, out=gates)
                    torch.tanh(parts[2], out=spare)
                    gates.sigmoid_()
                    c.mul_(parts[1]).addcmul_(parts[0], spare)
                    h = torch.mul(parts[3], torch.tanh(c, out=spare), out=result)
                else:
                    torch.mm(h, transposed, out=gates)
                    gates[:, : 2 * units].add_(given[:, : 2 * units]).sigmoid_()
                    torch.addcmul(given[:, 2 * units :], parts[0], parts[2].add_(bias[0].flatten()), out=spare)
                    h = torch.lerp(spare.tanh_(), h, parts[1], out=result)
                for each in (h, c) if self.is_reversed and ends is not None else ():
                    each.masked_fill_(ends[:, None] <= row, 0)  # type: ignore[index]
        return results.permute(1, 2, 0).to(x.dtype)

    def cost(self, problem: Problem) -> int:
        return 2 * math.prod(problem.shape) * problem.x.shape[1]

    def is_heavy(self, inputs: Sequence[Type]) -> bool:
        return True

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        raise UnstreamableError(f"its state sums up the whole {'future' if self.is_reversed else 'past'}")
