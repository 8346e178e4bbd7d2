"""Runs a plan's stages: torch's calls on tensors of their true size, and the kernels between them in the arena."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse.frontends.torch.arguments import Size
from snakefuse.frontends.torch.length import Length
from snakefuse.frontends.torch.sizes import BATCH
from snakefuse.frontends.torch.trace import OtherPathError, filled
from snakefuse.runtime.adapter import workspace_for
from snakefuse.runtime.alarm import Alarm
from snakefuse.runtime.plan import Plan
from snakefuse.runtime.repeats import Calls, runs_of


class _Share(NamedTuple):
    """The items that go through torch's calls together."""

    item: int  # the first
    size: Size
    values: dict[int, Any]


@dataclass(slots=True)
class Byproducts:
    """What a run leaves beside its results."""

    alarm: Alarm  # in fp16, raised if a tensor that the kernels hand to torch is not finite
    effects: Sequence[Any] = ()  # the values of the plan's


class Runner:
    def __init__(self, plan: Plan, backend: str | None) -> None:
        self.plan, self.backend, self.workspace = plan, backend, workspace_for(plan, backend)
        self.has_calls = any(stage.calls for stage in plan.stages)
        self.runs = runs_of(plan)  # of torch's calls, by stage
        self.may_leave_range = plan.precision == "fp16" and any(stage.steps for stage in plan.stages)
        self.obstacle = lru_cache(4096)(partial(_obstacle, plan))

    def get_ready(self, alarm: Alarm) -> None:
        """For calls like the example."""
        arguments = self.plan.arguments
        self.workspace.bind_ahead(arguments.size)
        with suppress(OtherPathError), self.workspace.borrow(arguments.size) as replay:
            while not replay.is_captured:
                self.run_batch(arguments.resized(arguments.size), arguments.size, (), Byproducts(alarm))

    def run_batch(
        self, args: Sequence[Any], size: Size, frames: Sequence[int] = (), made: Byproducts | None = None
    ) -> list[Any]:
        """The results' leaves, `size.frames` long. Items may be shorter only if the plan has no calls."""
        share = self._share(args, 0, size)
        self._run([share], size, frames or [size.frames] * size.batch, made)
        return self._results(share)

    def run_items(self, args: Sequence[Any], frames: Sequence[int], made: Byproducts | None = None) -> list[list[Any]]:
        """Each item's results. torch's calls see one item at a time, and the kernels all at once."""
        shares = [
            self._share(self.plan.arguments.item(args, item, count), item, Size(1, count))
            for item, count in enumerate(frames)
        ]
        self._run(shares, Size(len(frames), max(frames)), frames, made)
        return [self._results(share) for share in shares]

    def _share(self, args: Sequence[Any], item: int, size: Size) -> _Share:
        values = dict(enumerate(args))
        for index, value in self.plan.sizes.items():
            values[index] = _at(value, size)
        return _Share(item, size, values)

    def _results(self, share: _Share) -> list[Any]:
        constants = (each.clone() if isinstance(each, Tensor) else each for each in self.plan.results)
        return [filled(each, share.values) for each in constants]

    def _call_torch(self, size: Size, calls: Calls, values: dict[int, Any]) -> None:
        guesses = self.plan.guesses
        for index, call, dropped in calls:
            values[index] = call.run(values)
            if index in guesses and values[index] != _at(guesses[index], size):
                raise OtherPathError(f"a size in `{call.scope or 'forward'}` is not the one that was expected")
            for each in dropped:
                del values[each]

    def _run(self, shares: Sequence[_Share], size: Size, frames: Sequence[int], made: Byproducts | None) -> None:
        for count in set(frames):
            if obstacle := self.obstacle(count):
                raise OtherPathError(obstacle)
        with self.workspace.lock:
            replay = self.workspace.replay_for(size)
            replay.set_lengths(frames)
            for number, stage in enumerate(self.plan.stages):
                for share in shares:
                    for run in self.runs[number]:
                        run(
                            partial(self._call_torch, share.size),
                            share.values,
                            share.size if len(shares) == 1 else None,
                        )
                    for port in stage.imports:
                        replay.write(port, share.item, share.size, share.values[port.index])
                replay.run(number)
                for share in shares:
                    for port in stage.exports:
                        value = share.values[port.index] = replay.read(port, share.item, share.size)
                        if made and self.may_leave_range:
                            if port.dtype == torch.bool:  # which would not show it
                                value = replay.read(port, share.item, share.size, torch.float32)
                            made.alarm.unless_finite(value)
        if made and self.plan.effects:
            made.effects = [filled(each.value, shares[-1].values) for each in self.plan.effects]


def _obstacle(plan: Plan, frames: int) -> str:
    """Why the plan is not the model at this length, if it is not."""
    unmet = (reason for condition, reason in plan.conditions.items() if not condition.is_met(frames))
    return next(unmet, "") or next((reason for agrees, reason in plan.roundings if not agrees(frames)), "")


def _at(value: Any, size: Size) -> Any:
    return size.batch if value is BATCH else value.at(size.frames) if isinstance(value, Length) else value
