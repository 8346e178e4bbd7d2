"""Signals: what a model computes, whatever its tensors' layouts and dtypes.

Every signal is (batch, channels, time). One channel, or a length of ONE, broadcasts. Signals never change, and are
numbered as they are made, so that order runs each after its inputs.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from snakefuse.expr.program import Program
from snakefuse.frontends.torch.length import Length
from snakefuse.geometry import ConvSpec

_serials = itertools.count()


class UnknownError(Exception):
    """A call has no form as a signal. The message goes into the report."""


@dataclass(frozen=True, eq=False, repr=False)
class Signal:
    channels: int
    length: Length
    inputs: tuple[Signal, ...] = ()
    scope: str = ""  # the module that made it
    serial: int = field(default_factory=_serials.__next__, init=False)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Imported(Signal):
    """An argument of the model, or the result of a call that stays in torch."""

    index: int  # in the trace


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scalar(Signal):
    value: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Constant(Signal):
    values: Tensor  # (1, channels, 1), fp32


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Count(Signal):
    """Each item's length, as a number."""

    of: Length


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Map(Signal):
    op: str  # a primitive of expr/program.py


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Conv(Signal):
    """Zero padding only. The length says where it ends, so `spec.right` means nothing."""

    weight: Tensor
    bias: Tensor | None
    spec: ConvSpec
    is_exact: bool = False  # fp32 at any precision

    @property
    def reach(self) -> int:
        """How far past its input's end it reads, at most."""
        spec, last = self.spec, self.length - 1
        if spec.transposed:
            last_read = (last + spec.left) // spec.stride
        else:
            last_read = last * spec.stride - spec.left + spec.span(self.weight.shape[2]) - 1
        return max(0, int((last_read + 1 - self.inputs[0].length).bounds[1]))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Pad(Signal):
    """The length says where it ends. It crops as well."""

    left: int
    mode: str = "zeros"
    value: float = 0.0

    @property
    def right(self) -> Length:
        return self.length - self.inputs[0].length - self.left


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Slice(Signal):
    """Of the channels."""

    start: int


class Join(Signal):
    """Along the channels."""


class Sum(Signal):
    """Over time."""


class Scatter(Signal):
    """The sum over time of a signal's squared deviations from its mean. Its input is that signal's Sum."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Antialias(Signal):
    """Its inputs are x and then the program's operands. A filter that is None is the default one."""

    program: Program
    ratio: int
    up: Tensor | None
    down: Tensor | None


def ancestry(roots: Iterable[Signal], through: type[Signal] = Signal) -> list[Signal]:
    """The roots and all that they are made from, in order. It goes past a signal only if that is a `through`."""
    found, pending = set(), list(roots)
    while pending:
        signal = pending.pop()
        if signal not in found:
            found.add(signal)
            pending += signal.inputs if isinstance(signal, through) else ()
    return sorted(found, key=lambda signal: signal.serial)
