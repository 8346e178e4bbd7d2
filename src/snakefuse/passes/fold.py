"""What front ends build a graph with. It simplifies as it goes: equal pointwise work is done once, and padding and
crops move into convolutions. That has to happen early, since only then are two lengths seen to be equal."""

import math
import operator
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from snakefuse.expr.program import Program
from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import GraphBuilder, Value, ancestry
from snakefuse.ir.length import ONE, Condition, Length, Rounding
from snakefuse.ir.operator import Operator
from snakefuse.ir.ops.channel_slice import ChannelSlice
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.ops.moments import Moments
from snakefuse.ir.ops.pad import Pad
from snakefuse.ir.ops.primitive import Primitive
from snakefuse.ir.ops.sources import RowCount, Scalar
from snakefuse.ir.ops.sum import Sum
from snakefuse.ir.types import UnsupportedError, require
from snakefuse.passes.antialias import as_antialias
from snakefuse.passes.phases import modulo


class Builder(GraphBuilder):
    def __init__(self, device: torch.device, takes_spectra: bool = False) -> None:
        super().__init__()
        self.device = device
        self.takes_spectra = takes_spectra  # their magnitudes and phases, at the cost of torch's own rounding
        # The graph is the model only at lengths that meet these. Each condition has what it means if it is not met.
        self.conditions: dict[Condition, str] = {}
        self.roundings: list[Rounding] = []
        # For an argument's port and channel, the least and the greatest code that a table has a row for.
        self.code_limits: list[tuple[int, int, int, int]] = []
        self.magnitudes: dict[Value, float] = {}  # that integers stay within
        self.running_sums: dict[Value, Value] = {}  # inputs that are known to be one, with what they sum
        self.first_rows: dict[Value, Value] = {}  # values that are a signal's first row, with that signal
        self._made: dict[Hashable, list[Value]] = {}

    def assume_not_negative(self, amount: Length) -> None:
        if amount.bounds[0] < 0:
            reason = f"it is too short for `{self.label or 'forward'}`"
            self.conditions.setdefault(Condition(amount, operator.ge), reason)

    def scalar(self, value: float) -> Value:
        return self.once(Scalar(float(value)))[0]

    def constant(self, values: Tensor) -> Value:
        if values.numel() != max(values.shape, default=1) or values.is_complex():
            raise UnsupportedError(f"a constant of the shape {tuple(values.shape)} is not one real value to a channel")
        if values.numel() == 1:
            return self.scalar(values.item())
        return self.column("constant", values.to(self.device, torch.float32, copy=True))

    def count(self, length: Length) -> Value:
        return self.once(RowCount(length))[0]

    def apply(self, primitive: str, *args: Value | float) -> Value:
        values = [arg if isinstance(arg, Value) else self.scalar(arg) for arg in args]
        if primitive in ("sin", "cos"):
            values = [modulo(self, values[0], 2 * math.pi)]
        return self.once(Primitive(primitive), *values)[0]

    def inline(self, program: Program, x: Value, operands: Sequence[Value]) -> list[Value]:
        """The program's outputs."""
        values: list[Value] = []
        for node in program.nodes:
            if node.op == "input":
                values.append(x)
            elif node.op == "load":
                values.append(operands[node.slot])
            elif node.op == "const":
                values.append(self.scalar(program.constants[node.slot]))
            else:
                values.append(self.apply(node.op, *(values[arg] for arg in node.args)))
        results = [self.like(x, values[output.node]) for output in program.outputs]
        return [self.sum(each) if out.is_sum else each for each, out in zip(results, program.outputs, strict=True)]

    def like(self, x: Value, value: Value) -> Value:
        """`value`, at least as wide and as long as x."""
        is_smaller = value.channels < x.channels or value.length == ONE != x.length or not value.inputs
        return self.apply("where", x, value, value) if is_smaller and value != x else value

    def conv(self, x: Value, weight: Tensor, bias: Tensor | None, spec: ConvSpec, is_exact: bool = False) -> Value:
        if spec.padding_mode != "zeros":
            x = self.pad(x, spec.left, x.length + spec.left + spec.right, spec.padding_mode)
            spec = spec._replace(left=0, right=0, padding_mode="zeros")
        name = "conv_transpose1d" if spec.transposed else "conv1d"
        conv = Conv(name, spec, has_bias=bias is not None, is_exact=is_exact or x.length == ONE)
        inputs = [x, self.weight("weight", weight)]
        inputs += [] if bias is None else [self.column("bias", bias.to(torch.float32, copy=True))]
        length = conv.length([each.type for each in inputs])
        self.assume_not_negative(length - 1)
        if not spec.transposed and isinstance(pad := x.op, Pad) and _only_adds_zeros(pad):
            inputs[0], conv = x.inputs[0], replace(conv, spec=spec._replace(left=spec.left + pad.left))
            conv = conv.ending_at([each.type for each in inputs], length)
        result = self.add(conv, *inputs)
        return as_antialias(self, result) or result

    def pad(self, x: Value, left: int, length: Length, mode: str = "zeros", value: float = 0.0) -> Value:
        """To this length. A negative amount crops."""
        right = length - x.length - left
        require(x.length != ONE and not right.slope, "it changes the length by more than a bounded amount")
        require(mode != "circular" or min(left, right.bounds[0]) >= 0, "it both crops and wraps")
        self.assume_not_negative(length - 1)
        if mode in ("reflect", "circular"):
            longest = x.length - (mode == "reflect")
            self.assume_not_negative(longest - left)
            self.assume_not_negative(longest - right)
        if left == 0 and length == x.length:
            return x
        if max(left, right.bounds[1]) <= 0 and (cropped := self._crop_at_source(x, -left, length)):
            return cropped
        fixed = int(right.constant or 0)
        return self.add(Pad(left, fixed, mode, float(value), right - fixed), x)

    def slice(self, x: Value, start: int, channels: int) -> Value:
        return x if channels == x.channels else self.add(ChannelSlice(start, channels), x)

    def sum(self, x: Value) -> Value:
        return self.once(Sum(), x)[0]

    def sum_channels(self, x: Value) -> Value:
        if (key := ("sum of channels", x)) not in self._made:
            ones = torch.ones(1, x.channels, 1, device=self.device)
            self._made[key] = [self.conv(x, ones, None, ConvSpec(), is_exact=True)]
        return self._made[key][0]

    def squared_deviations(self, x: Value) -> Value:
        """From x's mean, summed over time."""
        return self.once(Moments(), x, self.count(x.length))[1]

    def _crop_at_source(self, x: Value, start: int, length: Length) -> Value | None:
        """Transposed convolutions crop for nothing, also through pointwise work on their results."""
        timed = [node for node in ancestry([x], through=Primitive) if node.types[0].is_timed]
        if not all(isinstance(n.op, Primitive) or (isinstance(n.op, Conv) and n.op.spec.transposed) for n in timed):
            return None
        cropped: dict[Value, Value] = {}
        label = self.label
        for node in timed:
            if isinstance(conv := node.op, Conv):
                conv = replace(conv, spec=conv.spec._replace(left=conv.spec.left + start))
                self.label = node.label
                cropped[Value(node)] = self.add(conv.ending_at(node.input_types, length), *node.inputs)
                self.label = label
            else:
                cropped[Value(node)] = self.apply(node.op.name, *(cropped.get(each, each) for each in node.inputs))
        return cropped[x]

    def once(self, op: Operator, *inputs: Value) -> list[Value]:
        """The node's outputs. If it is there already, it is not added again."""
        key = repr(op), inputs  # as text, 0.0 is not -0.0 and NaN is NaN
        if key not in self._made:
            self._made[key] = self.add_node(op, inputs)
        return self._made[key]


def _only_adds_zeros(pad: Pad) -> bool:
    return (pad.mode, pad.value) == ("zeros", 0) and min(pad.left, pad.all_right.bounds[0]) >= 0
