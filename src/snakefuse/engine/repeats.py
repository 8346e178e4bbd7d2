"""torch's calls in runs. A long run of small calls waits for the host, so at a size that keeps coming it is a graph.

Unlike the kernels' graphs, such a graph serves one exact size. It launches what torch would, and draws the same noise.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from snakefuse.engine.cuda_graphs import GraphMaker, is_capturing
from snakefuse.engine.plan import Plan
from snakefuse.graph.arguments import Size
from snakefuse.graph.trace import Call, refs_in

_FEWEST_CALLS = 16  # a replay costs as much as several
_REPEATS = 3  # in a row, of which the last is captured
_MOST_BYTES = 32 * 2**20  # of a run's results. Calls on larger tensors take the GPU as long as the host.

Calls: TypeAlias = Sequence[tuple[int, Call, Sequence[int]]]  # see Stage
CallTorch: TypeAlias = Callable[[Calls, dict[int, Any]], None]


class Run:
    def __init__(self, calls: Calls) -> None:
        self.calls = calls

    def __call__(self, call_torch: CallTorch, values: dict[int, Any], size: Size | None) -> None:
        """Adds its results to `values`. With no size, it will run again before they are used."""
        call_torch(self.calls, values)


class _Captured(NamedTuple):
    key: Hashable
    graph: torch.cuda.CUDAGraph
    inputs: dict[int, Tensor]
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
        inputs: dict[int, Tensor] = {}
        results = {index: values[index] for index in self._read}

        def launch() -> None:
            for index, value in results.items():
                if isinstance(value, Tensor):
                    inputs[index] = value.new_empty_strided(value.shape, value.stride())
            results.update(inputs)
            call_torch(self.calls, results)

        graph = self._graph_maker.capture(launch)
        return _Captured(key, graph, inputs, {index: results[index] for index in self._results})


def runs_of(plan: Plan) -> list[list[Run]]:
    """By stage."""
    device = plan.arguments.device
    may_replay = device.type == "cuda"
    return [
        [ReplayableRun(calls, device) if is_replayable and may_replay else Run(calls) for calls, is_replayable in stage]
        for stage in split_calls(plan)
    ]


def split_calls(plan: Plan) -> Iterator[list[tuple[Calls, bool]]]:
    """Each stage's runs, with whether they are worth a graph."""
    # The model's results must be fresh tensors, and may be views of whatever torch made them from.
    returned = set(refs_in(plan.results))
    for index, call, _ in reversed([each for stage in plan.stages for each in stage.calls]):
        returned.update(call.refs if index in returned else ())
    for stage in plan.stages:
        groups = groupby(stage.calls, lambda each: each[1].is_replayable and each[0] not in returned)
        runs = [([*calls], is_replayable) for is_replayable, calls in groups]
        yield [(calls, is_replayable and len(calls) >= _FEWEST_CALLS) for calls, is_replayable in runs]


def _is_dense(tensor: Tensor) -> bool:
    """Then a copy can have its strides, and so its results their layout, by which `randn_like` fills."""
    step = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != step:
            return False
        step *= size
    return True
