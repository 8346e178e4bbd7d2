"""Runs a plan's stages: torch's calls on tensors of their true size, and the kernels between them in the arena."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse.engine.plan import Plan, Port
from snakefuse.engine.replay import Replay
from snakefuse.engine.workspace import Workspace
from snakefuse.graph.arguments import Size
from snakefuse.graph.length import Length
from snakefuse.graph.sizes import BATCH
from snakefuse.graph.trace import OtherPathError, filled


class _Share(NamedTuple):
    """The items that go through torch's calls together."""

    items: slice
    size: Size
    values: dict[int, Any]


class Runner:
    def __init__(self, plan: Plan, backend: str | None) -> None:
        self.plan, self.workspace = plan, Workspace(plan, backend)
        self.has_calls = any(stage.calls for stage in plan.stages)
        conditions = plan.conditions.items()
        self._obstacle = lru_cache(4096)(
            lambda frames: next((why for c, why in conditions if not c.is_met(frames)), "")
        )

    def run_batch(self, args: Sequence[Any], size: Size, frames: Sequence[int]) -> list[Any]:
        """The results' leaves, `size.frames` long. Items may be shorter only if the plan has no calls."""
        share = self._share(args, slice(None), size)
        self._run([share], frames)
        return self._results(share)

    def run_items(self, args: Sequence[Any], frames: Sequence[int]) -> list[list[Any]]:
        """Each item's results. torch's calls see one item at a time, and the kernels all at once."""
        shares = [
            self._share(self.plan.arguments.item(args, item, count), slice(item, item + 1), Size(1, count))
            for item, count in enumerate(frames)
        ]
        self._run(shares, frames)
        return [self._results(share) for share in shares]

    def _share(self, args: Sequence[Any], items: slice, size: Size) -> _Share:
        values = dict(enumerate(args))
        for index, value in self.plan.sizes.items():
            values[index] = (
                size.batch if value is BATCH else value.at(size.frames) if isinstance(value, Length) else value
            )
        return _Share(items, size, values)

    def _results(self, share: _Share) -> list[Any]:
        results: list[Any] = filled(self.plan.results, share.values)
        return results

    def _run(self, shares: Sequence[_Share], frames: Sequence[int]) -> None:
        for count in set(frames):
            if obstacle := self._obstacle(count):
                raise OtherPathError(obstacle)
        with self.workspace.borrow(Size(len(frames), max(frames))) as replay:
            replay.set_lengths(frames)
            for number, stage in enumerate(self.plan.stages):
                for share in shares:
                    for index, call, dropped in stage.calls:
                        share.values[index] = call.run(share.values)
                        for each in dropped:
                            del share.values[each]
                    for port in stage.imports:
                        _import(replay, port, share)
                replay.run(number)
                for share in shares:
                    for port in stage.exports:
                        share.values[port.index] = _export(replay, port, share)


def _import(replay: Replay, port: Port, share: _Share) -> None:
    value, shape = share.values[port.index], port.shape(*share.size)
    if [*value.shape] != shape and [*value.shape] != port.shape(1, share.size.frames):
        raise OtherPathError(f"a tensor from torch has the shape {tuple(value.shape)}, not {tuple(shape)}")
    _buffer_of(replay, port, share).copy_(_as_signal(value, port.axes))


def _export(replay: Replay, port: Port, share: _Share) -> Tensor:
    """Laid out as the model's own was, since `randn_like` fills in the order of memory."""
    buffer = _buffer_of(replay, port, share)
    value = torch.empty_permuted(port.shape(*share.size), port.order, dtype=port.dtype, device=buffer.device)
    _as_signal(value, port.axes).copy_(buffer if "b" in port.axes else buffer[:1])
    return value


def _buffer_of(replay: Replay, port: Port, share: _Share) -> Tensor:
    return replay.tensor(port.window)[share.items, :, : port.window.buffer.length.at(share.size.frames)]


def _as_signal(value: Tensor, axes: str) -> Tensor:
    """A (batch, channels, time) view."""
    if axes == "bct":
        return value
    places = [axes.find(axis) for axis in "bct"]
    shape = [value.shape[place] if place >= 0 else 1 for place in places]
    return value.as_strided(shape, [value.stride(place) if place >= 0 else 0 for place in places])
