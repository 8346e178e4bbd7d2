"""A binding on an arena: its tensors, its table of lengths, and a CUDA graph for each stage."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from snakefuse.backends.protocol import Problem, Ragged, TensorInfo
from snakefuse.engine.binding import Binding, Bound
from snakefuse.geometry import round_up
from snakefuse.graph.length import Length
from snakefuse.graph.steps import Operand, Window
from snakefuse.ops.context import current_context, note_launch


def upload(values: Sequence[int], target: Tensor) -> Tensor:
    """Without waiting for the device."""
    if target.is_cuda and torch.cuda.is_current_stream_capturing():
        # A captured copy would read the host's memory at each replay. A fill has its value among its arguments.
        for value, places in groupby(range(len(values)), key=values.__getitem__):
            first, *others = places
            target[first : first + 1 + len(others)].fill_(value)
        return target
    return target.copy_(torch.tensor(values, dtype=target.dtype, device="cpu"), non_blocking=True)


class GraphMaker:
    """Graphs that run one at a time, and so share the memory of their few temporaries."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._first: torch.cuda.CUDAGraph | None = None  # a pool lasts as long as one of its graphs

    def capture(self, launch: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # torch.cuda.graph would also wait for the device and empty torch's caches, which takes tens of milliseconds.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._first.pool() if self._first else None, capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        self._first = self._first or graph
        return graph


class Replay:
    def __init__(self, binding: Binding, arena: Tensor, graph_maker: GraphMaker | None) -> None:
        self.binding, self._arena, self._graph_maker = binding, arena, graph_maker
        self._typed: dict[torch.dtype, Tensor] = {}
        self._views: dict[tuple[TensorInfo, int], Tensor] = {}
        width = 1 + binding.size.batch
        # Each row starts on 16 bytes, or Triton would compile for both alignments.
        self._table = arena.new_empty(len(binding.rows), round_up(width, 4), dtype=torch.int32)
        self._lengths: dict[Length, Tensor] = dict(zip(binding.rows, self._table[:, :width], strict=True))
        self._frames: Sequence[int] = ()
        self._launchers = [[self._launcher(bound) for bound in stage] for stage in binding.stages]
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def tensor(self, window: Window) -> Tensor:
        """(batch, channels, capacity)"""
        return self._view(*self.binding.locate(window))

    def set_lengths(self, frames: Sequence[int]) -> None:
        if frames == self._frames:
            return
        table = []
        for length, margin in self.binding.plan.margins.items():
            counts = [length.at(each) for each in frames]
            extent = min(max(counts) + margin, self.binding.rows[length])
            table += [extent, *counts, *counts[-1:] * (self._table.shape[1] - 1 - len(counts))]
        upload(table, self._table.view(-1))
        self._frames = frames

    def run(self, stage: int) -> None:
        """A binding's first call launches one by one: that loads its kernels, and makes the shorter stall."""
        if self.binding.has_run:
            self.capture(stage)
        if stage in self._graphs:
            self._graphs[stage].replay()
        else:
            self._launch(stage)
        if current_context().recordings:
            for bound in self.binding.stages[stage]:
                note_launch(bound.launch)

    def capture(self, stage: int) -> None:
        if self._graph_maker and self._launchers[stage] and stage not in self._graphs:
            self._graphs[stage] = self._graph_maker.capture(partial(self._launch, stage))

    def _launch(self, stage: int) -> None:
        for launcher in self._launchers[stage]:
            launcher()

    def _launcher(self, bound: Bound) -> Callable[[], Any]:
        step, problem = bound.step, bound.problem
        x = self._located(step.x, problem.x)
        operands = [self._operand(each) for each in step.operands]
        outputs = list(map(self._located, step.outputs, problem.outputs))
        ragged = Ragged(outputs, self._lengths[step.length], self._lengths[step.x.buffer.length])
        weights = (bound.weight, step.bias) if isinstance(problem, Problem) else ()
        return partial(bound.kernel.run, x, *weights, operands, ragged)

    def _operand(self, operand: Operand) -> Tensor:
        if isinstance(operand, Length):
            return self._lengths[operand][1:, None, None]
        return self.tensor(operand) if isinstance(operand, Window) else operand

    def _located(self, window: Window, info: TensorInfo) -> Tensor:
        return self._view(info, self.binding.locate(window)[1])

    def _view(self, info: TensorInfo, offset: int) -> Tensor:
        view = self._views.get((info, offset))
        if view is None:
            if info.dtype not in self._typed:
                self._typed[info.dtype] = self._arena.view(info.dtype)
            view = self._views[info, offset] = self._typed[info.dtype].as_strided(info.shape, info.strides, offset)
        return view
