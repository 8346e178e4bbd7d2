"""A step whose books the back end's kernels keep. Only frames that wait, and noise, are left to torch."""

import torch
from torch import Tensor

from snakefuse.backends.cuda_graphs import GraphMaker
from snakefuse.backends.steps import Chunk, History, Ledger, RowFacts
from snakefuse.passes.memory import state_layout
from snakefuse.passes.streaming import CURSORS, EDGES
from snakefuse.runtime.replay import Replay
from snakefuse.runtime.streaming.step import Begun, Context, Step


class KernelStep(Step):
    def __init__(self, context: Context, replay: Replay, frames: int | None, graph_maker: GraphMaker | None) -> None:
        super().__init__(context, replay, frames, graph_maker)
        (plan, limits, state, positions, is_stale), executable = context, replay.binding.executable
        rows, timeline = len(self._index), plan.timeline
        edges, cursors = (
            replay.tensor(each, 0, rows, 1) if replay.has_port(each) else None for each in (EDGES, CURSORS)
        )
        result, facts = replay.tensor(plan.output.index, 0, rows, 1), self._index.new_zeros(len(RowFacts._fields), rows)
        self._facts, self._any_wrong = RowFacts(*facts), facts.new_empty((), dtype=torch.bool)
        self._results = result.new_empty(rows, plan.output.channels, self._samples), facts.new_empty(rows)
        ledger = Ledger(
            slots=self._index,
            start=self._start,
            frames=self._given_frames,
            most_frames=-1 if frames is None else frames,
            most_quanta=self._quanta,
            counters=state.counters,
            histories=state.histories,
            is_stale=is_stale,
            spare=state.spare,
            draws_noise=bool(plan.noises),
            may_overflow=limits.may_overflow,
            first_frame=timeline.start,
            quantum=timeline.quantum,
            least_quanta=timeline.least_quanta,
            first_sample=timeline.first_sample,
            rate=timeline.rate,
            length_rules=positions.rules.lengths,
            edge_rules=positions.rules.edges,
            cursor_rules=positions.rules.cursors,
            end_rules=positions.rules.ends,
            unplanned=positions.rules.unplanned,
            arena=replay.arena,
            lengths=replay.recording.table,
            edges=edges,
            cursors=cursors,
            result=result,
            facts=facts,
            any_wrong=self._any_wrong,
            audio=self._results[0],
            samples=self._results[1],
        )
        histories = [
            History(first, last, part.first.type.dtype, part.first.channels, part.pitch)
            for first, last, part in zip(*replay.state_pieces(), state_layout(executable.storage), strict=True)
        ]
        rates = {port.index: port.length.slope for port in plan.inputs}
        chunks = []
        for index, values in self._chunks.items():
            least, most = limits.codes.get(index, (None, None))
            chunks.append(Chunk(values, rates[index], least, most, limits.floors.get(index, 0.0)))
        assert executable.bookkeeping
        self._bookkeeper = executable.bookkeeping(ledger, chunks, histories)

    def _begin(self, is_all_or_none: bool) -> Begun:
        self._bookkeeper.begin(is_all_or_none)
        facts = self._facts
        held = self._load_arguments(
            self._chunks, facts.sources, facts.frames_before, facts.frames, facts.position, facts.seed, self._quanta
        )
        if held and self._context.limits.may_overflow:
            facts.holds_nan.copy_(torch.stack([each.isnan().flatten(1).any(1) for each in held.values()]).any(0))
        return Begun(self._any_wrong, self._quanta, held)

    def _store(self, begun: Begun) -> tuple[Tensor, Tensor]:
        self._bookkeeper.store()
        for index, value in begun.held.items() if self._frames is not None else ():
            self._context.state.held[index].index_copy_(0, self._facts.targets, value)
        return self._results
