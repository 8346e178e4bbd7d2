"""A tensor of the model as a view of a signal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from snakefuse.frontends.torch.capture import Seen
from snakefuse.ir.graph import Value
from snakefuse.ir.length import Size
from snakefuse.ir.types import UnsupportedError


class Complex(NamedTuple):
    real: Value
    imaginary: Value


@dataclass(frozen=True)
class Stacked:
    """Signals side by side along one more axis. Only their sum or their mean is a signal again."""

    parts: Sequence[Value]
    axis: int
    rank: int


@dataclass(frozen=True)
class Zeros:
    """A tensor of zeros, whose sizes are all fixed but perhaps the batch. Joined to a signal, it is padding."""

    shape: tuple[int, ...]


@dataclass(frozen=True)
class View:
    """`axes` has a letter for each of the tensor's: b, c and t for the signal's three, and 1 for any of size one."""

    value: Value | Complex
    axes: str
    seen: Seen

    @property
    def signal(self) -> Value:
        if not isinstance(self.value, Value):
            raise UnsupportedError("it takes complex numbers")
        return self.value

    @property
    def dtype(self) -> torch.dtype:
        return self.seen.dtype

    def shaped(self, pattern: str) -> Value:
        """The signal, if the last axes are these, such as "ct" for a convolution."""
        padded = self.axes.rjust(len(pattern), "1")
        leading, last = padded[: -len(pattern)], padded[-len(pattern) :]
        is_in_place = all(ours in (theirs, "1") for ours, theirs in zip(last, pattern, strict=True))
        if not is_in_place or set(leading) & set(pattern):
            raise UnsupportedError(f"it takes the axes `{pattern}` of batch, channels and time, and got `{self.axes}`")
        return self.signal

    def axis(self, dim: Any) -> str:
        dims = [*dim] if isinstance(dim, (tuple, list)) else [dim]
        if len(dims) != 1 or not isinstance(dims[0], int):
            raise UnsupportedError("it works on several axes at once")
        return self.axes[dims[0]]


def axes_of(seen: Seen, sizes: Sequence[Size]) -> str:
    """Told apart by how they change with the input's size."""
    if len({len(shape) for shape in seen.shapes}) > 1:
        raise UnsupportedError("its rank changes with the input's size")
    batches = tuple(size.batch for size in sizes)
    axes = "".join(
        "1" if set(each) == {1} else "c" if len(set(each)) == 1 else "b" if each == batches else "t"
        for each in zip(*seen.shapes, strict=True)
    )
    if any(axes.count(letter) > 1 for letter in "bct") or any(0 in shape for shape in seen.shapes):
        raise UnsupportedError(f"the shape {seen.shapes[0]} is not one of batch, channels and time")
    return axes
