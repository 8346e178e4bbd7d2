"""The workspace of a model on a WebGPU adapter, whose memory is not torch's.

A stage is one upload, one submit and one read-back. A dispatch may not both read and write one of WebGPU's buffers, so
the activations lie in slots, and not in one arena.

Recording a large model takes as long as running it, and makes enough objects to set off Python's full collection, which
takes far longer. So a recording serves every shorter call too: its launches and transfers stop where the call does.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from snakefuse.backends import FORCEABLE
from snakefuse.backends.webgpu import WebGpuBackend
from snakefuse.backends.webgpu.commands import Commands
from snakefuse.backends.webgpu.gpu import ALIGNMENT, Gpu
from snakefuse.backends.webgpu.launch import Lengths
from snakefuse.backends.webgpu.memory import Array, Memory, Scratch, Span, bytes_of, host_bytes, upload
from snakefuse.frontends.torch.arguments import Size
from snakefuse.frontends.torch.length import Length
from snakefuse.frontends.torch.steps import Buffer, Operand, Window
from snakefuse.geometry import round_up
from snakefuse.runtime import memory
from snakefuse.runtime.binding import Binding, Bound
from snakefuse.runtime.lanes import one_by_one
from snakefuse.runtime.plan import Plan, Port
from snakefuse.runtime.replay import ArenaReplay, Replay
from snakefuse.runtime.workspace import Workspace

_DOUBLING_BYTES = 2**27  # while the slots are smaller, a recording has at least twice the capacity of the last
_GAP_BYTES = 2**16  # a smaller gap between two items is quicker to move than to leave out with a second copy


def workspace_for(
    plan: Plan, backend: str | None, parent: Workspace | None = None, kind: type[ArenaReplay] = ArenaReplay
) -> Workspace:
    """`kind` is for torch's memory. An AdapterReplay carries whatever history its plan has."""
    if backend and isinstance(forced := FORCEABLE[backend], WebGpuBackend):
        return AdapterWorkspace(plan, backend, parent, forced.gpu)
    return Workspace(plan, backend, parent, kind)


class AdapterWorkspace(Workspace):
    def __init__(self, plan: Plan, backend: str, parent: Workspace | None, gpu: Gpu) -> None:
        super().__init__(plan, backend, parent)
        turns = [one_by_one(range(len(stage.steps))) for stage in plan.stages]
        self._lives, self._scratch = memory.lifetimes(plan.stages, turns, in_place=False), Scratch(gpu)
        self._slots: list[Memory] = []
        tensors = (each for stage in plan.stages for step in stage.steps for each in (*step.operands, step.bias))
        constants = {id(each): each for each in tensors if isinstance(each, Tensor)}
        biases = {id(step.bias) for stage in plan.stages for step in stage.steps}
        signals = [
            each.view(1, 1, -1) if key in biases else each[(None,) * (3 - each.dim())].mT
            for key, each in constants.items()
        ]
        self._constants = dict(zip(constants, upload(gpu, signals), strict=True))

    @property
    def bytes(self) -> int:
        return sum(slot.size for slot in self._slots)

    def replay_for(self, size: Size) -> Replay:
        held = max((each.frames for each in self._replays if each.batch == size.batch), default=0)
        growth = 2 if size.frames > held and self.bytes < _DOUBLING_BYTES else 1
        return super().replay_for(Size(size.batch, max(size.frames, growth * held)))

    def _place(self, binding: Binding) -> Replay:
        sizes = {buffer: memory.bytes_of(info) for buffer, info in binding.infos.items()}
        tenants = memory.share_slots(sizes, self._lives)
        held = [slot.size for slot in self._slots]
        needed = list(map(max, zip_longest(held, (sizes[buffers[0]] for buffers in tenants), fillvalue=0)))
        if needed != held:
            self._release()  # the old ones go back first
            self._slots = [Memory(self._scratch.gpu, size) for size in needed]
        homes = {buffer: slot for slot, buffers in zip(self._slots, tenants, strict=False) for buffer in buffers}
        with torch.inference_mode(False):
            self._replays[binding.size] = AdapterReplay(binding, homes, self._constants, self._scratch)
        return self._replays[binding.size]

    def _release(self) -> None:
        super()._release()
        self._slots, self._scratch = [], Scratch(self._scratch.gpu)


