"""What `lengths=` adds: its checks, and results that are padded to the longest item."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snakefuse.ir.length import Size

ResultAxes = Sequence[str | None]  # as a plan has them


def checked_lengths(lengths: Tensor | Sequence[int], size: Size) -> list[int]:
    frames = lengths.tolist() if hasattr(lengths, "tolist") else lengths
    if not isinstance(frames, (list, tuple)) or not all(type(each) is int for each in frames):
        raise TypeError(f"lengths must be a list or a 1-D tensor of integers, got {frames!r:.60}")
    if len(frames) != size.batch:
        raise ValueError(f"lengths has {len(frames)} values, but the batch has {size.batch} items")
    for count in frames:
        if not 1 <= count <= size.frames:
            raise ValueError(f"each length must lie between 1 and the input's {size.frames} frames, got {count}")
    return list(frames)


def timed_result(result_axes: ResultAxes) -> int:
    """Which of the results' leaves the returned lengths count."""
    for index, axes in enumerate(result_axes):
        if axes and "t" in axes:
            return index
    raise ValueError("lengths= needs a model whose result has a time axis")


def with_batch(result_axes: ResultAxes) -> list[str | None]:
    """For a model captured with one item alone, where the batch looks like any axis of size 1, or is squeezed away."""
    return [axes and "b" + axes.removeprefix("1") for axes in result_axes]


def stacked(result_axes: ResultAxes, items: Sequence[Sequence[Any]]) -> tuple[list[Any], list[int]]:
    """The leaves of the batch's result, from those of each item's, and the lengths."""
    columns = [
        [_with_batch_axis(each, axes) for each in column] if axes else column
        for column, axes in zip(zip(*items, strict=True), result_axes, strict=True)
    ]
    timed = timed_result(result_axes)
    axis = (result_axes[timed] or "").index("t")
    return list(map(_joined, columns, result_axes)), [each.shape[axis] for each in columns[timed]]


def _with_batch_axis(value: Tensor, axes: str) -> Tensor:
    return value.unsqueeze(axes.index("b")) if value.dim() < len(axes) else value


def _joined(values: Sequence[Any], axes: str | None) -> Any:
    if not axes or "b" not in axes:
        if isinstance(values[0], Tensor) and len(values) > 1 and (not axes or "t" in axes):
            raise ValueError("lengths= needs results whose axes are batch, channels and time")
        return values[0]
    shape = [max(sizes) for sizes in zip(*(each.shape for each in values), strict=True)]
    shape[axes.index("b")] = len(values)
    whole = values[0].new_zeros(shape)
    for target, value in zip(torch.split(whole, 1, axes.index("b")), values, strict=True):
        target[tuple(map(slice, value.shape))] = value
    return whole
