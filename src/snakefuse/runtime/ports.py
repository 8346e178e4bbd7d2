"""Where a tensor passes between torch and the kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snakefuse.frontends.torch.trace import OtherPathError
from snakefuse.ir.length import Length, Size
from snakefuse.runtime.replay import Replay


@dataclass(frozen=True, eq=False)
class Port:
    """A port of the graph, and the tensor that the model has there."""

    index: int  # in the trace
    channels: int
    length: Length
    axes: str  # see frontends.torch.views.View
    dtype: torch.dtype
    order: tuple[int, ...]  # of its axes in memory
    is_pooled: bool = False  # the tensor has the mean of the items' values

    def arranged(self, batch: int, channels: int, time: int) -> tuple[int, ...]:
        """These sizes or strides, in the order of the tensor's axes."""
        return tuple((batch, channels, time, 1)["bct1".index(axis)] for axis in self.axes)

    def as_signal(self, value: Tensor) -> Tensor:
        """A view of the tensor as (batch, channels, time), with one entry along an axis that it lacks."""
        places = [self.axes.find(axis) for axis in "bct"]
        shape, strides = ([each[at] if at >= 0 else 1 for at in places] for each in (value.shape, value.stride()))
        return value.as_strided(shape, strides)

    def from_signal(self, signal: Tensor) -> Tensor:
        return signal.as_strided(self.arranged(*signal.shape), self.arranged(*signal.stride()))

    def write(self, replay: Replay, item: int, size: Size, value: Tensor) -> None:
        """`size.batch` items from this one on. A value with one item stands for them all."""
        target = self._view(replay, item, *size)
        if value.shape != target.shape and value.shape != self._view(replay, item, 1, size.frames).shape:
            raise OtherPathError("a tensor from torch has another shape than its input's length foretold")
        target.copy_(value)
        for other in range(item + 1, item + size.batch) if "b" not in self.axes else ():
            self._view(replay, other, 1, size.frames).copy_(value)

    def read(self, replay: Replay, item: int, size: Size, dtype: torch.dtype | None = None) -> Tensor:
        """A fresh tensor, laid out as the model's own was, since `randn_like` fills in the order of memory."""
        source = self._view(replay, item, *size)
        fresh = torch.empty_permuted(source.shape, self.order, dtype=dtype or self.dtype, device=source.device)
        return fresh.copy_(replay.tensor(self.index, item, *size).mean() if self.is_pooled else source)

    def _view(self, replay: Replay, item: int, count: int, frames: int) -> Tensor:
        view = replay.views.get(key := (self, item, count, frames))
        if view is None:
            view = replay.views[key] = self.from_signal(replay.tensor(self.index, item, count, frames))
        return view
