"""Finds an oscillator: a running sum over time, of which only the remainder by some period matters, as under a sine.

That sum becomes a Phase, which stays exact. Terms that are whole periods, with which models keep their own sums small,
are dropped with all that computes them.
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from snakefuse.ir.graph import Value
from snakefuse.ir.ops.channel_slice import ChannelSlice
from snakefuse.ir.ops.concat import Concat
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.ops.pad import Pad
from snakefuse.ir.ops.phase import Phase
from snakefuse.ir.ops.primitive import Primitive
from snakefuse.ir.ops.sources import Scalar, Weight

if TYPE_CHECKING:
    from snakefuse.passes.fold import Builder

_ROUNDING = 3e-7  # of a few constants in fp32, such as π
_SUMS = [Primitive(each) for each in ("add", "sub", "neg", "detach")]
_DEEPEST = 32  # steps between a running sum and its use


def modulo(build: Builder, x: Value, period: float) -> Value:
    """A signal that differs from x by whole periods. It is x itself, unless one of `build.running_sums` is in it."""

    @cache
    def has_sum(value: Value, depth: int = _DEEPEST) -> bool:
        terms = _terms(build, value) if depth else {}
        return value in build.running_sums or any(has_sum(value.inputs[each], depth - 1) for each in terms)

    @cache
    def reduced(value: Value, period: float, is_summed: bool) -> Value:
        if value in build.running_sums:
            period = 1 / round(1 / period) if _is_whole(1 / period) else period
            terms = reduced(build.running_sums[value], period, True)
            turns = build.once(Phase(), terms if period == 1 else build.apply("div", terms, period))
            return turns[0] if period == 1 else build.apply("mul", turns[0], period)
        if not (has_sum(value) or (is_summed and isinstance(value.op, Primitive))):
            return value
        inputs = [*value.inputs]
        if value.op in (Primitive("add"), Primitive("sub")):
            for kept, dropped in [inputs, inputs[::-1]][: 1 + (value.op.name == "add")]:
                if kept.type == value.type and _is_multiple(dropped, period):
                    return reduced(kept, period, is_summed)
        for place, gain in _terms(build, value).items():
            inputs[place] = reduced(inputs[place], period / gain, is_summed)
        return build.once(value.op, *inputs)[0]

    return reduced(x, period, False) if build.running_sums and has_sum(x) else x


def increments(build: Builder, x: Value) -> Value | None:
    """What each row adds to the one before, if x is a running sum times constants."""
    if x in build.running_sums:
        return build.running_sums[x]
    if x.op in (Primitive("mul"), Primitive("div")) and len(terms := _terms(build, x)) == 1:
        (place,), inputs = terms, [*x.inputs]
        if inner := increments(build, inputs[place]):
            inputs[place] = inner
            return build.apply(x.op.name, *inputs)
    return None


def _terms(build: Builder, value: Value) -> dict[int, float]:
    """The inputs, by their places, of which it is a sum of whole multiples, once each is scaled by its gain here."""
    op, inputs = value.op, value.inputs
    if isinstance(op, (ChannelSlice, Concat, Pad)) or op in _SUMS:
        return dict.fromkeys(range(len(inputs)), 1.0)
    if isinstance(op, Conv):  # such as one that repeats rows
        return {0: 1.0} if op.is_exact and _has_whole_numbers(build, inputs[1]) else {}
    if op == Primitive("div") and isinstance(divisor := inputs[1].op, Scalar) and divisor.value:
        return {0: 1 / abs(divisor.value)}
    for place in range(2) if op == Primitive("mul") else ():
        if isinstance(factor := inputs[1 - place].op, Scalar) and factor.value:
            return {place: abs(factor.value)}
        if _has_whole_numbers(build, inputs[1 - place]):  # harmonics
            return {place: 1.0}
    return {}


def _has_whole_numbers(build: Builder, value: Value) -> bool:
    return isinstance(value.op, Weight) and not build.tensor_of(value).frac().any()


def _is_multiple(value: Value, period: float) -> bool:
    op, inputs = value.op, value.inputs
    if isinstance(op, Scalar):
        return op.value == 0 or _is_whole(op.value / period)
    if isinstance(op, Pad):
        return op.value == 0 and _is_multiple(inputs[0], period)
    name = op.name if isinstance(op, Primitive) else ""
    if name == "mul":
        factors = ((each.op.value, other) for each, other in (inputs, inputs[::-1]) if isinstance(each.op, Scalar))
        return any(not factor or _is_multiple(other, period / abs(factor)) for factor, other in factors)
    if name in ("neg", "detach", "where"):
        return all(_is_multiple(each, period) for each in inputs[name == "where" :])
    return name in ("floor", "round", "lt", "le", "eq") and _is_whole(1 / period)


def _is_whole(number: float) -> bool:
    return abs(number) < 2**20 and abs(number - round(number)) < _ROUNDING * abs(number)
