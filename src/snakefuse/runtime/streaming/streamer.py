"""Advances any number of streams in one batched step, and decodes their ends."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse.frontends.torch.trace import tensors_in
from snakefuse.geometry import ceil_div
from snakefuse.ir.length import ONE, Length, Size
from snakefuse.runtime.codes import CodeRange
from snakefuse.runtime.executable import Executable
from snakefuse.runtime.ports import Port
from snakefuse.runtime.quiet import Floors, is_too_quiet, peaks
from snakefuse.runtime.runner import Runner
from snakefuse.runtime.streaming.plan import plan_stream
from snakefuse.runtime.workspace import Workspace, capacity_for

# A longer chunk goes through in pieces whose activations take about this much for each item.
_PIECE_BYTES = 512 * 2**20


@dataclass
class StreamState:
    """One stream, whose items move together."""

    batch: int
    frames_consumed: int  # the frame up to which the step graph has had the input
    frames: int = 0  # that were pushed
    samples_emitted: int = 0  # rows of the output that were handed out
    inputs: dict[int, Any] = field(default_factory=dict)  # the arguments and the noises, by their index in the trace
    inputs_from: int = 0  # the frame at which those begin
    history: Tensor | None = None
    is_too_quiet: bool = False  # for fp16: its latest chunk

    def copy(self) -> "StreamState":
        """No tensor is ever changed in place, so a push on the copy leaves this one as it was."""
        return replace(self, inputs=dict(self.inputs), is_too_quiet=False)


class _Source(NamedTuple):
    axis: int
    length: Length


class Streamer:
    def __init__(self, runner: Runner, floors: Floors, codes: Sequence[CodeRange]) -> None:
        self._codes = codes
        self._runner, self.arguments, self._floors = runner, runner.plan.arguments, floors
        self._plan, model = plan_stream(runner.plan), runner.workspace.executable
        timing = self._timing = self._plan.timing
        self._workspace = Workspace(Executable(self._plan.step, model.target, model))
        self._ready, self._axis = self._plan.ready, self._plan.output.axes.index("t")
        self._rate = timing.rate(self._ready)
        self.lookahead = max(0, ceil_div(-max(self._ready.offsets), self._ready.slope))

        imports = [port for stage in runner.plan.stages for port in stage.imports]
        (step,) = self._workspace.executable.storage.stages
        self._step_imports = [port for port in imports if port.index in step.inputs]
        self._noises = [port for port in imports if port.index in self._plan.noises]
        described = enumerate(self.arguments.each)
        self._sources = {index: _Source(each.time_axis or 0, each.length) for index, each in described if each.length}
        timed = (port for port in self._noises if port.length != ONE)
        self._sources |= {port.index: _Source(port.axes.index("t"), port.length) for port in timed}
        small, large = (self._workspace.binding(Size(1, quanta)) for quanta in (4, 64))
        small.compile_ahead()
        self.piece = max(1, _PIECE_BYTES * 60 // (large.bytes - small.bytes + 1)) * timing.quantum  # in frames
        if not model.device.is_host:
            with self._workspace.borrow(small.size) as replay:  # or the first push would compile what is left
                replay.set_lengths([small.size.frames])
                replay.run(0)

    def begin(self, batch: int) -> StreamState:
        return StreamState(batch, self._timing.start)

    def adopt(self, state: StreamState, emitted: int) -> StreamState:
        """A stream of the same model at another precision, which had handed out so many rows. It starts again from the
        frames that it has kept, which reach back as far as any later row does."""
        skipped = state.inputs_from // self._timing.quantum * self._rate
        return StreamState(
            state.batch, self._timing.start, state.frames - state.inputs_from, emitted - skipped, state.inputs
        )

    def advance(self, states: Sequence[StreamState]) -> list[Tensor]:
        """For each stream, the new rows that its frames determine, with the axes of the kernels' output."""
        firsts = [self._ready.at(state.frames_consumed) for state in states]
        pieces = self._run(states)

        # What the step graph makes is wrong near the start, and at first comes too early to be handed out.
        timing, openings = self._timing, {}
        for number, (state, first) in enumerate(zip(states, firsts, strict=True)):
            end = max(0, self._ready.at(state.frames_consumed)) if state.frames >= self._plan.least_frames else 0
            steady = min(end, max(timing.first_steady_row, first, state.samples_emitted))
            if state.samples_emitted < steady:
                decoded = state.frames_consumed - (end - steady) // self._rate * timing.quantum
                openings[number] = state, max(decoded, self._plan.least_frames), slice(state.samples_emitted, steady)
            pieces[number] = self._cut(
                pieces[number], slice(steady - first, end - first) if steady < end else slice(0, 0)
            )
            state.samples_emitted = end
        for number, opening in zip(openings, self._decode(list(openings.values())), strict=True):
            pieces[number] = torch.cat([opening, pieces[number]], self._axis)
        return pieces

    def out_of_range(self, states: Sequence[StreamState], pieces: Sequence[Tensor]) -> list[int]:
        """Which of these streams fp16 has failed. NaN in the input is no fault of the precision's."""
        if not self._runner.may_leave_range or not pieces:
            return []
        if len(pieces) == 1:
            sums = [pieces[0].sum(dtype=torch.float32).item()]
        else:
            sums = torch.stack(torch._foreach_norm(list(pieces), 1, dtype=torch.float32)).tolist()
        return [
            number
            for number, (state, total) in enumerate(zip(states, sums, strict=True))
            if state.is_too_quiet
            or not (math.isfinite(total) or any(each.isnan().any() for each in tensors_in(state.inputs)))
        ]

    def flush(self, states: Sequence[StreamState], whole: Callable[[Sequence[Any]], Tensor]) -> list[Tensor]:
        """The rest of each, as the model gives it. `whole` decodes a stream that is too short for the plan."""
        ends = {number: state for number, state in enumerate(states) if self._is_planned(state)}
        skipped = (
            state.samples_emitted - state.inputs_from // self._timing.quantum * self._rate for state in ends.values()
        )
        jobs = [(state, state.frames, slice(first, None)) for state, first in zip(ends.values(), skipped, strict=True)]
        pieces = dict(zip(ends, map(self.finished, self._decode(jobs)), strict=True))
        return [
            pieces[number]
            if number in ends
            else whole([state.inputs[each] for each in range(len(self.arguments.each))])
            for number, state in enumerate(states)
        ]

    def rows(self, frames: int) -> int:
        """Of the full decode."""
        return self._plan.output.length.at(frames)

    def empty(self, batch: int, rows: int = 0) -> Tensor:
        port = self._plan.output
        shape = port.arranged(batch, port.channels, rows)
        return torch.empty(shape, dtype=port.dtype, device=self.arguments.device)

    def finished(self, piece: Tensor) -> Tensor:
        """As the model would return it."""
        rows = piece.shape[self._axis]
        if self._plan.ending and rows < 2:  # `squeeze` must not take the time axis
            piece = torch.cat([piece, self.empty(len(piece), 2)], self._axis)
        for call in self._plan.ending:
            piece = call.run({call.refs[0]: piece})
        return piece.narrow(self.time_axis, 0, rows) if rows < 2 else piece

    @property
    def time_axis(self) -> int:
        """Of a finished piece, counted from the end."""
        axes = next(filter(None, self._runner.plan.result_axes))
        return axes.index("t") - len(axes)

    def take(self, state: StreamState, args: Sequence[Any], frames: int) -> None:
        """A chunk, and the noise that goes with it."""
        for codes in self._codes:
            codes.check(args)
        values = dict(enumerate(args))
        state.is_too_quiet = any(is_too_quiet(peaks(args[index]), floor) for index, floor in self._floors.items())
        for port in self._noises:
            length = port.length
            if length != ONE or not state.inputs:
                rows = max(0, length.at(state.frames + frames)) - (
                    max(0, length.at(state.frames)) if state.inputs else 0
                )
                draw = getattr(torch, self._plan.noises[port.index].removesuffix("_like"))
                shape = port.arranged(state.batch, port.channels, rows)
                values[port.index] = draw(shape, dtype=port.dtype, device=self.arguments.device)
        for index, value in values.items():
            if index in self._sources and index in state.inputs:
                state.inputs[index] = torch.cat([state.inputs[index], value], self._sources[index].axis)
            else:
                state.inputs[index] = value.clone() if isinstance(value, Tensor) else value
        state.frames += frames

    def _is_planned(self, state: StreamState) -> bool:
        """Whether the model's graph takes the stream's length."""
        return all(condition.is_met(state.frames) for condition in self._runner.plan.conditions)

    def _run(self, states: Sequence[StreamState]) -> list[Tensor]:
        quanta = [(state.frames - state.frames_consumed) // self._timing.quantum for state in states]
        moving = [(state, count) for state, count in zip(states, quanta, strict=True) if count]
        if not moving:
            return [self.empty(state.batch) for state in states]
        firsts, counts = _items([(state.batch, count) for state, count in moving], 0)
        with self._workspace.borrow(Size(len(counts), max(counts))) as replay:
            replay.set_lengths(counts)
            histories = replay.state(is_input=True)
            for (state, count), item in zip(moving, firsts, strict=True):
                end = state.frames_consumed + count * self._timing.quantum
                for port in self._step_imports:
                    port.write(
                        replay, item, Size(state.batch, count), self._between(state, port, state.frames_consumed, end)
                    )
                if state.history is None:
                    state.history = histories.new_zeros(state.batch, histories.shape[1])
                state.frames_consumed = end
            held = [state.history for state, _ in moving if state.history is not None]
            torch.cat(held, out=histories[: sum(map(len, held))])
            replay.run(0)
            pieces, histories = {}, replay.state(is_input=False)
            for (state, count), item in zip(moving, firsts, strict=True):
                state.history = histories[item : item + state.batch].clone()
                pieces[id(state)] = self._plan.output.read(replay, item, Size(state.batch, count))
        return [
            pieces[id(state)] if count else self.empty(state.batch) for state, count in zip(states, quanta, strict=True)
        ]

    def _decode(self, jobs: Sequence[tuple[StreamState, int, slice]]) -> list[Tensor]:
        """With the model's graph: some rows of what each stream has kept, up to a frame."""
        if not jobs:
            return []
        sizes = [Size(state.batch, end - state.inputs_from) for state, end, _ in jobs]
        firsts, counts = _items(sizes, sizes[0].frames)
        with self._runner.workspace.borrow(Size(len(counts), max(counts))) as replay:
            replay.set_lengths(counts)
            for number, stage in enumerate(self._runner.plan.stages):
                for (state, end, _), item, size in zip(jobs, firsts, sizes, strict=True):
                    for port in stage.imports:
                        port.write(replay, item, size, self._between(state, port, None, end))
                if stage.imports:
                    replay.run(number)
                if self._plan.output in stage.exports:
                    wholes = [self._plan.output.read(replay, *each) for each in zip(firsts, sizes, strict=True)]
        return [self._cut(whole, rows) for whole, (*_, rows) in zip(wholes, jobs, strict=True)]

    def _between(self, state: StreamState, port: Port, first: int | None, end: int) -> Tensor:
        """The rows of a source that these frames add. With no first frame, all that are kept up to the end."""
        value: Tensor = state.inputs[port.index]
        if port.index not in self._sources:
            return value
        axis, length = self._sources[port.index]
        origin = self._origin(state, length)
        start, stop = 0 if first is None else length.at(first) - origin, length.at(end) - origin
        rows = value.narrow(axis, max(start, 0), max(stop, 0) - max(start, 0))
        if start >= 0:
            return rows
        shape = [*value.shape[:axis], min(stop, 0) - start, *value.shape[axis + 1 :]]
        return torch.cat([value.new_zeros(shape), rows], axis)

    def forget(self, state: StreamState) -> None:
        """Keep the frames that the step graph has yet to see, and those that the stream's end will need."""
        timing = self._timing
        quanta = min(
            (state.samples_emitted - timing.first_steady_row) // self._rate,
            (state.frames - self._plan.least_frames) // timing.quantum,
            *(each.length.at(state.frames_consumed) // timing.rate(each.length) for each in self._sources.values()),
        )
        dropped = quanta - state.inputs_from // timing.quantum
        if dropped > 0:
            for index, (axis, length) in self._sources.items():
                value, rows = state.inputs[index], dropped * timing.rate(length)
                state.inputs[index] = value.narrow(axis, rows, value.shape[axis] - rows)
            state.inputs_from += dropped * timing.quantum

    def _origin(self, state: StreamState, length: Length) -> int:
        return state.inputs_from // self._timing.quantum * self._timing.rate(length)

    def _cut(self, piece: Tensor, rows: slice) -> Tensor:
        return piece[(*[slice(None)] * self._axis, rows)]


def _items(sizes: Sequence[tuple[int, int]], idle: int) -> tuple[list[int], list[int]]:
    """Each stream's first item, and each item's frames. Idle items fill the batch up to a size on the ladder."""
    firsts: list[int] = []
    counts: list[int] = []
    for batch, frames in sizes:
        firsts.append(len(counts))
        counts += [frames] * batch
    return firsts, counts + [idle] * (capacity_for(len(counts)) - len(counts) if len(counts) > 4 else 0)
