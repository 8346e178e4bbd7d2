"""Runs a plan's stages: torch's calls on tensors of their true size, and the kernels between them at a capacity."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse.backends.alarm import Alarm
from snakefuse.frontends.torch.partition import Hollow
from snakefuse.frontends.torch.sizes import size_at
from snakefuse.frontends.torch.trace import OtherPathError, filled
from snakefuse.ir.length import Size
from snakefuse.runtime.executable import Executable
from snakefuse.runtime.plan import ModelPlan
from snakefuse.runtime.repeats import Calls, runs_of
from snakefuse.runtime.shapes import Target
from snakefuse.runtime.workspace import Workspace


class _Group(NamedTuple):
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
    def __init__(self, plan: ModelPlan, backend: str | None) -> None:
        target = Target(plan.arguments.device, backend, plan.precision == "tf32", plan.arguments.size)
        self.plan, self.workspace = plan, Workspace(Executable(plan.graph, target))
        self.has_calls = any(stage.calls for stage in plan.stages)
        self.runs = runs_of(plan)  # of torch's calls, by stage
        self.may_leave_range = plan.precision == "fp16" and any(node.is_kernel for node in plan.graph.nodes)
        self.obstacle = lru_cache(4096)(partial(_obstacle, plan))

    def get_ready(self, alarm: Alarm, at_other_lengths: bool) -> None:
        """For calls like the example."""
        arguments = self.plan.arguments
        self.workspace.bind_ahead(at_other_lengths)
        with suppress(OtherPathError), self.workspace.borrow(arguments.size) as replay:
            while not replay.recording.is_warm:
                self.run_batch(arguments.resized(arguments.size), arguments.size, (), Byproducts(alarm))

    def run_batch(
        self, args: Sequence[Any], size: Size, frames: Sequence[int] = (), made: Byproducts | None = None
    ) -> list[Any]:
        """The results' leaves, `size.frames` long. Items may be shorter only if the plan has no calls."""
        group = self._group(args, 0, size)
        self._run([group], size, frames or [size.frames] * size.batch, made)
        return self._results(group)

    def run_items(self, args: Sequence[Any], frames: Sequence[int], made: Byproducts | None = None) -> list[list[Any]]:
        """Each item's results. torch's calls see one item at a time, and the kernels all at once."""
        groups = [
            self._group(self.plan.arguments.item(args, item, count), item, Size(1, count))
            for item, count in enumerate(frames)
        ]
        self._run(groups, Size(len(frames), max(frames)), frames, made)
        return [self._results(group) for group in groups]

    def _group(self, args: Sequence[Any], item: int, size: Size) -> _Group:
        values = dict(enumerate(args))
        for index, value in self.plan.sizes.items():
            values[index] = value.at(size) if isinstance(value, Hollow) else size_at(value, size)
        return _Group(item, size, values)

    def _results(self, group: _Group) -> list[Any]:
        constants = (each.clone() if isinstance(each, Tensor) else each for each in self.plan.results)
        return [filled(each, group.values) for each in constants]

    def _call_torch(self, size: Size, calls: Calls, values: dict[int, Any]) -> None:
        guesses = self.plan.guesses
        for index, call, dropped in calls:
            values[index] = call.run(values)
            if index in guesses and values[index] != size_at(guesses[index], size):
                raise OtherPathError(f"a size in `{call.scope or 'forward'}` is not the one that was expected")
            for each in dropped:
                del values[each]

    def _run(self, groups: Sequence[_Group], size: Size, frames: Sequence[int], made: Byproducts | None) -> None:
        for count in set(frames):
            if obstacle := self.obstacle(count):
                raise OtherPathError(obstacle)
        with self.workspace.lock:
            replay = self.workspace.replay_for(size)
            replay.set_lengths(frames)
            for number, stage in enumerate(self.plan.stages):
                for group in groups:
                    for run in self.runs[number]:
                        run(
                            partial(self._call_torch, group.size),
                            group.values,
                            group.size if len(groups) == 1 else None,
                        )
                    for port in stage.imports:
                        port.write(replay, group.item, group.size, group.values[port.index])
                if stage.imports:
                    replay.run(number)
                for group in groups:
                    for port in stage.exports:
                        value = group.values[port.index] = port.read(replay, group.item, group.size)
                        if made and self.may_leave_range:
                            if port.dtype == torch.bool:  # which would not show it
                                value = port.read(replay, group.item, group.size, torch.float32)
                            made.alarm.unless_finite(value)
        if made and self.plan.effects:
            made.effects = [filled(each.value, groups[-1].values) for each in self.plan.effects]


def _obstacle(plan: ModelPlan, frames: int) -> str:
    """Why the plan is not the model at this length, if it is not."""
    unmet = (reason for condition, reason in plan.conditions.items() if not condition.is_met(frames))
    return next(unmet, "") or next((reason for agrees, reason in plan.roundings if not agrees(frames)), "")
