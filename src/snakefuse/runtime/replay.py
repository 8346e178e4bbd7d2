"""A binding in a device's memory, recorded and ready to run. This is all the same on every device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snakefuse.backends.device import Block, Commands, Copy, Counts, KernelCall, Piece, Region
from snakefuse.ir.graph import Value
from snakefuse.ir.length import FRAMES
from snakefuse.ir.ops.sources import RowCount, Weight
from snakefuse.ir.problem import TensorInfo
from snakefuse.ops.context import current_context, note_launch
from snakefuse.passes.memory import state_layout
from snakefuse.runtime.binding import Binding, BoundNode

_WORD = torch.int64


class Replay:
    """A graph with state has one stage. Its state comes in and goes out as one more tensor, unless the back end's
    own bookkeeping moves it."""

    def __init__(self, binding: Binding, blocks: Sequence[Block]) -> None:
        self.binding, self._blocks, storage = binding, blocks, binding.executable.storage
        self._table_rows = {length: row for row, length in enumerate(storage.margins)}
        self._frames: Sequence[int] = ()
        self._ports = {  # each one's value, its stage, whether it is an input, and its number among those
            port: (value, number, ports is stage.inputs, place)
            for number, stage in enumerate(storage.stages)
            for ports in (stage.inputs, stage.outputs)
            for place, (port, value) in enumerate(ports.items())
        }
        self.views: dict[object, Any] = {}  # for callers to keep their views of the ports in, until `set_lengths`
        self.commands = [
            Commands(
                list(map(self._region, stage.inputs.values())),
                list(map(self._call, nodes)),
                list(map(self._region, stage.outputs.values())),
            )
            for stage, nodes in zip(storage.stages, binding.stages, strict=True)
        ]
        if storage.states and not binding.executable.bookkeeping:
            self.commands = [self._with_state(*self.commands)]
        self.recording = binding.executable.device.record(self.commands, len(self._table_rows), binding.size.batch)

    def set_lengths(self, frames: Sequence[int]) -> None:
        """Each item's."""
        if frames == self._frames:
            return
        table = []
        for length, margin in self.binding.executable.storage.margins.items():
            counts = [length.at(each) for each in frames]
            table.append([min(max(counts) + margin, self.binding.shapes.rows[length]), *counts])
        self._frames = ()  # in case this is cut short, by an interrupt or a fork
        self.views.clear()
        self.recording.set_lengths(table)
        self._frames = frames

    def set_table(self, lengths: Tensor) -> None:
        """In place of `set_lengths`: each item's rows for each of the storage's lengths, unseen by the host."""
        self.recording.set_lengths(torch.cat([lengths.amax(1, keepdim=True), lengths], 1))

    def has_port(self, port: int) -> bool:
        return port in self._ports

    def tensor(self, port: int, item: int, count: int, frames: int) -> Tensor:
        """(count, channels, rows), of the items from this one on: an input to fill, or an output after a run."""
        value, stage, is_input, place = self._ports[port]
        whole = (self.recording.inputs if is_input else self.recording.outputs)(stage)[place]
        shape, strides = (count, value.channels, value.length.at(frames)), whole.stride()
        return whole.as_strided(shape, strides, whole.storage_offset() + item * strides[0])

    def state(self, is_input: bool) -> Tensor:
        """(batch, words): to fill before a step, or to keep after one."""
        return (self.recording.inputs if is_input else self.recording.outputs)(0)[-1][..., 0]

    def run(self, stage: int) -> None:
        self.recording.replay(stage)
        if current_context().recordings:
            for launch in filter(None, (each.bound.launch for each in self.binding.stages[stage])):
                note_launch(launch)

    @property
    def arena(self) -> Block:
        """Of a device that has one."""
        (block,) = self._blocks
        return block

    def state_pieces(self) -> tuple[list[Piece], list[Piece]]:
        """Before the kernels, the state goes to the first rows of its buffers. After them it is taken from the last."""
        first_rows, last_rows = list[Piece](), list[Piece]()
        for part in state_layout(self.binding.executable.storage):
            for pieces, buffer in ((first_rows, part.first), (last_rows, part.last)):
                block, offset, (_, (item, _, row), dtype, _), _ = self._region(buffer)
                offset, item, row = (each * dtype.itemsize for each in (offset, item, row))
                step = buffer.length.slope * row * (pieces is last_rows)
                pieces.append(Piece(block, offset, item, part.rows * row, step))
        return first_rows, last_rows

    def _with_state(self, stage: Commands) -> Commands:
        first_rows, last_rows = self.state_pieces()
        batch, size = self.binding.size.batch, sum(each.size for each in first_rows)
        words, frames = size // _WORD.itemsize, self._table_rows[FRAMES]
        block = self.binding.executable.device.allocate(batch * size)
        state = Region(block, 0, TensorInfo((batch, words, 1), (words, 1, words), _WORD))
        steps = [Copy(first_rows, state, False, frames), *stage.steps, Copy(last_rows, state, True, frames)]
        return Commands([*stage.inputs, state], steps, [*stage.outputs, state])

    def _call(self, each: BoundNode) -> KernelCall:
        node = each.node
        operands = list(map(self._operand, node.inputs[1 + node.op.weight_count :]))
        x, outputs = self._region(node.inputs[0]), list(map(self._region, node.outputs))
        length = self._table_rows[node.length]
        return KernelCall(each.bound, node.label, x, each.weights, operands, outputs, length, each.assignment)

    def _operand(self, value: Value) -> Region | Counts | Tensor:
        if isinstance(value.op, RowCount):
            return Counts(self._table_rows[value.op.of])
        weights = self.binding.executable.graph.weights
        return weights[value.op.key] if isinstance(value.op, Weight) else self._region(value)

    def _region(self, value: Value) -> Region:
        binding = self.binding
        block, start = binding.placement.places[binding.executable.storage.homes[value].buffer]
        info, offset = binding.shapes.locate(value)
        return Region(self._blocks[block], start // info.dtype.itemsize + offset, info, self._table_rows[value.length])
