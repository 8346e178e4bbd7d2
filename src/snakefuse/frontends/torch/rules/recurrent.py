"""`nn.LSTM` and `nn.GRU`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from snakefuse.frontends.torch.rules.table import RULES, fixed
from snakefuse.frontends.torch.trace import leaves
from snakefuse.frontends.torch.views import Fill, View
from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import Value
from snakefuse.ir.ops.concat import Concat
from snakefuse.ir.ops.recurrence import Recurrence
from snakefuse.ir.types import require
from snakefuse.passes.fold import Builder


def recurrent(
    name: str,
    build: Builder,
    input: View,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    """Only its first result: the final state has no kernel."""
    fixed(*params)
    count, directions = 4 if has_biases else 2, 1 + bidirectional
    require(all(isinstance(each, Fill) and each.number == 0 for each in leaves(hx)), "it is given a first state")
    require(len(params) == count * directions * num_layers, "it projects its state")
    x, groups = input.shaped("btc" if batch_first else "tbc"), iter(zip(*[iter(params)] * count, strict=True))
    for _ in range(num_layers):
        parts = [_layer(build, Recurrence(name, bool(each)), x, *next(groups)) for each in range(directions)]
        x = build.add(Concat(), *parts) if bidirectional else parts[0]
    return [x]


def _layer(build: Builder, op: Recurrence, x: Value, of_input: Tensor, of_state: Tensor, *biases: Tensor) -> Value:
    units = of_state.shape[1]
    bias, recalled = (each.float() for each in biases or [of_input.new_zeros(len(of_input))] * 2)
    total, operands = bias + recalled, [build.weight("recurrent_weight", of_state.contiguous())]
    if op.name == "gru":  # whose reset gate scales this bias too
        total[-units:] = bias[-units:]
        operands.append(build.column("recurrent_bias", recalled[-units:].clone()))
    return build.add(op, build.conv(x, of_input[:, :, None], total, ConvSpec()), *operands)


RULES.update({name: partial(recurrent, name) for name in ("lstm", "gru")})
