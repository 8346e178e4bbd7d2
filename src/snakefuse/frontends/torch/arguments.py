"""A model's arguments as its example shows them: which axes are batch and time, and what must stay as it is."""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse.forks import cached_property
from snakefuse.frontends.torch.trace import OtherPathError, leaves, tensors_in
from snakefuse.ir.length import FRAMES, Length, Size

_kind = attrgetter("shape", "dtype", "device")


class Argument(NamedTuple):
    example: Any
    is_batched: bool = False  # along axis 0
    time_axis: int | None = None
    length: Length | None = None

    def shape_at(self, size: Size) -> tuple[int, ...]:
        shape = list(self.example.shape)
        if self.is_batched:
            shape[0] = size.batch
        if self.length and self.time_axis is not None:
            shape[self.time_axis] = self.length.at(size.frames)
        return tuple(shape)


class Arguments:
    def __init__(self, example: Sequence[Any], time_dim: int | Sequence[int | None], is_batched: bool = True) -> None:
        axes = _time_axes(example, time_dim)
        self._leader = next(index for index, axis in enumerate(axes) if axis is not None)
        leader, leading_axis = example[self._leader], axes[self._leader]
        self.is_batched = is_batched and leading_axis != 0
        self.has_fixed_batch = not is_batched and leading_axis != 0
        self.device: torch.device = leader.device
        self.size = Size(leader.shape[0] if self.is_batched else 1, leader.shape[leading_axis])

        def describe(value: Any, axis: int | None) -> Argument:
            if not isinstance(value, Tensor) or not value.numel():
                return Argument(value)
            has_batch = self.is_batched and axis != 0 and value.shape[:1] == leader.shape[:1]
            return Argument(value, has_batch, axis, None if axis is None else self._length(value.shape[axis]))

        self.each = [describe(value, axis) for value, axis in zip(example, axes, strict=True)]
        self._seen: tuple[list[Any], Size | None] = [], None
        # The other arguments' lengths are whole only at multiples of this.
        self.step = math.lcm(*(each.length.divisor for each in self.each if each.length))

    @cached_property
    def for_any_batch(self) -> "Arguments":
        """With a fixed batch of one, a larger one can still be checked, and cut into items."""
        if len(self.each[self._leader].example) != 1:
            raise ValueError(
                "lengths= cannot be used on this input, because its code takes another path for one item. "
                "Give accelerate an example of one item"
            )
        return Arguments([each.example for each in self.each], [each.time_axis for each in self.each])

    def resized(self, size: Size) -> list[Any]:
        """Fresh copies of the example, repeated or cut to this size. Its values are ones that the model accepts."""
        resized = []
        for argument in self.each:
            value = argument.example
            if isinstance(value, Tensor):
                for axis, count in enumerate(argument.shape_at(size) if value.numel() else ()):
                    value = value.index_select(axis, torch.arange(count, device=value.device) % value.shape[axis])
                value = value.clone()
            resized.append(value)
        return resized

    def size_of(self, args: Sequence[Any]) -> Size:
        """Raises unless the arguments are like the example."""
        for index, (value, argument) in enumerate(zip(args, self.each, strict=True)):
            if _is_empty(argument.example) and isinstance(value, Tensor) and value.shape != argument.example.shape:
                raise OtherPathError(f"argument {index} was empty in the example")
            _check_kind(index, value, argument.example)
        leader = args[self._leader]
        if self.has_fixed_batch and len(leader) != len(self.each[self._leader].example):
            raise OtherPathError("its code takes another path for another batch size")
        size = Size(leader.shape[0] if self.is_batched else 1, leader.shape[self.each[self._leader].time_axis])
        for index, (value, argument) in enumerate(zip(args, self.each, strict=True)):
            if isinstance(value, Tensor) and value.shape != (expected := argument.shape_at(size)):
                is_shared = argument.is_batched and value.shape == (1, *expected[1:])
                if not is_shared:
                    raise ValueError(f"argument {index} must have the shape {expected}, got {_misfit(value, argument)}")
        if all(isinstance(each, Tensor) for each in args):
            self._seen = list(map(_kind, args)), size
        return size

    def size_if_seen(self, args: Sequence[Any]) -> Size | None:
        """At once, if they are just like the last that `size_of` passed."""
        kinds, size = self._seen
        try:
            return size if list(map(_kind, args)) == kinds else None
        except AttributeError:  # one is no tensor
            return None

    def item(self, args: Sequence[Any], index: int, frames: int) -> list[Any]:
        """One item of a batch, cut to its length."""
        pairs = zip(self.cut(args, frames), self.each, strict=True)
        return [value[index : index + 1] if each.is_batched and len(value) > 1 else value for value, each in pairs]

    def cut(self, args: Sequence[Any], frames: int, start: int = 0) -> list[Any]:
        return [
            value.narrow(each.time_axis, start * each.length.slope, each.length.at(frames)) if each.length else value
            for value, each in zip(args, self.each, strict=True)
        ]

    def _length(self, count: int) -> Length:
        """The nearest whole multiple or fraction of the frames, plus a constant."""
        frames = self.size.frames
        scaled = FRAMES * round(count / frames) if count >= frames else FRAMES / round(frames / count)
        return scaled + (count - scaled.at(frames))


