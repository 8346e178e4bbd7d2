"""A model's memory and queue on an adapter, whose memory is not torch's.

A stage is one upload, one submit and one read-back. Recording a large model takes as long as running it, and makes
enough objects to set off Python's full collection, which takes far longer. So a recording serves every shorter call
too: its launches and transfers stop where the call does.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse import debug
from snakefuse.backends import device
from snakefuse.backends.device import Copy, Counts, KernelCall, Region
from snakefuse.backends.webgpu.commands import Commands, Move
from snakefuse.backends.webgpu.gpu import ALIGNMENT, Gpu
from snakefuse.backends.webgpu.launch import Lengths
from snakefuse.backends.webgpu.memory import Array, Memory, Scratch, Span, bytes_of, host_bytes, upload
from snakefuse.geometry import round_up

_GAP_BYTES = 2**16  # a smaller gap between two items is quicker to move than to leave out with a second copy


class WebGpuDevice(device.Device):
    has_arena = False  # a dispatch may not both read and write one of WebGPU's buffers
    shares_memory = False
    doubling_bytes = 2**27

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._scratch = gpu, Scratch(gpu)
        self._constants: dict[Tensor, Array] = {}

    def allocate(self, size: int) -> Memory:
        return Memory(self._gpu, size)

    def record(self, stages: Sequence[device.Commands], lengths: int, batch: int) -> device.Recording:
        calls = [step for stage in stages for step in stage.steps if isinstance(step, KernelCall)]
        used = dict.fromkeys(each for call in calls for each in call.operands if isinstance(each, Tensor))
        if new := [each for each in used if each not in self._constants]:
            signals = [each[(None,) * (3 - each.dim())].mT for each in new]
            self._constants.update(zip(new, upload(self._gpu, signals), strict=True))
        return WebGpuRecording(stages, (lengths, 1 + batch), self._constants, self._scratch)

    def forget_blocks(self) -> None:
        self._scratch = Scratch(self._gpu)


class _Transfer(NamedTuple):
    """The rows of some regions that are in use, one after another in the host's memory."""

    data: Tensor  # bytes
    spans: list[tuple[Span, int]]  # each with where it starts in `data`
    tensors: list[Tensor]  # the regions, as views of `data`


