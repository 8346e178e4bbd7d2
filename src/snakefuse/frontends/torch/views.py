"""A tensor of the model as a view of a signal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from snakefuse.frontends.torch.capture import Seen
from snakefuse.ir.graph import Value
from snakefuse.ir.length import Size
from snakefuse.ir.types import UnsupportedError, require


class Complex(NamedTuple):
    real: Value
    imaginary: Value


class Folded(NamedTuple):
    """Several signals as items of one batch, as when a stereo pair goes through a mono decoder."""

    parts: Sequence[Value]
    is_interleaved: bool  # an item's parts lie together, or else a part's items do


class Pooled(NamedTuple):
    """The mean of a signal with one value to an item over the whole batch, as a loss is."""

    of: Value


Shown: TypeAlias = Value | Complex | Folded | Pooled


@dataclass(frozen=True)
class Stacked:
    """Signals side by side along one more axis. Only one of them, their sum or their mean is a signal again."""

    parts: Sequence[Value]
    axis: int
    rank: int


@dataclass(frozen=True)
class View:
    """`axes` has a letter for each of the tensor's: b, c and t for the signal's three, and 1 for any of size one.

    r stands for b and t in one: the rows of all items, one after another.
    """

    value: Shown
    axes: str
    seen: Seen

    @property
    def signal(self) -> Value:
        if not isinstance(self.value, Value):
            raise UnsupportedError("it takes complex numbers")
        return self.value

    @property
    def exported(self) -> Value | None:
        """The signal from which the tensor can be made for torch, if there is one."""
        value = self.value.of if isinstance(self.value, Pooled) else self.value
        return value if isinstance(value, Value) and "r" not in self.axes else None

    @property
    def dtype(self) -> torch.dtype:
        return self.seen.dtype

    def shaped(self, pattern: str) -> Value:
        """The signal, if the last axes are these, such as "ct" for a convolution."""
        padded = self.axes.rjust(len(pattern), "1")
        leading, last = padded[: -len(pattern)], padded[-len(pattern) :]
        is_in_place = all(ours in (theirs, "1") for ours, theirs in zip(last, pattern, strict=True))
        if not is_in_place or set(leading.replace("r", "bt")) & set(pattern):
            raise UnsupportedError(f"it takes the axes `{pattern}` of batch, channels and time, and got `{self.axes}`")
        return self.signal

    def axis(self, dim: Any) -> str:
        dims = [*dim] if isinstance(dim, (tuple, list)) else [dim]
        require(len(dims) == 1 and isinstance(dims[0], int), "it works on several axes at once")
        require(self.axes[dims[0]] != "r", "it works along the rows of all items at once")
        return self.axes[dims[0]]


@dataclass(frozen=True)
class Fill:
    """A tensor that holds one number throughout, or copies of the first row of a view. See fills.py."""

    value: float | View
    seen: Seen
    is_timed: bool  # or else all its sizes are fixed, but perhaps the batch

    @property
    def number(self) -> float:
        if isinstance(self.value, View):
            raise UnsupportedError("it takes copies of a signal's first row")
        return self.value


def first_signal(value: Shown) -> Value:
    """Any others have its type."""
    return value if isinstance(value, Value) else value.parts[0] if isinstance(value, Folded) else value[0]


def axes_of(seen: Seen, sizes: Sequence[Size], folds: int = 1) -> str:
    """Told apart by how they change with the input's size. Each item may fill several places of the batch."""
    require(len({len(shape) for shape in seen.shapes}) == 1, "its rank changes with the input's size")
    batches = tuple(size.batch * folds for size in sizes)
    axes = "".join(
        "1" if set(each) == {1} else "c" if len(set(each)) == 1 else "b" if each == batches else "t"
        for each in zip(*seen.shapes, strict=True)
    )
    if any(axes.count(letter) > 1 for letter in "bct") or any(0 in shape for shape in seen.shapes):
        raise UnsupportedError(f"the shape {seen.shapes[0]} is not one of batch, channels and time")
    return axes


def view_of(value: Shown, seen: Seen, sizes: Sequence[Size]) -> View:
    """Checks what a rule has made of a call against what the call really returned."""
    signal, is_folded = first_signal(value), isinstance(value, Folded)
    axes = axes_of(seen, sizes, len(value.parts) if isinstance(value, Folded) else 1)
    require(seen.dtype.is_complex == isinstance(value, Complex), "it takes or gives complex numbers")
    require("b" in axes or not is_folded, "it cuts the batch")

    def fits(is_merged: bool) -> bool:
        found = (dict(zip(axes, shape, strict=True)) for shape in seen.shapes)
        rows = (signal.length.at(size.frames) * (size.batch if is_merged else 1) for size in sizes)
        return [(each.get("c", 1), each.get("t", 1)) for each in found] == [(signal.channels, each) for each in rows]

    if fits(is_merged=False):
        return View(value, axes, seen)
    require("t" in axes and "b" not in axes and fits(is_merged=True), "it rearranges channels or time")
    return View(value, axes.replace("t", "r"), seen)