def _time_axes(example: Sequence[Any], time_dim: int | Sequence[int | None]) -> list[int | None]:
    """An empty tensor, such as a cache with nothing in it yet, has none."""
    tensors = [(index, each) for index, each in enumerate(example) if isinstance(each, Tensor)]
    if tensors and _is_empty(tensors[0][1]):
        raise ValueError(f"argument {tensors[0][0]} of the example is empty: its shape is {tuple(tensors[0][1].shape)}")
    if isinstance(time_dim, int):
        extents = [each.shape[time_dim:][:1] if isinstance(each, Tensor) and each.dim() else None for each in example]
        is_long = any(each and each > (1,) for each in extents)  # then one of a single frame is a condition
        time_dim = [None if each is None or (is_long and each == (1,)) else time_dim for each in extents]
    elif not isinstance(time_dim, (tuple, list)) or len(time_dim) != len(example):
        raise ValueError(f"time_dim must be an axis, or a tuple with one for each of the {len(example)} argument(s)")
    axes: list[int | None] = []
    for index, (value, axis) in enumerate(zip(example, time_dim, strict=True)):
        if not all(isinstance(each, (Tensor, int, float, str, type(None))) for each in leaves(value)):
            raise TypeError(
                f"the example holds tensors, or constants made of numbers, strings and None, got {value!r:.60}"
            )
        rank = value.dim() if isinstance(value, Tensor) else 0
        if axis is not None and not -rank <= axis < rank:
            raise ValueError(f"time_dim is {axis}, but argument {index} of the example has {rank} axes")
        axes.append(None if axis is None or _is_empty(value) else axis % rank)
    if all(axis is None for axis in axes):
        raise ValueError("at least one argument of the example must be a tensor with a time axis")
    return axes


def _is_empty(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.numel()


def _check_kind(index: int, value: Any, example: Any) -> None:
    if not isinstance(example, Tensor):
        if tensors_in(value) or value != example:
            given = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise ValueError(f"argument {index} was {example!r} in the example and cannot change, got {given}")
    elif not isinstance(value, Tensor):
        raise TypeError(f"argument {index} must be a tensor, got {type(value).__name__}")
    elif value.dtype != example.dtype:
        raise TypeError(f"argument {index} must have the example's dtype, {example.dtype}, got {value.dtype}")
    elif value.device != example.device:
        raise ValueError(f"argument {index} must be on the example's device, {example.device}, got {value.device}")
    elif value.dim() != example.dim():
        raise ValueError(f"argument {index} must have {example.dim()} axes, got the shape {tuple(value.shape)}")


def _misfit(value: Tensor, argument: Argument) -> str:
    shape = tuple(value.shape)
    for axis in range(argument.is_batched, len(shape)):
        if axis != argument.time_axis and shape[axis] != argument.example.shape[axis]:
            return f"{shape}: the model takes {argument.example.shape[axis]} channels on axis {axis}, not {shape[axis]}"
    return f"{shape}: its batch and length must go with the first argument's, as in the example"
