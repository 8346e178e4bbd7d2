"""The running plan: the same steps with no padding, on buffers whose first rows come from the push before.

Its frames are quanta. Every push adds the same number of rows for each quantum to a buffer, so each step reads and
writes at fixed rows, and one CUDA graph serves every push.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from snakefuse.frontends.torch.length import FRAMES, ONE, Length
from snakefuse.frontends.torch.steps import Buffer, Step, Window
from snakefuse.reference.antialias import Antialias
from snakefuse.reference.contraction import Operation
from snakefuse.reference.padding import Pad
from snakefuse.runtime.binding import Bound
from snakefuse.runtime.cuda_graphs import Queued
from snakefuse.runtime.lanes import Turn
from snakefuse.runtime.plan import Plan, Port, Stage, margins_of
from snakefuse.runtime.replay import ArenaReplay
from snakefuse.runtime.streaming.timing import Timing, antialias_reach

_WORD = 8  # bytes that are carried over at a time


class _Rows(NamedTuple):
    """What a step reads or writes of a signal in a stream's first push. Later pushes move on by whole quanta."""

    first: int
    length: Length


def running_plan(plan: Plan, timing: Timing) -> Plan:
    def new_rows(buffer: Buffer) -> _Rows:
        return _Rows(timing.ready[buffer].at(timing.start), FRAMES * timing.rate(buffer.length))

    before: dict[Buffer, int] = defaultdict(int)  # the rows that are read ahead of its new ones
    after: dict[Buffer, int] = {}  # of those that are not carried over: the rows written past its new ones
    drafts: list[tuple[Step, tuple[_Rows, _Rows] | None]] = []
    for step in reversed([step for stage in plan.stages for step in stage.steps]):
        if step.length == ONE:
            drafts.append((step, None))
            continue
        output = step.outputs[0].buffer
        written = new_rows(output)
        if isinstance(step.operation, Antialias):
            # It takes the ends of its rows for the signal's, which would spoil a history. So it writes that too.
            spoilt, after[output] = antialias_reach(step)
            before[output] += spoilt
            written = _Rows(written.first - before[output], written.length + before[output] + after[output])
        step, read = _unpadded(step, written, new_rows(step.x.buffer) if step.x.length != ONE else written)
        for window, rows in [(step.x, read), *((each, written) for each in step.operands)]:
            if isinstance(window, Window) and window.length != ONE:
                before[window.buffer] = max(before[window.buffer], new_rows(window.buffer).first - rows.first)
        drafts.append((step, (read, written)))

    buffers = {
        old: Buffer(
            *(old.channels, new_rows(old).length + before[old] + after.get(old, 0), old.dtype),
            history=0 if old in after else before[old],
        )
        for old in timing.ready
    }

    def moved(window: Any, rows: _Rows) -> Any:
        if not isinstance(window, Window) or window.length == ONE:
            return window
        row = rows.first - new_rows(window.buffer).first + before[window.buffer]
        return window._replace(buffer=buffers[window.buffer], length=rows.length, row=row)

    def moved_step(step: Step, read: _Rows, written: _Rows) -> Step:
        operands, outputs = ([moved(each, written) for each in windows] for windows in (step.operands, step.outputs))
        return step._replace(x=moved(step.x, read), operands=operands, outputs=outputs, length=written.length, reach=0)

    def moved_port(port: Port) -> Port:
        window = port.window
        return port if window.length == ONE else replace(port, window=moved(window, new_rows(window.buffer)))

    imports = [moved_port(port) for stage in plan.stages for port in stage.imports]
    steps = [moved_step(step, *rows) if rows else step for step, rows in reversed(drafts)]
    stages = [Stage([], imports, steps, [moved_port(timing.output)])]
    return plan._replace(stages=stages, margins={FRAMES: 0} | margins_of(stages))


def _unpadded(step: Step, written: _Rows, new: _Rows) -> tuple[Step, _Rows]:
    """With the rows of x that it reads. `new` are those that the push adds to x."""
    operation = step.operation
    if isinstance(operation, Pad):
        return step._replace(operation=Pad(0, 0, "zeros")), written._replace(first=written.first - operation.left)
    if not isinstance(operation, Operation):
        return step, written
    assert step.weight is not None
    spec, span = operation.spec, operation.spec.span(step.weight.shape[2])
    if spec.transposed:
        first = (written.first + spec.left - span + 1) // spec.stride
        left, read = written.first + spec.left - first * spec.stride, _Rows(first, new.length + (new.first - first))
    else:
        left, read = 0, _Rows(written.first * spec.stride - spec.left, (written.length - 1) * spec.stride + span)
    return step._replace(operation=operation._replace(spec=spec._replace(left=left))), read


class RunningReplay(ArenaReplay):
    """Before the steps, `carried` goes to the first rows of the buffers. After them it is taken from the last."""

    def _queue(self, stage: Sequence[Bound], turns: Sequence[Turn]) -> list[Queued]:
        words = self._typed[torch.float32].view(torch.int64)
        items = torch.arange(self.binding.size.batch)[:, None]
        places, advances = [items[:, :0]], [items[0, :0]]
        for buffer in dict.fromkeys(window.buffer for bound in stage for window in bound.step.windows):
            if buffer.history:
                info, offset = self.binding.locate(Window(buffer, 0, buffer.channels, buffer.length))
                start, item, row = (each * buffer.dtype.itemsize // _WORD for each in (offset, *info.strides[::2]))
                places.append(start + items * item + torch.arange(buffer.history * row))
                advances.append(torch.full((buffer.history * row,), buffer.length.slope * row))
        first, advance = torch.cat(places, 1).to(words.device), torch.cat(advances).to(words.device)
        last, quanta = torch.empty_like(first), self._lengths[FRAMES][1:, None]
        carried = self.carried = torch.zeros_like(first)
        self._own += [first, advance, last, carried]
        return [
            Queued(lambda: words.index_copy_(0, first.view(-1), carried.view(-1))),
            *super()._queue(stage, turns),
            Queued(lambda: torch.take(words, torch.addcmul(first, quanta, advance, out=last), out=carried)),
        ]
