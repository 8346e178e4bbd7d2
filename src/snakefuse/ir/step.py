"""What an operator may ask for while it adds itself to a stream's step. passes/streaming.py answers.

A step computes a window of each signal: the next few rows. Near a stream's start or end the window sticks out of the
signal. Its edges say where: they are two channels, the window's first row that lies in the signal and the row after
its last.
"""

from typing import Protocol

import torch

from snakefuse.ir.graph import GraphBuilder, Value
from snakefuse.ir.length import Length


class StepBuilder(Protocol):
    build: GraphBuilder
    rows: Length  # that the step wants of the operator's outputs
    has_rings: bool  # kernels can reach the slots' memory

    def edges(self, before: int = 0) -> Value:
        """Of x's window, with so many more rows before it."""

    def output_edges(self) -> Value: ...

    def starting_with(self, x: Value, value: float) -> Value:
        """x, with this value in the rows before the signal's start."""

    def cursor(self, ring_rows: int, block: int) -> Value:
        """Four channels: the stream's slot, its ring's row for the first new one, the ring's size, and the place of the
        first new row in its block. The ring keeps `ring_rows` rows from before the step."""

    def ring(self, channels: int, dtype: torch.dtype) -> Value:
        """The one that the latest cursor points into."""

    def carried(self, channels: int) -> Value:
        """What `carry` was given in the step before, in fp32. At first it is zero."""

    def carry(self, carried: Value, value: Value) -> None: ...
