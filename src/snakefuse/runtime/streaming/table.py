"""So many slots of one model: their memory, the step's graph on it, and a Step for each size that has been used."""

import torch
from torch import Tensor

from snakefuse import debug
from snakefuse.backends.cuda_graphs import GraphMaker, has_graphs, is_capturing
from snakefuse.ir.length import Size
from snakefuse.passes.memory import state_layout
from snakefuse.passes.pipeline import checked
from snakefuse.passes.streaming import Rings, step_graph
from snakefuse.runtime.executable import Executable
from snakefuse.runtime.replay import Replay
from snakefuse.runtime.streaming.kernel_step import KernelStep
from snakefuse.runtime.streaming.plan import StreamPlan
from snakefuse.runtime.streaming.positions import Positions
from snakefuse.runtime.streaming.state import State
from snakefuse.runtime.streaming.step import Context, Limits, Request, Step
from snakefuse.runtime.workspace import Workspace, capacity_for

_STEPS_KEPT = 16  # for one binding, which may serve many numbers of frames


class RejectedError(Exception):
    """A row of the request is wrong, and no slot has changed."""


class SlotTable:
    @torch.inference_mode(False)  # a tensor made in that mode could not be written to outside it
    def __init__(
        self, plan: StreamPlan, limits: Limits, model: Executable, count: int, max_frames: int, usual_quanta: int
    ) -> None:
        """`max_frames` sizes the rings, so a model with none may take more."""
        timeline, device = plan.timeline, plan.model.arguments.device
        self.plan, self._flush_quanta = plan, timeline.bounds_of_flush()[0]
        quanta = max(timeline.bounds_of_step(max_frames)[0], self._flush_quanta)
        rings = Rings(count + 1, quanta, device) if model.device.shares_memory else None
        step = step_graph(plan.model.graph, plan.output.index, plan.timing, rings)
        target = model.target._replace(is_step=True, example=Size(count, usual_quanta))
        executable = Executable(checked(step.graph, "step_graph"), target, model)
        self.workspace, self.has_rings = Workspace(executable), bool(step.rings)
        self.state = State(plan, step, state_layout(executable.storage), count)
        self.is_stale = torch.zeros((), dtype=torch.int32, device=device)
        positions = Positions(plan, step, [*executable.storage.margins])
        self._context = Context(plan, limits, self.state, positions, self.is_stale)
        self._new_step = KernelStep if executable.bookkeeping else Step
        self._has_graphs = has_graphs(device) and not debug.level
        self._in_callers_graphs: list[Step] = []  # which use their memory for as long as they are replayed
        self._verdict = _Verdict(device)

    def run(self, request: Request, frames: int | None) -> tuple[Tensor, Tensor]:
        """A step on a chunk of so many frames, or with None a flush. The caller holds `workspace.lock`, and the results
        last until it lets go. Outside a CUDA graph, a wrong row raises RejectedError."""
        size = self._size_for(len(request.slots), frames)
        if is_capturing(self.is_stale.device):
            replay = self.workspace.placed(size)
            step = replay.views.get(frames) if replay else None
            self._in_callers_graphs.append(
                step or self._new_step(self._context, self.workspace.replay_for(size), frames, None)
            )
            return self._in_callers_graphs[-1](request, None)
        results = self._step(self.workspace.replay_for(size), frames)(request, self._verdict.send)
        self._verdict.raise_if_wrong()
        return results

    def get_ready(self, rows: int, frames: int) -> None:
        """For steps of up to so many rows. Idle steps compile the kernels and capture the graphs."""
        device, sizes = self.is_stale.device, sorted({self._size_for(each + 1, frames) for each in range(rows)})
        self.workspace.binding(sizes[-1]).compile_ahead()
        chunks = {port.index: torch.zeros(1, 1, 1, device=device) for port in self.plan.inputs}
        with self.workspace.lock:
            for size in reversed(sizes if device.type == "cuda" else [sizes[0], sizes[-1]]):  # so memory grows once
                request = Request(chunks, torch.full((size.batch,), -1, device=device))
                self.run(request, frames)
                while not self.workspace.replay_for(size).recording.is_warm:
                    self.run(request, frames)

    def _size_for(self, rows: int, frames: int | None) -> Size:
        """Idle rows fill the batch up to a size on the ladder."""
        quanta = self._flush_quanta if frames is None else self.plan.timeline.bounds_of_step(frames)[0]
        return Size(capacity_for(rows) if rows > 4 else max(1, rows), max(1, quanta))

    def _step(self, replay: Replay, frames: int | None) -> Step:
        if frames not in replay.views:
            if len(replay.views) >= _STEPS_KEPT:
                del replay.views[next(iter(replay.views))]
            with torch.inference_mode(False):
                graph_maker = GraphMaker(self.is_stale.device) if self._has_graphs else None
                replay.views[frames] = self._new_step(self._context, replay, frames, graph_maker)
        step: Step = replay.views[frames]
        return step


class _Verdict:
    """Whether a step's rows were in order. A GPU sends that ahead of the kernels, so the host waits only for it."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event() if device.type == "cuda" else None
        self._is_wrong = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=bool(self._event))

    def send(self, is_wrong: Tensor) -> None:
        self._is_wrong.copy_(is_wrong, non_blocking=self._event is not None)
        if self._event:
            self._event.record()

    def raise_if_wrong(self) -> None:
        if self._event:
            self._event.synchronize()
        if self._is_wrong:
            raise RejectedError