class _Cargo(NamedTuple):
    """The rows of some buffers that a call uses, one after another in an upload or a read-back. All is in bytes."""

    spans: list[tuple[Span, int]]  # each with where it starts
    places: dict[Buffer, tuple[int, int]]  # where its first item starts, and the step to the next
    end: int


class _Trip(NamedTuple):
    """A stage. Up go the table of lengths, `carried` and the imports; back come the exports and `carried`."""

    commands: Commands
    inbox: Memory


class AdapterReplay(Replay):
    """`carried` is a stream's history, as a RunningReplay has it. Between pushes it stays on the host."""

    def __init__(
        self, binding: Binding, homes: dict[Buffer, Memory], constants: dict[int, Array], scratch: Scratch
    ) -> None:
        super().__init__(binding, torch.device("cpu"))
        self._homes, self._constants = homes, constants
        self._histories = [buffer for buffer in binding.infos if buffer.history]
        size = sum(self._history(buffer, 0, 0).size for buffer in self._histories)
        self.carried = host_bytes(binding.size.batch * size).view(binding.size.batch, size)
        self._carried_start = bytes_of(self._table.shape, torch.int32)
        self._imports_start = self._carried_start + bytes_of(self.carried.shape, torch.uint8)
        self._ports: dict[Port, tuple[int, bool]] = {}  # each one's stage, and whether it is an import
        self._imports: list[_Cargo] = []  # of each stage, at the current lengths
        self._exports: list[_Cargo] = []
        self._trips = [self._trip(number, scratch) for number in range(len(binding.stages))]
        self._upload: Tensor | None = None
        self._read_back = host_bytes(0)

    def set_lengths(self, frames: Sequence[int]) -> None:
        if frames != self._frames:
            self._frames, stages = (), self.binding.plan.stages  # in case this is cut short
            self._imports = [self._cargo(stage.imports, self._imports_start, max(frames)) for stage in stages]
            self._exports = [self._cargo(stage.exports, 0, max(frames)) for stage in stages]
            super().set_lengths(frames)

    def _run(self, stage: int) -> None:
        commands, inbox = self._trips[stage]
        if not self.binding.stages[stage] and not self.binding.plan.stages[stage].imports:
            return
        data, self._upload = self._upload_of(stage), None
        data[: self._table.nbytes] = self._table.view(-1).view(torch.uint8)
        data[self._carried_start :][: self.carried.numel()] = self.carried.view(-1)
        inbox.write(data)
        last_rows = [
            self._history(buffer, item, buffer.length.slope * quanta)
            for item, quanta in enumerate(self._frames if self._histories else ())
            for buffer in self._histories
        ]
        moves = [(Span(inbox, start, span.size), span.memory, span.start) for span, start in self._imports[stage].spans]
        exports = [span for span, _ in self._exports[stage].spans]
        self._read_back = commands.submit([*exports, *last_rows], moves, self._table.view(-1).tolist())
        self.carried.view(-1).copy_(self._read_back[len(self._read_back) - self.carried.numel() :])

    @torch.inference_mode(False)  # after an error it is left for the next call
    def _upload_of(self, stage: int) -> Tensor:
        if self._upload is None or len(self._upload) != self._imports[stage].end:
            self._upload = host_bytes(self._imports[stage].end)
        return self._upload

    def _memory_of(self, port: Port) -> tuple[Tensor, int]:
        (stage, is_import), dtype = self._ports[port], port.window.buffer.dtype
        data = self._upload_of(stage) if is_import else self._read_back
        return data.view(dtype), self._place_of(port)[0] // dtype.itemsize + self._array(port.window).offset

    def _tensor(self, port: Port, item: int, count: int, frames: int) -> Tensor:
        """On the host the items may lie closer together than on the adapter."""
        first, step = super()._tensor(port, 0, 1, frames), self._place_of(port)[1] // port.window.buffer.dtype.itemsize
        shape, strides = [*first.shape], [*first.stride()]
        if "b" in port.axes:
            shape[port.axes.index("b")], strides[port.axes.index("b")] = count, step
        return first.as_strided(shape, strides, first.storage_offset() + item * step)

    def _place_of(self, port: Port) -> tuple[int, int]:
        stage, is_import = self._ports[port]
        return (self._imports if is_import else self._exports)[stage].places[port.window.buffer]

    def _trip(self, number: int, scratch: Scratch) -> _Trip:
        stage, commands = self.binding.plan.stages[number], Commands(scratch)
        self._ports |= dict.fromkeys(stage.imports, (number, True)) | dict.fromkeys(stage.exports, (number, False))
        inbox = scratch.memory("inbox", self._cargo(stage.imports, self._imports_start, self.binding.size.frames).end)
        start = self._carried_start
        for item in range(self.binding.size.batch if self._histories else 0):
            for buffer in self._histories:
                first_rows = self._history(buffer, item, 0)
                commands.copy(Span(inbox, start, first_rows.size), first_rows.memory, first_rows.start)
                start += first_rows.size
        for bound in self.binding.stages[number]:
            self._record(commands, bound, inbox)
        return _Trip(commands, inbox)

    def _cargo(self, ports: Sequence[Port], start: int, frames: int) -> _Cargo:
        spans, places, batch = [], {}, self.binding.size.batch
        for buffer in dict.fromkeys(port.window.buffer for port in ports):
            item_bytes, _, row_bytes = (each * buffer.dtype.itemsize for each in self.binding.infos[buffer].strides)
            used = min(item_bytes, max(1, buffer.length.at_most(frames)) * row_bytes)
            if item_bytes - used < _GAP_BYTES or item_bytes % 4:  # a copy moves whole words
                count, size = 1, round_up((batch - 1) * item_bytes + used, ALIGNMENT)
                places[buffer] = start, item_bytes
            else:
                count, size = batch, round_up(used, ALIGNMENT)
                places[buffer] = start, size
            spans += [
                (Span(self._homes[buffer], item * item_bytes, size), start + item * size) for item in range(count)
            ]
            start += count * size
        return _Cargo(spans, places, start)

    def _history(self, buffer: Buffer, item: int, first_row: int) -> Span:
        item_bytes, _, row_bytes = (each * buffer.dtype.itemsize for each in self.binding.infos[buffer].strides)
        return Span(self._homes[buffer], item * item_bytes + first_row * row_bytes, buffer.history * row_bytes)

    def _record(self, commands: Commands, bound: Bound, inbox: Memory) -> None:
        step, batch = bound.step, self.binding.size.batch

        def lengths(length: Length, skipped: int = 0) -> Array:
            start = list(self.binding.rows).index(length) * self._table.shape[1] + skipped
            return Array(inbox, start, (1 + batch - skipped, 1, 1), (1, 0, 0), torch.int32)

        def operand(each: Operand) -> Array:
            if isinstance(each, Length):
                return lengths(each, skipped=1)  # the extent
            return self._array(each) if isinstance(each, Window) else self._constants[id(each)]

        operands = [operand(each) for each in (*step.operands, step.bias) if each is not None]
        outputs, ends = list(map(self._array, step.outputs)), Lengths(lengths(step.length), lengths(step.x.length))
        weights = {} if bound.weight is None else {"weight": bound.weight}
        bound.kernel.record(commands, self._array(step.x), operands, outputs, ends, **weights)

    def _array(self, window: Window) -> Array:
        info = self.binding.locate(window)[0]
        (items, columns, rows), (item, column, row) = info.shape, info.broadcast_strides(3)
        offset = window.row * info.strides[2] + window.start
        return Array(self._homes[window.buffer], offset, (items, rows, columns), (item, row, column), info.dtype)
