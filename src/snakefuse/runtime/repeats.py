"""torch's calls in runs. A long run of small calls waits for the host, so at a size that keeps coming it is a graph.

Unlike the kernels' graphs, such a graph serves one exact size. It launches what torch would. Its noise is drawn just
before it, into tensors of its own, since a graph's draws would need state that all of torch's graphs share.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from snakefuse.backends.cuda_graphs import CudaGraph, GraphMaker, has_graphs, is_capturing
from snakefuse.frontends.torch.trace import Call, refs_in
from snakefuse.ir.length import Size
from snakefuse.runtime.plan import ModelPlan

_FEWEST_CALLS = 16  # a replay costs as much as several
_REPEATS = 3  # in a row, of which the last is captured
_MOST_BYTES = 32 * 2**20  # of a run's results. Calls on larger tensors take the GPU as long as the host.

_FILLS = {"rand": "uniform_", "rand_like": "uniform_", "randn": "normal_", "randn_like": "normal_"}  # which draw alike

Calls: TypeAlias = Sequence[tuple[int, Call, Sequence[int]]]  # see TorchStage
CallTorch: TypeAlias = Callable[[Calls, dict[int, Any]], None]


class Run:
    def __init__(self, calls: Calls) -> None:
        self.calls = calls

    def __call__(self, call_torch: CallTorch, values: dict[int, Any], size: Size | None) -> None:
        """Adds its results to `values`. With no size, it will run again before they are used."""
        call_torch(self.calls, values)


class _Captured(NamedTuple):
    key: Hashable
    graph: CudaGraph
    inputs: dict[int, Tensor]
    noises: list[Callable[[], Tensor]]  # each fills a tensor that the graph reads
    results: dict[int, Any]  # until the next replay


class ReplayableRun(Run):
    """Keeps one graph: that of the latest size to repeat. Only the holder of the workspace may call it."""

    def __init__(self, calls: Calls, device: torch.device) -> None:
        super().__init__(calls)
        made, dropped = {index for index, _, _ in calls}, {each for _, _, indices in calls for each in indices}
        self._read = sorted({ref for _, call, _ in calls for ref in call.refs} - made)
        self._dropped, self._results = dropped - made, made - dropped
        self._device = device
        self._graph_maker = GraphMaker(device)  # its own, as the results outlive other graphs' replays
        self._latest: Hashable = None
        self._repeats = 0
        self.captured: _Captured | None = None

    def __call__(self, call_torch: CallTorch, values: dict[int, Any], size: Size | None) -> None:
        key = None if size is None or is_capturing(self._device) else self._key(values, size)
        repeats = self._repeats + 1 if key == self._latest else 1
        self._latest, self._repeats = key, 0
        if key and repeats >= _REPEATS and not (self.captured and self.captured.key == key):
            self.captured = None  # its memory goes to the next
            self.captured = self._capture(call_torch, values, key)
        if self.captured and self.captured.key == key:
            for index, tensor in self.captured.inputs.items():
                tensor.copy_(values[index])
            for draw in self.captured.noises:
                draw()
            self.captured.graph.replay()
            values.update(self.captured.results)
            for index in self._dropped:
                del values[index]
        else:
            call_torch(self.calls, values)
            if sum(getattr(values[index], "nbytes", 0) for index in self._results) > _MOST_BYTES:
                return
        self._repeats = repeats  # a run that raised does not count

    def _key(self, values: dict[int, Any], size: Size) -> Hashable:
        """All that the launches depend on, or None if a graph could not take these values."""
        key: list[Hashable] = [size, torch.get_default_dtype()]
        for value in map(values.__getitem__, self._read):
            if isinstance(value, Tensor) and value.device == self._device and _is_dense(value):
                key.append((value.shape, value.stride(), value.dtype))
            elif isinstance(value, (int, float)):
                key.append(repr(value))
            else:
                return None
        return tuple(key)

    @torch.inference_mode(False)  # a tensor made in that mode could not be written to outside it
    @torch.no_grad()
    def _capture(self, call_torch: CallTorch, values: dict[int, Any], key: Hashable) -> _Captured:
        read = {index: values[index] for index in self._read}
        inputs = {index: _like(value) for index, value in read.items() if isinstance(value, Tensor)}
        noises: dict[int, Tensor] = {}

        def undrawn(index: int, allocate: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            if index not in noises:
                noises[index] = allocate(*args, **kwargs)
            return noises[index]

        calls = []
        for index, call, dropped in self.calls:
            allocate = torch.empty_like if call.name.endswith("_like") else torch.empty
            calls.append(
                (index, call._replace(function=partial(undrawn, index, allocate)) if call.is_random else call, dropped)
            )
        call_torch(calls, read | inputs)  # which allocates the noises apart from the graph's temporaries
        results = read | inputs
        graph = self._graph_maker.capture(lambda: call_torch(calls, results))
        draws = [getattr(noises[index], _FILLS[call.name]) for index, call, _ in calls if call.is_random]
        return _Captured(key, graph, inputs, draws, {index: results[index] for index in self._results})


def runs_of(plan: ModelPlan) -> list[list[Run]]:
    """By stage."""
    device = plan.arguments.device
    may_replay = has_graphs(device)
    return [
        [ReplayableRun(calls, device) if is_replayable and may_replay else Run(calls) for calls, is_replayable in stage]
        for stage in split_calls(plan)
    ]


def split_calls(plan: ModelPlan) -> Iterator[list[tuple[Calls, bool]]]:
    """Each stage's runs, with whether they are worth a graph."""
    # The model's results must be fresh tensors, and may be views of whatever torch made them from.
    returned = set(refs_in([plan.results, [each.value for each in plan.effects]]))
    for index, call, _ in reversed([each for stage in plan.stages for each in stage.calls]):
        returned.update(call.refs if index in returned else ())
    for stage in plan.stages:
        groups = groupby(stage.calls, lambda each: _can_be_replayed(each[1]) and each[0] not in returned)
        runs = [([*calls], is_replayable) for is_replayable, calls in groups]
        yield [(calls, is_replayable and len(calls) >= _FEWEST_CALLS) for calls, is_replayable in runs]


def _can_be_replayed(call: Call) -> bool:
    return call.is_replayable and (not call.is_random or call.name in _FILLS)


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _is_dense(tensor: Tensor) -> bool:
    """Then a copy can have its strides, and so its results their layout, by which `randn_like` fills."""
    step = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != step:
            return False
        step *= size
    return True
