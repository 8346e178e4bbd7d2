"""What all the streams of one model share: its plan, its pools of slots, and the form of its results."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snakefuse.forks import cached_property, new_lock
from snakefuse.frontends.torch.results import flatten
from snakefuse.ir.length import ONE, Size
from snakefuse.passes.pipeline import run_pass
from snakefuse.passes.widen import widen
from snakefuse.runtime.checks import Checks
from snakefuse.runtime.codes import CodeRange
from snakefuse.runtime.executable import Executable
from snakefuse.runtime.plan import ModelPlan
from snakefuse.runtime.streaming.plan import StreamPlan, plan_stream
from snakefuse.runtime.streaming.pool import Pool
from snakefuse.runtime.streaming.state import Counters
from snakefuse.runtime.streaming.step import Limits, Request
from snakefuse.runtime.streaming.table import SlotTable

POOLED_QUANTA = 32  # that a pool's step takes of a model with attention, whose rings must have room for them
_SAMPLED = 4  # elements of each weight, by which a saved state knows its model


class Streamer:
    def __init__(
        self, model: ModelPlan, executable: Executable, checks: Checks, original: Callable[[Sequence[Any], str], Any]
    ) -> None:
        """Raises UnstreamableError, with the cause."""
        self.plan, self.arguments, self.checks = plan_stream(model), model.arguments, checks
        self._executable, self._original, may_overflow = executable, original, model.precision == "fp16"
        self._limits = Limits(
            _code_bounds(self.plan, checks.codes), checks.floors if may_overflow else {}, may_overflow
        )
        self._pools: dict[int, Pool] = {}
        self._lock = new_lock()
        axes = next(filter(None, model.result_axes))
        self.time_axis = axes.index("t") - len(axes)  # of a result, counted from the end

    def table(self, count: int, max_frames: int, usual_quanta: int = 1) -> SlotTable:
        return SlotTable(self.plan, self._limits, self._executable, count, max_frames, usual_quanta)

    def pool(self, quanta: int = POOLED_QUANTA) -> Pool:
        with self._lock:
            if quanta not in self._pools:
                self._pools[quanta] = Pool(
                    partial(self.table, usual_quanta=quanta), quanta * self.plan.timeline.quantum
                )
            return self._pools[quanta]

    @cached_property
    def wide(self) -> "Streamer":
        """The same in fp32. On a GPU torch's own convolutions stand in, since a stream cannot wait for a compiler."""
        model, target = self.plan.model, self._executable.target
        model = model._replace(precision="fp32", graph=run_pass(widen, model.graph))
        target = target._replace(backend="reference") if target.device.type == "cuda" else target
        return Streamer(model, Executable(model.graph, target), self.checks, self._original)

    @cached_property
    def empty_rest(self) -> Tensor | None:
        """What a flush gives, if that is never anything, as with a causal model."""
        if self.plan.unplanned or self.plan.timeline.bounds_of_flush() != (0, 0):
            return None
        return torch.empty(1, self.plan.output.channels, 0, dtype=torch.float32, device=self.arguments.device)

    @cached_property
    def signature(self) -> Tensor:
        """A few of its weights. Another process may round them otherwise, so they are no hash."""
        weights = self.plan.model.graph.weights.values()
        places = (
            torch.linspace(0, each.numel() - 1, _SAMPLED, dtype=torch.float64, device=each.device) for each in weights
        )
        samples = (each.take(its.long()).float() for each, its in zip(weights, places, strict=True))
        return torch.cat([torch.zeros(0, dtype=torch.float32, device=self.arguments.device), *samples])

    def signals(self, args: Sequence[Any]) -> dict[int, Tensor]:
        """As a Request has them."""
        return {port.index: port.as_signal(args[port.index]) for port in self.plan.inputs}

    def finished(self, signal: Tensor) -> Tensor:
        """A new tensor, as the model would return these rows."""
        port, rows = self.plan.output, signal.shape[2]
        if self.plan.ending and rows < 2:  # `squeeze` must not take the time axis
            signal = torch.nn.functional.pad(signal, (0, 2))
        result = port.from_signal(signal)
        result = torch.empty_permuted(result.shape, port.order, dtype=port.dtype, device=result.device).copy_(result)
        for call in self.plan.ending:
            result = call.run({call.refs[0]: result})
        return result.narrow(self.time_axis, 0, rows) if rows < 2 else result

    def each_finished(self, signals: Tensor) -> list[Tensor] | None:
        """The same for each item by itself, in a few launches for them all, if the result is plain enough."""
        port = self.plan.output
        if "b" not in port.axes or signals.shape[2] < 2 or not port.dtype.is_floating_point:
            return None
        whole = port.from_signal(signals)
        whole = torch.empty_permuted(whole.shape, port.order, dtype=port.dtype, device=whole.device).copy_(whole)
        # Copies, so that none keeps the others' memory.
        results = [*torch._foreach_mul(whole.split(1, port.axes.index("b")), 1)]
        for call in self.plan.ending:
            results = [call.run({call.refs[0]: each}) for each in results]
        return results

    def flush(self, table: SlotTable, index: Tensor) -> tuple[Tensor, Tensor]:
        """As the table's. A stream that is too short for the graph still holds all its frames, for the original."""
        short = {}
        if self.plan.unplanned:
            slots, counters = index.tolist(), Counters(*table.state.counters.T.tolist())
            for row, slot in enumerate(slots):
                is_open = 0 <= slot < table.state.count and slots.count(slot) == 1 and counters.is_open[slot]
                if is_open and (frames := int(counters.frames[slot])) in self.plan.unplanned:
                    short[row] = slot, self._decode_short(table, slot, frames)
            index = index.new_tensor([-1 if row in short else slot for row, slot in enumerate(slots)])
        audio, samples = table.run(Request({}, index), None)
        for row, (slot, signal) in short.items():
            audio = torch.nn.functional.pad(audio, (0, max(0, signal.shape[2] - audio.shape[2])))
            audio[row, :, : signal.shape[2]], samples[row] = signal[0], signal.shape[2]
            Counters(*table.state.counters[slot]).is_open.zero_()
        return audio, samples

    def _decode_short(self, table: SlotTable, slot: int, frames: int) -> Tensor:
        if not self.checks.snapshot.holds():
            raise RuntimeError(
                "this stream is so short that it needs the original model, and the model has changed since it began. "
                "Start it again"
            )
        args = self.arguments.resized(Size(1, frames))
        for port in self.plan.inputs:
            held = table.state.held[port.index][slot : slot + 1]
            args[port.index].copy_(
                port.from_signal(held if port.length == ONE else held[..., -port.length.at(frames) :])
            )
        reason = next(why for condition, why in self.plan.model.conditions.items() if not condition.is_met(frames))
        result = next(each for each in flatten(self._original(args, reason))[0] if isinstance(each, Tensor))
        signal = result.to(self.arguments.device).movedim(self.time_axis, -1)
        return signal.reshape(-1, self.plan.output.channels, signal.shape[-1])


def _code_bounds(plan: StreamPlan, ranges: Sequence[CodeRange]) -> dict[int, tuple[Tensor, Tensor]]:
    """Where an argument has several ranges, the narrowest of each channel's."""
    bounds = {}
    for port in plan.inputs:
        if its := [each for each in ranges if each.argument == port.index]:
            least = torch.stack([each.least.float().reshape(1, -1, 1).expand(1, port.channels, 1) for each in its])
            most = torch.stack([each.most.float().reshape(1, -1, 1).expand(1, port.channels, 1) for each in its])
            bounds[port.index] = least.amax(0), most.amin(0)
    return bounds
