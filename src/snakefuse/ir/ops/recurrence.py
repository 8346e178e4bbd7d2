"""One direction of one LSTM or GRU layer. What the input adds to the gates is an ordinary product, made beforehand.

With torch's order of gates, x the input's share of them, and s = weight @ h the state's share:

    lstm   i, f, g, o = x + s         c = sigmoid(f) c + sigmoid(i) tanh(g)     h = sigmoid(o) tanh(c)
    gru    r, z = sigmoid(x + s)      n = tanh(x[n] + r (s[n] + bias))          h = n + z (h - n)

h and c start at zero, and stay in fp32. A stream carries them from step to step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snakefuse.ir.composition import without_autocast, zero_tails
from snakefuse.ir.graph import Value
from snakefuse.ir.operator import Operator, Reach, UnstreamableError
from snakefuse.ir.problem import Problem
from snakefuse.ir.step import StepBuilder
from snakefuse.ir.types import Type, require

GATES = {"lstm": 4, "gru": 3}
_IDLE = {"lstm": 0.0, "gru": 100.0}  # an x that leaves a state of zeros as it is
MAX_UNITS = 2048  # a kernel keeps a whole row of the weight in registers


@dataclass(frozen=True)
class Recurrence(Operator):
    """Its inputs are x, the weight, (gates × units, units), for a GRU the bias of its last gate, and last any state."""

    name: str  # a key of GATES
    is_reversed: bool = False  # it starts at each item's last row
    has_state: bool = False  # h and then c, as a last input and a second output

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        x, weight, *bias = inputs[: len(inputs) - self.has_state]
        require(self.name in GATES and len(weight.shape) == 2, "it is no LSTM or GRU")
        units = weight.shape[1]
        require(units <= MAX_UNITS, f"it has {units} units, and kernels take {MAX_UNITS}")
        require(x.is_timed and x.channels == weight.shape[0] == GATES[self.name] * units, "x is not its gates")
        require([each.channels for each in bias] == [units] * (self.name == "gru"), "only a GRU has a bias, and one")
        state = inputs[len(inputs) - self.has_state :]
        require(all(each.channels == 2 * units and not self.is_reversed for each in state), "it has no such state")
        return [x._replace(channels=units), *state]

    def describe(self, inputs: Sequence[Type]) -> str:
        return f"{self.name} {inputs[1].shape[1]}" + ", reversed" * self.is_reversed

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        return self.apply(x, operands, None)

    def compose_ragged(self, x: Tensor, operands: Sequence[Tensor], ends: Tensor, output_ends: Tensor) -> list[Tensor]:
        y, *state = self.apply(x, operands, ends)
        return [zero_tails(y, output_ends), *state]

    def apply(self, x: Tensor, operands: Sequence[Tensor], ends: Tensor | None) -> list[Tensor]:
        """Each step is a few calls on small tensors, so all their memory and views are made beforehand."""
        (weight, *bias), (batch, _, rows) = operands, x.shape
        units, transposed = weight.shape[1], weight.T.contiguous()
        results, gates = weight.new_empty(rows, batch, units), weight.new_empty(batch, len(weight))
        (h, c, spare), parts = weight.new_zeros(3, batch, units), gates.split(units, 1)
        states = [operands[-1].clone()] if self.has_state else []
        for state in states:
            kept = state[..., 0].split(units, 1)
            h, c = (each.clone() for each in kept)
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
                for old, new in zip(kept, (h, c), strict=True) if states else ():
                    old.copy_(new if ends is None else torch.where(ends[:, None] > row, new, old))
        return [results.permute(1, 2, 0).to(x.dtype), *states]

    def cost(self, problem: Problem) -> int:
        return 2 * math.prod(problem.shape) * problem.x.shape[1]

    def is_heavy(self, inputs: Sequence[Type]) -> bool:
        return True

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        if self.is_reversed:
            raise UnstreamableError("its state sums up the whole future")
        return [Reach()] * len(inputs)

    def add_to_step(self, step: StepBuilder, inputs: Sequence[Value]) -> Sequence[Value]:
        x, weight, *bias = inputs
        x, before = step.starting_with(x, _IDLE[self.name]), step.carried(2 * weight.type.shape[1])
        y, after = step.build.add_node(replace(self, has_state=True), [x, weight, *bias, before])
        step.carry(before, after)
        return [y]
