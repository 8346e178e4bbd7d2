"""What `slots()` returns: a server's step. This file checks its arguments, and says what was wrong with them."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from snakefuse.backends.cuda_graphs import is_capturing
from snakefuse.frontends.torch.trace import OtherPathError
from snakefuse.runtime.calling import checked_arguments, plain_torch
from snakefuse.runtime.streaming.noise import new_seeds
from snakefuse.runtime.streaming.state import Counters
from snakefuse.runtime.streaming.step import Request
from snakefuse.runtime.streaming.streamer import Streamer
from snakefuse.runtime.streaming.streams import Flatten
from snakefuse.runtime.streaming.table import RejectedError

PerRow: TypeAlias = Tensor | Sequence[int]


class Slots:
    """Fixed device memory for so many streams. Each row of a step's chunk belongs to the stream in one slot.

    A wrong row raises, and then no stream changes. Inside a CUDA graph of the caller's nothing can raise: there such a
    row answers -1 samples and changes nothing, as does anywhere a row that is out of fp16's range.
    """

    def __init__(self, current: Callable[[], Streamer], flatten: Flatten, count: int, max_frames: int) -> None:
        self.count, self.max_frames = _positive("count", count), _positive("max_frames", max_frames)
        self._streamer, self._flatten = current(), flatten
        plan, self._device = self._streamer.plan, self._streamer.arguments.device
        with torch.inference_mode(False), plain_torch(self._device):
            self._table = self._streamer.table(self.count, self.max_frames)
            if plan.noises:
                Counters(*self._table.state.counters[: self.count].T).seed.copy_(new_seeds(self.count))
            self._result = self._streamer.finished(torch.zeros(2, plan.output.channels, 2, device=self._device))
            self._table.get_ready(self.count, min(plan.timeline.quantum, self.max_frames))

    @property
    def lookahead(self) -> int:
        """The frames by which the output lags, rounded up."""
        return self._streamer.plan.lookahead

    @property
    def bytes_per_slot(self) -> int:
        return self._table.state.bytes_per_slot

    def step(
        self, chunk: Any, index: PerRow, *, start: PerRow | None = None, frames: PerRow | None = None
    ) -> tuple[Tensor, Tensor]:
        """Advances one stream for each row. Returns (audio, samples): row r holds samples[r] new samples, then zeros.

        chunk   the model's argument, or a tuple of them
        index   each row's slot, or -1 for a row that is only padding
        start   true where a new stream begins in that slot
        frames  how many of each row's frames count; by default all
        """
        arguments = self._streamer.arguments
        arguments = arguments.for_any_batch if arguments.has_fixed_batch else arguments
        try:
            args, size = checked_arguments(arguments, self._flatten(chunk if isinstance(chunk, tuple) else (chunk,)))
        except OtherPathError as error:
            raise ValueError(f"the chunk is not like the example: {error}") from None
        if size.frames > self.max_frames:
            raise ValueError(f"the chunk has {size.frames} frames, and these slots have max_frames={self.max_frames}")
        request = Request(
            self._streamer.signals(args),
            self._per_row("index", index, size.batch),
            None if start is None else self._per_row("start", start, size.batch),
            None if frames is None else self._per_row("frames", frames, size.batch),
        )
        with plain_torch(self._device), self._table.workspace.lock:
            if request.start is not None and (not request.start.is_cpu or request.start.any()):
                self._streamer.checks.flag_if_changed(self._table.is_stale)
            try:
                return self._as_the_model(*self._table.run(request, size.frames))
            except RejectedError:
                self._explain(request, args, size.frames)

    def flush(self, index: PerRow) -> tuple[Tensor, Tensor]:
        """Ends the streams in these slots, and returns the rest of each as `step` does."""
        request = Request({}, self._per_row("index", index, None))
        with plain_torch(self._device), self._table.workspace.lock:
            try:
                if is_capturing(self._device):
                    return self._as_the_model(*self._table.run(request, None))
                return self._as_the_model(*self._streamer.flush(self._table, request.slots))
            except RejectedError:
                self._explain(request, (), 0)

    def save(self, slot: int) -> dict[str, Tensor]:
        """A copy of one stream's state. The stream goes on."""
        with plain_torch(self._device), self._table.workspace.lock:
            slot = self._slot(slot)
            if not Counters(*self._table.state.counters[slot]).is_open:
                raise ValueError(f"slot {slot} has no stream to save: it never started, or has been flushed")
            return self._table.state.save(slot) | {"model": self._streamer.signature.clone()}

    def restore(self, slot: int, state: Mapping[str, Tensor]) -> None:
        """Puts a saved stream in this slot. It may come from other slots of the same model, in any process."""
        slot, signature = self._slot(slot), self._streamer.signature
        if not (isinstance(state, Mapping) and all(isinstance(each, Tensor) for each in state.values())):
            raise TypeError(f"state must be a dict of tensors, as `save` returns, got {state!r:.60}")
        expected, given = (
            self._table.state.shapes() | {"model": signature.shape},
            {k: v.shape for k, v in state.items()},
        )
        for name in (each for each in [*expected, *given] if expected.get(each) != given.get(each)):
            shapes = [tuple(each[name]) if name in each else "nothing" for each in (given, expected)]
            raise ValueError(
                f"this state is from another model, precision or release: it has {shapes[0]} under {name!r}, "
                f"where these slots have {shapes[1]}"
            )
        if not torch.allclose(state["model"].to(signature), signature, rtol=2e-3, atol=1e-6, equal_nan=True):
            raise ValueError("this state is from another model: its weights were different")
        if state["frames"].dtype != torch.int64 or not 0 <= int(state["frames"]) < 2**48:
            raise ValueError(f"this state is damaged: it counts {state['frames'].item()} frames")
        with plain_torch(self._device), self._table.workspace.lock:
            self._table.state.restore(slot, state)

    def _as_the_model(self, audio: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        """With the axes and the dtype of its result, whatever that does to a batch of one."""
        shape, port = [*self._result.shape], self._streamer.plan.output
        shape[0], shape[self._streamer.time_axis] = len(audio), audio.shape[2]
        audio = audio if port.axes.find("c") < port.axes.find("t") else audio.mT
        return audio.to(self._result.dtype, memory_format=torch.contiguous_format, copy=True).view(
            shape
        ), samples.clone()

    def _per_row(self, name: str, values: PerRow, rows: int | None) -> Tensor:
        if is_capturing(self._device) and not (isinstance(values, Tensor) and values.device == self._device):
            raise TypeError(f"inside a CUDA graph {name} must be a tensor on {self._device}")
        try:
            tensor = values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"{name} must be a tensor or a list of whole numbers, got {values!r:.60}") from None
        is_whole = not (tensor.is_floating_point() or tensor.is_complex()) or not tensor.numel()
        if not is_whole or (tensor.dtype == torch.bool and name != "start"):
            raise TypeError(
                f"{name} must hold {'booleans' if name == 'start' else 'whole numbers'}, got {tensor.dtype}"
            )
        if tensor.dim() != 1 or rows not in (None, len(tensor)):
            wanted = "one axis" if rows is None else f"one entry for each of the chunk's {rows} row(s)"
            raise ValueError(f"{name} must have {wanted}, got the shape {tuple(tensor.shape)}")
        return tensor

    def _slot(self, slot: int) -> int:
        if not 0 <= operator.index(slot) < self.count:
            raise ValueError(f"slot must be from 0 to {self.count - 1}, got {slot}")
        return operator.index(slot)

    def _explain(self, request: Request, args: Sequence[Any], most_frames: int) -> NoReturn:
        """The device has found a fault, and the host finds it again to name it."""
        slots, is_open = request.slots.tolist(), Counters(*self._table.state.counters.T).is_open.tolist()
        starts = [False] * len(slots) if request.start is None else request.start.tolist()
        counts = [most_frames] * len(slots) if request.frames is None else request.frames.tolist()
        for row, (slot, starts_here, frames) in enumerate(zip(slots, starts, counts, strict=True)):
            if slot == -1:
                continue
            if not 0 <= slot < self.count:
                raise ValueError(f"index[{row}] is {slot}, but a slot is from 0 to {self.count - 1}, or -1 for padding")
            if slots.index(slot) != row:
                raise ValueError(f"slot {slot} is in two rows, {slots.index(slot)} and {row}")
            if not 0 <= frames <= most_frames:
                raise ValueError(f"frames[{row}] is {frames}, but the chunk has {most_frames} frame(s)")
            if not (starts_here or is_open[slot]):
                raise ValueError(f"slot {slot}, in row {row}, has no stream: it never started, or has been flushed")
            for codes in self._streamer.checks.codes if args else ():
                codes.check(self._streamer.arguments.item(args, row, frames), row)
        raise RuntimeError("the model has changed since these slots were made, so a new stream needs new slots()")


def _positive(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, got {value!r:.60}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return operator.index(value)
