"""Makes signals, simplifying as it goes: equal work is done once, and padding and crops move into convolutions."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from snakefuse.expr.program import Program
from snakefuse.frontends.torch import ir
from snakefuse.frontends.torch.antialias import as_antialias
from snakefuse.frontends.torch.ir import Signal, UnknownError
from snakefuse.frontends.torch.length import ONE, Condition, Length
from snakefuse.frontends.torch.rounding import Rounding
from snakefuse.geometry import ConvSpec


class Builder:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.scope = ""
        self.conditions: dict[Condition, str] = {}  # and what it means if one is not met
        self.roundings: list[Rounding] = []
        self._made: dict[Hashable, Any] = {}

    def require(self, amount: Length) -> None:
        """That it is not negative."""
        if amount.bounds[0] < 0:
            self.conditions.setdefault(
                Condition(amount, operator.ge), f"it is too short for `{self.scope or 'forward'}`"
            )

    def scalar(self, value: float) -> Signal:
        return self._once(repr(float(value)), lambda: ir.Scalar(1, ONE, value=float(value)))

    def constant(self, values: Tensor) -> Signal:
        if values.numel() != max(values.shape, default=1) or values.is_complex():
            raise UnknownError(f"a constant of the shape {tuple(values.shape)} is not one real value to a channel")
        if values.numel() == 1:
            return self.scalar(values.item())
        column = values.to(self.device, torch.float32, copy=True).reshape(1, -1, 1)
        return ir.Constant(values.numel(), ONE, values=column)

    def apply(self, op: str, *args: Signal | float) -> Signal:
        inputs = tuple(arg if isinstance(arg, Signal) else self.scalar(arg) for arg in args)
        lengths = {each.length for each in inputs} - {ONE} or {ONE}
        if len(lengths) > 1:
            raise UnknownError("its arguments are equally long only for some inputs")
        channels = max(each.channels for each in inputs)
        return self._once((op, inputs), lambda: ir.Map(channels, lengths.pop(), inputs, self.scope, op=op))

    def inline(self, program: Program, x: Signal, operands: Sequence[Signal]) -> list[Signal]:
        """The program's outputs."""
        values: list[Signal] = []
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

    def like(self, x: Signal, value: Signal) -> Signal:
        """`value`, at least as wide and as long as x."""
        is_smaller = value.channels < x.channels or value.length == ONE != x.length or not value.inputs
        return self.apply("where", x, value, value) if is_smaller and value is not x else value

    def conv(self, x: Signal, weight: Tensor, bias: Tensor | None, spec: ConvSpec, is_exact: bool = False) -> Signal:
        taps, stride = weight.shape[2], spec.stride
        if spec.transposed:
            channels, length = weight.shape[1] * spec.groups, (x.length - 1) * stride + spec.output_length(1, taps)
        else:
            if spec.padding_mode != "zeros":
                x = self.pad(x, spec.left, x.length + spec.left + spec.right, spec.padding_mode)
                spec = spec._replace(left=0, right=0, padding_mode="zeros")
            channels, length = len(weight), (x.length + spec.left + spec.right - spec.span(taps)) // stride + 1
            if isinstance(x, ir.Pad) and (x.mode, x.value) == ("zeros", 0) and min(x.left, x.right.bounds[0]) >= 0:
                spec, x = spec._replace(left=spec.left + x.left), x.inputs[0]
        self.require(length - 1)
        inputs, is_exact = (self._written(x),), is_exact or x.length == ONE
        conv = ir.Conv(channels, length, inputs, self.scope, weight=weight, bias=bias, spec=spec, is_exact=is_exact)
        return as_antialias(conv) or conv

    def pad(self, x: Signal, left: int, length: Length, mode: str = "zeros", value: float = 0.0) -> Signal:
        right = length - x.length - left
        if x.length == ONE or right.slope:
            raise UnknownError("it changes the length by more than a bounded amount")
        if mode == "circular" and min(left, right.bounds[0]) < 0:
            raise UnknownError("it both crops and wraps")
        self.require(length - 1)
        if mode in ("reflect", "circular"):
            longest = x.length - (mode == "reflect")
            self.require(longest - left)
            self.require(longest - right)
        if left == 0 and length == x.length:
            return x
        if max(left, right.bounds[1]) <= 0 and (cropped := self._crop_at_source(x, -left, length)):
            return cropped
        return ir.Pad(x.channels, length, (self._written(x),), self.scope, left=left, mode=mode, value=value)

    def slice(self, x: Signal, start: int, channels: int) -> Signal:
        if channels == x.channels:
            return x
        if isinstance(x, ir.Slice):
            start, x = x.start + start, x.inputs[0]
        return ir.Slice(channels, x.length, (x,), self.scope, start=start)

    def join(self, parts: Sequence[Signal]) -> Signal:
        if len({part.length for part in parts}) > 1:
            raise UnknownError("its arguments are equally long only for some inputs")
        return ir.Join(sum(part.channels for part in parts), parts[0].length, tuple(parts), self.scope)

    def sum(self, x: Signal) -> Signal:
        return self._once(("sum", x), lambda: ir.Sum(x.channels, ONE, (x,), self.scope))

    def scatter(self, x: Signal) -> Signal:
        total = self.sum(x)
        return self._once(("scatter", x), lambda: ir.Scatter(x.channels, ONE, (total,), self.scope))

    def count(self, length: Length) -> Signal:
        return self._once(length, lambda: ir.Count(1, ONE, of=length))

    def antialias(
        self,
        x: Signal,
        program: Program,
        operands: Sequence[Signal],
        ratio: int,
        up: Tensor | None,
        down: Tensor | None,
    ) -> Signal:
        inputs = (self._written(x), *operands)
        return ir.Antialias(x.channels, x.length, inputs, self.scope, program=program, ratio=ratio, up=up, down=down)

    def _crop_at_source(self, x: Signal, start: int, length: Length) -> Signal | None:
        """Transposed convolutions crop for nothing, also through pointwise work on their results."""
        varying = [each for each in ir.ancestry([x], through=ir.Map) if each.length != ONE]
        if not all(
            isinstance(each, ir.Map) or (isinstance(each, ir.Conv) and each.spec.transposed) for each in varying
        ):
            return None
        cropped: dict[Signal, Signal] = {}
        for each in varying:
            if isinstance(each, ir.Conv):
                cropped[each] = replace(each, length=length, spec=each.spec._replace(left=each.spec.left + start))
            elif isinstance(each, ir.Map):
                cropped[each] = self.apply(each.op, *(cropped.get(arg, arg) for arg in each.inputs))
        return cropped[x]

    def _written(self, x: Signal) -> Signal:
        """What torch hands over is fp32 and has no zeros after its end, so it first passes through a kernel."""
        source = x.inputs[0] if isinstance(x, ir.Slice) else x
        return self.apply("detach", x) if isinstance(source, ir.Imported) else x

    def _once(self, key: Hashable, make: Callable[[], Signal]) -> Signal:
        if key not in self._made:
            self._made[key] = make()
        signal: Signal = self._made[key]
        return signal
