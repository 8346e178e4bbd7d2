"""The device of the back ends whose kernels take torch's tensors: on the CPU, and with CUDA graphs on a GPU."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from snakefuse import debug
from snakefuse.backends.cuda_graphs import CudaGraph, GraphMaker, Queued, has_graphs, in_launch_order, is_capturing
from snakefuse.backends.device import Commands, Copy, Counts, Device, KernelCall, Recording, Region
from snakefuse.backends.protocol import Ragged
from snakefuse.geometry import round_up
from snakefuse.ir.problem import TensorInfo

_GRAPH_LAUNCHES = 64  # which take about 3 ms to capture
_WORD = torch.int64


def torch_device(device: torch.device, skips_unused_rows: bool = True) -> Device:
    """On a GPU any kernel runs at a capacity, since that is what lets a few CUDA graphs serve every length."""
    return CudaDevice(device) if device.type == "cuda" else HostDevice(device, skips_unused_rows)


def upload(values: Sequence[int], target: Tensor) -> Tensor:
    """Without waiting for the device."""
    if is_capturing(target.device):
        # A captured copy would read the host's memory at each replay. A fill has its value among its arguments.
        for value, places in groupby(range(len(values)), key=values.__getitem__):
            first, *others = places
            target[first : first + 1 + len(others)].fill_(value)
        return target
    return target.copy_(torch.tensor(values, dtype=target.dtype, device="cpu"), non_blocking=True)


class HostDevice(Device):
    is_host = True

    def __init__(self, device: torch.device, skips_unused_rows: bool) -> None:
        self._device, self.skips_unused_rows = device, skips_unused_rows

    def allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def record(self, stages: Sequence[Commands], lengths: int, batch: int) -> Recording:
        return TorchRecording(stages, lengths, batch, self._device, None)


class CudaDevice(Device):
    overlap_bytes = 12 * 2**20  # a longer kernel gains too little for the memory

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.current_stream(device)  # of the latest call
        self._graph_maker = GraphMaker(device) if has_graphs(device) and not debug.level else None
        self._recordings = weakref.WeakSet[TorchRecording]()

    def allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def record(self, stages: Sequence[Commands], lengths: int, batch: int) -> Recording:
        if is_capturing(self._device):
            return TorchRecording(stages, lengths, batch, self._device, None)
        recording = TorchRecording(stages, lengths, batch, self._device, self._graph_maker)
        recording.keep_for(self._stream)  # its blocks may be from a call on another
        self._recordings.add(recording)
        return recording

    def begin_call(self) -> bool:
        if torch.cuda.is_current_stream_capturing():
            return False
        if torch._C._cuda_getCurrentRawStream(self._device.index) != self._stream.cuda_stream:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_stream(self._stream)
            for recording in self._recordings:
                recording.keep_for(stream)
            self._stream = stream
        return True


@dataclass
class _Segment:
    """As many launches as make one CUDA graph."""

    queue: list[Queued]
    has_run: bool = False
    graph: CudaGraph | None = None

    def launch(self) -> None:
        for each in self.queue:
            each.launch()


class TorchRecording(Recording):
    def __init__(
        self, stages: Sequence[Commands], lengths: int, batch: int, device: torch.device, graph_maker: GraphMaker | None
    ) -> None:
        self._graph_maker = graph_maker
        # Its rows start on 16 bytes, or Triton would compile for both alignments.
        self._table = torch.empty(lengths, round_up(1 + batch, 4), dtype=torch.int32, device=device)
        self._lengths, self._padding = self._table[:, : 1 + batch].unbind(), [0] * (self._table.shape[1] - 1 - batch)
        self._own = [self._table]  # its memory outside the blocks
        self._typed: dict[tuple[int, torch.dtype], Tensor] = {}  # the blocks, by their id
        self._views: dict[tuple[int, int, TensorInfo], Tensor] = {}
        self._inputs = [list(map(self._view, stage.inputs)) for stage in stages]
        self._outputs = [list(map(self._view, stage.outputs)) for stage in stages]
        self._segments = []
        for stage in stages:
            queue = list(map(self._queued, stage.steps))
            # On one stream the kernels' own order is the better, as each finds its input in the cache.
            queue = in_launch_order(queue) if graph_maker else queue
            starts = range(0, len(queue), _GRAPH_LAUNCHES)
            self._segments.append([_Segment(queue[start : start + _GRAPH_LAUNCHES]) for start in starts])

    def set_lengths(self, table: Sequence[Sequence[int]] | Tensor) -> None:
        if isinstance(table, Tensor):
            self._table[:, : table.shape[1]] = table
        else:
            upload([each for row in table for each in (*row, *self._padding)], self._table.view(-1))

    @property
    def table(self) -> Tensor:
        return self._table

    def inputs(self, stage: int) -> Sequence[Tensor]:
        return self._inputs[stage]

    def outputs(self, stage: int) -> Sequence[Tensor]:
        return self._outputs[stage]

    def replay(self, stage: int) -> None:
        """Capturing costs several times what launching does. So a first call only launches, which also loads the
        kernels, and each later call captures one more graph."""
        may_capture, is_captured = True, is_capturing(self._table.device)
        for segment in self._segments[stage]:
            if is_captured:  # by the caller, whose graph cannot launch ours
                segment.launch()
                continue
            if self._graph_maker and segment.has_run and may_capture and not segment.graph:
                segment.graph, may_capture = self._graph_maker.capture_queue(segment.queue), False
            if segment.graph:
                segment.graph.replay()
            else:
                segment.launch()
                segment.has_run = True

    @property
    def is_warm(self) -> bool:
        return not self._graph_maker or all(each.graph for stage in self._segments for each in stage)

    def keep_for(self, stream: torch.cuda.Stream) -> None:
        """So that torch reuses none of its memory while that stream may still read it."""
        for tensor in (*self._own, *self._typed.values()):
            tensor.record_stream(stream)

    def launcher(self, call: KernelCall) -> Callable[[], Any]:
        problem = call.bound.problem
        operands = [*call.weights, *map(self._operand, call.operands)]
        assert call.x.length is not None
        outputs = list(map(self._view, call.outputs, problem.outputs))
        ragged = Ragged(outputs, self._lengths[call.length], self._lengths[call.x.length])
        launch = partial(call.bound.kernel.run, self._view(call.x, problem.x), operands, ragged)
        return call.bound.timed(call.label)(launch) if debug.level else launch

    def _queued(self, step: KernelCall | Copy) -> Queued:
        return Queued(self._copier(step)) if isinstance(step, Copy) else Queued(self.launcher(step), step.assignment)

    def _copier(self, copy: Copy) -> Callable[[], Any]:
        """One launch for all the pieces, which lie in the one arena."""
        words, packed = self._as(copy.pieces[0].block, _WORD), self._view(copy.packed)[..., 0]
        columns = zip(*(each[1:] for each in copy.pieces), strict=True)
        numbers = [each // _WORD.itemsize for column in columns for each in column]
        starts, strides, sizes, steps = upload(numbers, words.new_empty(len(numbers))).chunk(4)
        pieces = torch.repeat_interleave(sizes, output_size=packed.shape[1])  # that each word is in
        first = torch.arange(len(pieces), device=words.device) + (starts + sizes - sizes.cumsum(0))[pieces]
        first = first + torch.arange(len(packed), device=words.device)[:, None] * strides[pieces]
        steps, lengths = steps[pieces], self._lengths[copy.length][1:, None]
        moves = any(each.step for each in copy.pieces)
        places = torch.empty_like(first) if moves else first
        self._own += [first, steps, places]

        def run() -> None:
            if moves:
                torch.addcmul(first, lengths, steps, out=places)
            if copy.packs:
                torch.take(words, places, out=packed)
            else:
                words.index_copy_(0, places.view(-1), packed.view(-1))

        return run

    def _operand(self, operand: Region | Counts | Tensor) -> Tensor:
        if isinstance(operand, Counts):
            return self._lengths[operand.length][1:, None, None]
        return self._view(operand) if isinstance(operand, Region) else operand

    def _view(self, region: Region, info: TensorInfo | None = None) -> Tensor:
        """`info` is its shape and strides, if a problem has them otherwise."""
        info = info or region.info
        view = self._views.get(key := (id(region.block), region.offset, info))
        if view is None:
            view = self._as(region.block, info.dtype).as_strided(info.shape, info.strides, region.offset)
            self._views[key] = view
        return view

    def _as(self, block: Tensor, dtype: torch.dtype) -> Tensor:
        if (key := (id(block), dtype)) not in self._typed:
            self._typed[key] = block.view(dtype)
        return self._typed[key]
