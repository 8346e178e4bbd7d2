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

    item: int  # the first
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

    def get_ready(self) -> None:
        """For calls like the example."""
        arguments = self.plan.arguments
        self.workspace.bind_ahead(arguments.size)
        if not self._obstacle(arguments.size.frames):
            with self.workspace.borrow(arguments.size) as replay:
                while not replay.is_captured:
                    self.run_batch(arguments.resized(arguments.size), arguments.size)

    def run_batch(self, args: Sequence[Any], size: Size, frames: Sequence[int] = ()) -> list[Any]:
        """The results' leaves, `size.frames` long. Items may be shorter only if the plan has no calls."""
        share = self._share(args, 0, size)
        self._run([share], frames or [size.frames] * size.batch)
        return self._results(share)

    def run_items(self, args: Sequence[Any], frames: Sequence[int]) -> list[list[Any]]:
        """Each item's results. torch's calls see one item at a time, and the kernels all at once."""
        shares = [
            self._share(self.plan.arguments.item(args, item, count), item, Size(1, count))
            for item, count in enumerate(frames)
        ]
        self._run(shares, frames)
        return [self._results(share) for share in shares]

    def _share(self, args: Sequence[Any], item: int, size: Size) -> _Share:
        values = dict(enumerate(args))
        for index, value in self.plan.sizes.items():
            values[index] = (
                size.batch if value is BATCH else value.at(size.frames) if isinstance(value, Length) else value
            )
        return _Share(item, size, values)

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
    value, (batch, frames) = share.values[port.index], share.size
    target = replay.tensor(port, share.item, batch, frames)
    if value.shape != target.shape and value.shape != replay.tensor(port, share.item, 1, frames).shape:
        raise OtherPathError(f"a tensor from torch has the shape {tuple(value.shape)}, not {tuple(target.shape)}")
    target.copy_(value)
    for item in range(share.item + 1, share.item + batch) if "b" not in port.axes else ():
        replay.tensor(port, item, 1, frames).copy_(value)


def _export(replay: Replay, port: Port, share: _Share) -> Tensor:
    """Laid out as the model's own was, since `randn_like` fills in the order of memory."""
    source = replay.tensor(port, share.item, *share.size)
    return torch.empty_permuted(source.shape, port.order, dtype=port.dtype, device=source.device).copy_(source)
