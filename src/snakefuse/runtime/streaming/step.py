"""One step or flush, for one number of rows and of frames. Around the kernels, it is torch's calls on small tensors.

    check     which rows are in order, and how far each moves
    load      their state and inputs go to the kernels' buffers
    kernels
    store     the audio is cut out, and the state of the rows that went well goes back

No slot changes before the last of these, and none reads a value on the host.
"""

from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.backends.cuda_graphs import CudaGraph, GraphMaker
from snakefuse.ir.length import ONE
from snakefuse.runtime.quiet import Floors
from snakefuse.runtime.replay import Replay
from snakefuse.runtime.streaming.noise import Noises, next_seed
from snakefuse.runtime.streaming.plan import StreamPlan
from snakefuse.runtime.streaming.positions import Positions
from snakefuse.runtime.streaming.state import Counters, State

Result = TypeVar("Result")


class Limits(NamedTuple):
    """What a chunk must keep to."""

    codes: Mapping[int, tuple[Tensor, Tensor]]  # by argument, the least and the most of each channel
    floors: Floors
    may_overflow: bool


class Request(NamedTuple):
    """A step's arguments. A tensor that is None takes its default."""

    chunks: Mapping[int, Tensor]  # by argument, as (rows or 1, channels, time)
    slots: Tensor
    start: Tensor | None = None
    frames: Tensor | None = None


class Context(NamedTuple):
    """What all the steps of one table share."""

    plan: StreamPlan
    limits: Limits
    state: State
    positions: Positions
    is_stale: Tensor  # nonzero if the model has changed, so that no stream may start


class _Rows(NamedTuple):
    """One entry for each row."""

    is_wrong: Tensor
    is_taken: Tensor
    slots: Tensor  # the spare one, unless it is taken
    sources: Tensor  # the blank one, if it starts
    before: Counters
    frames: Tensor
    position: Tensor  # in quanta
    quanta: Tensor
    ends: Tensor | None  # see Positions.ends
    chunks: dict[int, Tensor]  # with zeros past its frames, wherever those would be read
    any_wrong: Tensor


class Begun(NamedTuple):
    any_wrong: Tensor
    quanta: int  # that the kernels are to run for, at most
    held: dict[int, Tensor]  # what each row is to hold of its arguments
    rows: _Rows | None = None


