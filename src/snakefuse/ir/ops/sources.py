"""The values that a graph starts from."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from snakefuse.ir.length import Length
from snakefuse.ir.operator import Reach, Source, UnstreamableError
from snakefuse.ir.types import Type


@dataclass(frozen=True)
class Input(Source):
    """A signal from the front end: an argument of the model, or the result of a call that stays in torch."""

    port: int
    type: Type
    stage: int = 0  # the first in which it is there
    name = "input"

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        return [self.type]


@dataclass(frozen=True)
class Carried(Source):
    """In a stream, what the step before left at this output port. In the first step it is zero."""

    port: int
    type: Type
    name = "carried"
    state_rows = 1

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        return [self.type]


class Constant(Source):
    """A value that is known before any kernel runs, and takes no room among the activations."""


@dataclass(frozen=True)
class Weight(Constant):
    """The tensor that the graph holds under `key`."""

    key: str
    type: Type
    name = "weight"

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        return [self.type]


class Ring(Weight):
    """(slots, channels, rows): the last rows of a signal in each stream, which a kernel reads and writes in place."""

    name = "ring"


@dataclass(frozen=True)
class Scalar(Constant):
    """A number. Fusion makes it a constant of a program."""

    value: float
    name = "scalar"

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        return [Type(torch.float32, 1)]


@dataclass(frozen=True)
class RowCount(Constant):
    """How many rows each item has in a signal of this length."""

    of: Length
    name = "row count"

    def types(self, inputs: Sequence[Type]) -> Sequence[Type]:
        return [Type(torch.int32, 1)]

    def reach(self, inputs: Sequence[Type]) -> Sequence[Reach]:
        raise UnstreamableError("it computes with the length of the whole signal")
