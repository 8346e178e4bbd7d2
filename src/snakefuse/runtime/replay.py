"""A binding on an arena: its tensors, its table of lengths, and its CUDA graphs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from snakefuse.backends.protocol import Problem, Ragged, TensorInfo
from snakefuse.frontends.torch.arguments import Size
from snakefuse.frontends.torch.length import Length
from snakefuse.frontends.torch.steps import Operand, Window
from snakefuse.frontends.torch.trace import OtherPathError
from snakefuse.geometry import round_up
from snakefuse.ops.context import current_context, note_launch
from snakefuse.runtime.binding import Binding, Bound
from snakefuse.runtime.cuda_graphs import Graph, GraphMaker, Queued, is_capturing
from snakefuse.runtime.lanes import Turn
from snakefuse.runtime.plan import Port

_GRAPH_LAUNCHES = 64  # which take about 3 ms to capture


def upload(values: Sequence[int], target: Tensor) -> Tensor:
    """Without waiting for the device."""
    if is_capturing(target.device):
        # A captured copy would read the host's memory at each replay. A fill has its value among its arguments.
        for value, places in groupby(range(len(values)), key=values.__getitem__):
            first, *others = places
            target[first : first + 1 + len(others)].fill_(value)
        return target
    return target.copy_(torch.tensor(values, dtype=target.dtype, device="cpu"), non_blocking=True)


@dataclass
class _Stretch:
    queue: list[Queued]
    has_run: bool = False
    graph: Graph | None = None

    def launch(self) -> None:
        for each in self.queue:
            each.launch()


class Replay(ABC):
    """A binding with memory to run in. torch's tensors come in and go out through its ports."""

    def __init__(self, binding: Binding, device: torch.device) -> None:
        self.binding = binding
        # One row for each length. They start on 16 bytes, or Triton would compile for both alignments.
        self._table = torch.empty(
            len(binding.rows), round_up(1 + binding.size.batch, 4), dtype=torch.int32, device=device
        )
        self._frames: Sequence[int] = ()

    def write(self, port: Port, item: int, size: Size, value: Tensor) -> None:
        """`size.batch` items from this one on. A value with one item stands for them all."""
        target = self._tensor(port, item, *size)
        if value.shape != target.shape and value.shape != self._tensor(port, item, 1, size.frames).shape:
            raise OtherPathError("a tensor from torch has another shape than its input's length foretold")
        target.copy_(value)
        for other in range(item + 1, item + size.batch) if "b" not in port.axes else ():
            self._tensor(port, other, 1, size.frames).copy_(value)

    def read(self, port: Port, item: int, size: Size, dtype: torch.dtype | None = None) -> Tensor:
        """A fresh tensor, laid out as the model's own was, since `randn_like` fills in the order of memory."""
        source = self._tensor(port, item, *size)
        return torch.empty_permuted(source.shape, port.order, dtype=dtype or port.dtype, device=source.device).copy_(
            source
        )

    def set_lengths(self, frames: Sequence[int]) -> None:
        if frames == self._frames:
            return
        table = []
        for length, margin in self.binding.plan.margins.items():
            counts = [length.at(each) for each in frames]
            extent = min(max(counts) + margin, self.binding.rows[length])
            table += [extent, *counts, *counts[-1:] * (self._table.shape[1] - 1 - len(counts))]
        self._frames = ()  # in case this is cut short, by an interrupt or a fork
        upload(table, self._table.view(-1))
        self._frames = frames

    def run(self, stage: int) -> None:
        self._run(stage)
        if current_context().recordings:
            for bound in self.binding.stages[stage]:
                note_launch(bound.launch)

    @property
    def is_captured(self) -> bool:
        """Whether later calls have nothing left to prepare."""
        return True

    @abstractmethod
    def _run(self, stage: int) -> None: ...

    @abstractmethod
    def _memory_of(self, port: Port) -> tuple[Tensor, int]:
        """A tensor whose storage holds its window, and the element there at which that starts."""

    def _tensor(self, port: Port, item: int, count: int, frames: int) -> Tensor:
        window, (memory, offset) = port.window, self._memory_of(port)
        strides = self.binding.locate(window)[0].strides
        shape = port.arranged((count, window.channels, window.length.at(frames), 1))
        return memory.as_strided(shape, port.arranged((*strides, 1)), offset + item * strides[0])