class Step:
    def __init__(self, context: Context, replay: Replay, frames: int | None, graph_maker: GraphMaker | None) -> None:
        """With no `frames`, it is a flush."""
        self._context, self._replay, self._frames = context, replay, frames
        plan, rows, device = context.plan, replay.binding.size.batch, context.state.counters.device
        timeline = self._timeline = plan.timeline
        self._quanta, self._samples = timeline.bounds_of_flush() if frames is None else timeline.bounds_of_step(frames)
        self._index, self._start, self._given_frames = torch.zeros(3, rows, dtype=torch.int64, device=device)
        self._chunks = {
            port.index: torch.zeros(rows, port.channels, port.length.at(frames), dtype=torch.float32, device=device)
            for port in plan.inputs
            if frames is not None
        }
        self._noises = Noises(plan, self._quanta) if plan.noises else None
        self._replayed = _Replayed(self._begin, graph_maker), _Replayed(self._store, graph_maker)

    def __call__(self, request: Request, check: Callable[[Tensor], None] | None) -> tuple[Tensor, Tensor]:
        """The audio, as (rows, channels, time), and the samples, until the next call.

        `check` is given a boolean on the device as soon as it is known whether any row is wrong, and then none is
        taken. With no `check`, as in a caller's graph, the other rows are.
        """
        self._fill(request)
        begin, store = self._replayed if check else (self._begin, self._store)
        begun = begin(check is not None)
        if check:
            check(begun.any_wrong)
        if begun.quanta:
            self._replay.run(0)
        audio, samples = store(begun)
        return audio[: len(request.slots)], samples[: len(request.slots)]

    def _fill(self, request: Request) -> None:
        count = len(request.slots)
        if count < len(self._index):
            self._index.fill_(-1)
        self._index[:count].copy_(request.slots, non_blocking=True)
        for ours, given, default in (
            (self._start, request.start, 0),
            (self._given_frames, request.frames, self._frames),
        ):
            if given is not None:
                ours[:count].copy_(given, non_blocking=True)
            elif self._frames is not None:
                ours.fill_(default or 0)
        for index, chunk in self._chunks.items():
            chunk[:count].copy_(request.chunks[index])

    def _begin(self, is_all_or_none: bool) -> Begun:
        rows = self._check(is_all_or_none)
        quanta = int(rows.quanta.max()) if rows.quanta.is_cpu else self._quanta  # a GPU's kernels skip the rest
        return Begun(rows.any_wrong, quanta, self._load(rows, quanta), rows)

    def _check(self, is_all_or_none: bool) -> _Rows:
        (plan, limits, state, positions, is_stale), timeline = self._context, self._timeline
        slots, starts, frames = (
            self._index.clamp(-1, state.spare) % (state.spare + 1),
            self._start != 0,
            self._given_frames,
        )
        is_row, before = self._index != -1, Counters(*state.counters[slots].T)
        faults = [slots == state.spare, (slots[:, None] == slots).sum(1) > 1]
        faults += [
            frames.clamp(0, self._frames or 0) != frames,
            torch.where(starts, is_stale != 0, before.is_open == 0),
        ]
        if self._frames is None and plan.unplanned:
            faults.append(positions.is_unplanned(before.frames))

        chunks = dict(self._chunks)
        checked = chunks.keys() if limits.may_overflow else limits.codes.keys()
        for port in (each for each in plan.inputs if each.index in checked and each.index in chunks):
            is_given = _steps(chunks[port.index]) < frames[:, None, None] * port.length.slope + (port.length == ONE)
            chunk = chunks[port.index] = chunks[port.index].where(is_given, 0)
            if port.index in limits.codes:
                faults.append(((chunk.clamp(*limits.codes[port.index]) != chunk) & is_given).flatten(1).any(1))

        is_wrong = torch.stack(faults).any(0) & is_row
        any_wrong = is_wrong.any()
        is_taken = is_row & ~(any_wrong if is_all_or_none else is_wrong)
        slots, frames = slots.where(is_taken, state.spare), frames * is_taken
        seeds = before.seed.where(~starts, next_seed(before.seed)) if self._noises else before.seed
        before = before._replace(frames=before.frames * ~starts, seed=seeds, has_nan=before.has_nan * ~starts)
        position, ends = timeline.consumed(before.frames), None
        if self._frames is None:
            ends = positions.ends(before.frames) * (before.frames > 0)
            quanta = (timeline.last_quantum(ends[0]) - position).clamp_(0, self._quanta) * is_taken
        else:
            quanta = timeline.consumed(before.frames + frames) - position
        sources = slots.masked_fill(starts, state.blank)
        return _Rows(is_wrong, is_taken, slots, sources, before, frames, position, quanta, ends, chunks, any_wrong)

    def _load(self, rows: _Rows, quanta: int) -> dict[int, Tensor]:
        (_, _, state, positions, _), replay = self._context, self._replay
        if quanta:
            lengths, tables = positions.tables(rows.position, rows.quanta, rows.ends, rows.slots, rows.before.clock)
            replay.set_table(lengths)
            self._write(tables, quanta)
            if state.histories.shape[1]:
                torch.index_select(state.histories, 0, rows.sources, out=replay.state(is_input=True))
        before = rows.before
        return self._load_arguments(
            rows.chunks, rows.sources, before.frames, rows.frames, rows.position, before.seed, quanta
        )

    def _load_arguments(
        self,
        chunks: Mapping[int, Tensor],
        sources: Tensor,
        frames_before: Tensor,
        frames: Tensor,
        position: Tensor,
        seeds: Tensor,
        quanta: int,
    ) -> dict[int, Tensor]:
        (plan, _, state, _, _), timeline = self._context, self._timeline
        inputs, held = self._noises.draw(seeds, position) if self._noises else {}, {}
        for port in plan.inputs:
            index, rate, chunk = port.index, port.length.slope, chunks.get(port.index)
            if port.length == ONE:
                inputs[index] = held[index] = state.held[index][sources] if chunk is None else chunk
            elif index not in state.held:  # each frame is a quantum
                inputs[index] = frames.new_zeros(1, 1, 1) if chunk is None else chunk
                if timeline.start and chunk is not None and quanta:
                    inputs[index] = _window(chunk, (timeline.start + position - frames_before) * rate, quanta * rate)
            else:
                joined = state.held[index][sources]
                joined = joined if chunk is None else torch.cat([joined, chunk], 2)
                first = timeline.held_frames + timeline.start + position * timeline.quantum - frames_before
                inputs[index] = _window(joined, first * rate, quanta * timeline.quantum * rate)
                held[index] = _window(joined, frames * rate, timeline.held_frames * rate)
        if quanta:
            self._write(inputs, quanta)
        return held

    def _write(self, inputs: Mapping[int, Tensor], quanta: int) -> None:
        for index, value in inputs.items():
            if self._replay.has_port(index):
                target = self._replay.tensor(index, 0, len(self._index), quanta)
                target.copy_(value[..., : target.shape[2]])

    def _store(self, begun: Begun) -> tuple[Tensor, Tensor]:
        _, quanta, held, rows = begun
        assert rows
        (plan, limits, state, _, _), timeline, replay = self._context, self._timeline, self._replay
        first = rows.position * timeline.rate + timeline.first_sample
        samples = rows.quanta * timeline.rate
        if timeline.first_sample or rows.ends is not None:
            end = first + samples if rows.ends is None else (first + samples).minimum(rows.ends[0])
            samples = (end - first.clamp(min=0)).clamp_(min=0)
        if quanta:
            audio = replay.tensor(plan.output.index, 0, len(rows.slots), quanta)
            audio = _window(audio, first.neg().clamp_(min=0), self._samples) if timeline.first_sample else audio
            audio = F.pad(audio, (0, self._samples - audio.shape[2])) if audio.shape[2] != self._samples else audio
            audio = audio.where(_steps(audio) < samples[:, None, None], 0)
        else:
            audio = samples.new_zeros(len(samples), plan.output.channels, self._samples, dtype=torch.float32)
        has_run = quanta and state.histories.shape[1]
        histories = replay.state(is_input=False) if has_run else state.histories[rows.sources]

        has_failed, targets, has_nan = rows.is_wrong, rows.slots, rows.before.has_nan
        if limits.may_overflow:
            overflows, has_nan = self._range_faults(rows, held, audio, histories)
            has_failed, targets = has_failed | overflows, targets.masked_fill(overflows, state.spare)
            audio = audio.masked_fill(overflows[:, None, None], 0)
        is_open = torch.full_like(targets, self._frames is not None)
        after = Counters(
            is_open, rows.before.frames + rows.frames, rows.before.seed, has_nan, rows.before.clock + rows.quanta
        )
        state.counters.index_copy_(0, targets, torch.stack(after, 1))
        if self._frames is not None:
            state.histories.index_copy_(0, targets, histories)
            for index, value in held.items():
                state.held[index].index_copy_(0, targets, value)
        return audio, samples.masked_fill(has_failed, -1)

    def _range_faults(
        self, rows: _Rows, held: dict[int, Tensor], audio: Tensor, histories: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The rows that fp16 has failed, and those that have NaN from their input, which is no fault of its."""
        sums = [audio.sum((1, 2)), *(self._context.state.sums(histories) if self._frames is not None else ())]
        is_spoilt = ~torch.stack(sums).isfinite().all(0)
        given = [each.isnan().flatten(1).any(1) for each in rows.chunks.values()]
        is_excused = torch.stack([rows.before.has_nan != 0, *given]).any(0)
        has_nan, faults = is_spoilt & is_excused, is_spoilt & ~is_excused
        for each in held.values():
            has_nan = has_nan | each.isnan().flatten(1).any(1)
        for index, floor in self._context.limits.floors.items():
            if index in rows.chunks and rows.chunks[index].numel():
                peaks = rows.chunks[index].abs().amax((1, 2))
                faults = faults | (peaks > 0) & (peaks < floor)
        return faults & rows.is_taken, has_nan.long()


class _Replayed(Generic[Result]):
    """A function of tensors that stay where they are. From its second call on it is a CUDA graph, if it has a maker."""

    def __init__(self, function: Callable[..., Result], graph_maker: GraphMaker | None) -> None:
        self._function, self._graph_maker, self._has_run = function, graph_maker, False
        self._captured: tuple[CudaGraph, Result, tuple[Any, ...]] | None = None

    def __call__(self, *args: Any) -> Result:
        if not (self._graph_maker and self._has_run):
            result, self._has_run = self._function(*args), True
            return result
        if not self._captured or any(ours is not theirs for ours, theirs in zip(self._captured[2], args, strict=True)):
            results: list[Result] = []
            graph = self._graph_maker.capture(lambda: results.append(self._function(*args)))
            self._captured = graph, results[0], args
        self._captured[0].replay()
        return self._captured[1]


def _steps(signal: Tensor) -> Tensor:
    return torch.arange(signal.shape[2], device=signal.device)


def _window(signal: Tensor, firsts: Tensor, rows: int) -> Tensor:
    """So many rows of each item, from its own first on. Past either end they hold anything."""
    places = (torch.arange(rows, device=signal.device) + firsts[:, None]).clamp_(0, signal.shape[2] - 1)
    return signal.gather(2, places[:, None].expand(-1, signal.shape[1], -1))