class WebGpuRecording(device.Recording):
    """The table of lengths goes up at the head of each stage's upload, and is read where it lands."""

    def __init__(
        self,
        stages: Sequence[device.Commands],
        table_shape: tuple[int, int],
        constants: dict[Tensor, Array],
        scratch: Scratch,
    ) -> None:
        self._stages, self._table_shape, self._constants = stages, table_shape, constants
        self._table_bytes = bytes_of(table_shape, torch.int32)
        self._table: Sequence[Sequence[int]] = ()
        self._transfers: dict[tuple[int, bool], _Transfer] = {}  # at the current lengths, by stage and if it goes up
        self._inboxes: list[Memory] = []
        self._submits: list[list[tuple[Commands, KernelCall | None]]] = []  # by stage; to be timed, each call has one
        for stage in stages:
            sizes = (bytes_of((each.info.shape[0], each.info.strides[0]), each.info.dtype) for each in stage.inputs)
            inbox = scratch.memory("inbox", self._table_bytes + sum(sizes))
            submits: list[tuple[Commands, KernelCall | None]] = [(Commands(scratch), None)]
            for step in stage.steps:
                if isinstance(step, KernelCall):
                    submits += [(Commands(scratch), step)] * bool(debug.level)
                    self._record(submits[-1][0], step, inbox)
            self._inboxes.append(inbox)
            self._submits.append(submits + [(Commands(scratch), None)] * bool(debug.level))

    def set_lengths(self, table: Sequence[Sequence[int]] | Tensor) -> None:
        if (rows := table.tolist() if isinstance(table, Tensor) else table) != self._table:
            self._transfers, self._table = {}, rows

    def inputs(self, stage: int) -> Sequence[Tensor]:
        return self._transfer(stage, goes_up=True).tensors

    def outputs(self, stage: int) -> Sequence[Tensor]:
        return self._transfer(stage, goes_up=False).tensors

    def replay(self, stage: int) -> None:
        up, down, inbox = self._transfer(stage, True), self._transfer(stage, False), self._inboxes[stage]
        lengths = [each for row in self._table for each in row]
        up.data.numpy().view("int32")[: len(lengths)] = lengths
        inbox.write(up.data)
        copies = [step for step in self._stages[stage].steps if isinstance(step, Copy)]
        before: list[Move] = [(Span(inbox, start, span.size), span.memory, span.start) for span, start in up.spans]
        before += [move for copy in copies if not copy.packs for move in self._moves(copy)]
        after = [move for copy in copies if copy.packs for move in self._moves(copy)]

        *earlier, (last, _) = self._submits[stage]
        for commands, call in earlier:
            with call.bound.timed(call.label) if call else nullcontext():
                commands.submit(host_bytes(4), [(Span(inbox, 0, 4), 0)], before, lengths=lengths)  # which waits
            before = []
        last.submit(down.data, down.spans, before, after, lengths)

    @torch.inference_mode(False)  # a tensor made in that mode could not be written to outside it
    def _transfer(self, stage: int, goes_up: bool) -> _Transfer:
        if (stage, goes_up) in self._transfers:
            return self._transfers[stage, goes_up]
        spans, layouts, start = [], [], self._table_bytes * goes_up
        for region in self._stages[stage].inputs if goes_up else self._stages[stage].outputs:
            (batch, channels, rows), (item, _, row), dtype, _ = region.info
            rows = rows if region.length is None else max(1, *self._table[region.length][1:])
            first, used = region.offset * dtype.itemsize, ((rows - 1) * row + channels) * dtype.itemsize
            step = item * dtype.itemsize
            if step - used < _GAP_BYTES:
                parts = [(first, (batch - 1) * step + used)]
            else:
                parts, step = [(first + each * step, used) for each in range(batch)], used
            spans += [(Span(region.block, at, size), start + number * step) for number, (at, size) in enumerate(parts)]
            layouts.append((dtype, (batch, channels, rows), (step // dtype.itemsize, 1, row), start // dtype.itemsize))
            start += round_up((batch - 1) * step + used, ALIGNMENT)
        data = host_bytes(start)
        tensors = [data.view(dtype).as_strided(shape, strides, offset) for dtype, shape, strides, offset in layouts]
        return self._transfers.setdefault((stage, goes_up), _Transfer(data, spans, tensors))

    def _moves(self, copy: Copy) -> Iterator[Move]:
        place = 0
        for item, length in enumerate(self._table[copy.length][1:]):
            for block, start, item_stride, size, step in copy.pieces:
                start += item * item_stride + step * length
                if copy.packs:
                    yield Span(block, start, size), copy.packed.block, place
                else:
                    yield Span(copy.packed.block, place, size), block, start
                place += size

    def _record(self, commands: Commands, call: KernelCall, inbox: Memory) -> None:
        def lengths(row: int | None, skipped: int = 0) -> Array:
            assert row is not None
            width = self._table_shape[1]
            return Array(inbox, row * width + skipped, (width - skipped, 1, 1), (1, 0, 0), torch.int32)

        def operand(each: Region | Counts | Tensor) -> Array:
            if isinstance(each, Counts):
                return lengths(each.length, skipped=1)  # the extent
            return _array(each) if isinstance(each, Region) else self._constants[each]

        kernel: Any = call.bound.kernel
        operands, ends = (
            [*call.weights, *map(operand, call.operands)],
            Lengths(*map(lengths, (call.length, call.x.length))),
        )
        kernel.record(commands, _array(call.x), operands, list(map(_array, call.outputs)), ends)


def _array(region: Region) -> Array:
    (items, columns, rows), (item, column, row) = region.info.shape, region.info.broadcast_strides(3)
    return Array(region.block, region.offset, (items, rows, columns), (item, row, column), region.info.dtype)