class ArenaReplay(Replay):
    def __init__(self, binding: Binding, arena: Tensor, graph_maker: GraphMaker | None) -> None:
        super().__init__(binding, arena.device)
        self._graph_maker = graph_maker
        self._typed = {dtype: arena.view(dtype) for dtype in (torch.float16, torch.bfloat16, torch.float32)}
        self._views: dict[tuple[TensorInfo, int], Tensor] = {}
        self._port_views: dict[tuple[Port, int, int, int], Tensor] = {}  # at the current lengths
        rows = self._table[:, : 1 + binding.size.batch]
        self._lengths: dict[Length, Tensor] = dict(zip(binding.rows, rows, strict=True))
        self._own = [self._table]  # its memory outside the arena
        self._stretches = [
            [_Stretch(stage[start : start + _GRAPH_LAUNCHES]) for start in range(0, len(stage), _GRAPH_LAUNCHES)]
            for stage in map(self._queue, binding.stages, binding.turns)
        ]

    def keep_for(self, stream: torch.cuda.Stream) -> None:
        """So that torch reuses none of its memory while that stream may still read it."""
        for tensor in self._own:
            tensor.record_stream(stream)

    def set_lengths(self, frames: Sequence[int]) -> None:
        if frames != self._frames:
            self._port_views.clear()
            super().set_lengths(frames)

    def _run(self, stage: int) -> None:
        """Capturing costs several times what launching does. So a first call only launches, which also loads the
        kernels, and each later call captures one more graph."""
        may_capture = True
        for stretch in self._stretches[stage]:
            if self._graph_maker and stretch.has_run and may_capture and not stretch.graph:
                stretch.graph, may_capture = self._graph_maker.capture_queue(stretch.queue), False
            if stretch.graph:
                stretch.graph.replay()
            else:
                stretch.launch()
                stretch.has_run = True

    @property
    def is_captured(self) -> bool:
        return not self._graph_maker or all(each.graph for stage in self._stretches for each in stage)

    def _memory_of(self, port: Port) -> tuple[Tensor, int]:
        return self._typed[port.window.buffer.dtype], self.binding.locate(port.window)[1]

    def _tensor(self, port: Port, item: int, count: int, frames: int) -> Tensor:
        view = self._port_views.get(key := (port, item, count, frames))
        if view is None:
            view = self._port_views[key] = super()._tensor(*key)
        return view

    def _queue(self, stage: Sequence[Bound], turns: Sequence[Turn]) -> list[Queued]:
        # On one stream the steps' own order is the better, as each finds its input in the cache.
        ordered = turns if self._graph_maker else sorted(turns)
        return [Queued(self._launcher(stage[turn.step]), turn) for turn in ordered]

    def _launcher(self, bound: Bound) -> Callable[[], Any]:
        step, problem = bound.step, bound.problem
        x = self._located(step.x, problem.x)
        operands = [self._operand(each) for each in step.operands]
        outputs = list(map(self._located, step.outputs, problem.outputs))
        ragged = Ragged(outputs, self._lengths[step.length], self._lengths[step.x.length])
        weights = (bound.weight, step.bias) if isinstance(problem, Problem) else ()
        return partial(bound.kernel.run, x, *weights, operands, ragged)

    def _operand(self, operand: Operand) -> Tensor:
        if isinstance(operand, Length):
            return self._lengths[operand][1:, None, None]
        return self._located(operand, self.binding.locate(operand)[0]) if isinstance(operand, Window) else operand

    def _located(self, window: Window, info: TensorInfo) -> Tensor:
        offset = self.binding.locate(window)[1]
        view = self._views.get((info, offset))
        if view is None:
            view = self._views[info, offset] = self._typed[info.dtype].as_strided(info.shape, info.strides, offset)
        return view
