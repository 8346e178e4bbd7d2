"""Compares a short stream with the full decode, before anyone is given one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snakefuse.frontends.torch.sandbox import Sandbox
from snakefuse.ir.length import ONE, Size
from snakefuse.ir.operator import UnstreamableError
from snakefuse.ops.context import Context, switched_to
from snakefuse.runtime.agreement import LEAST_SNR
from snakefuse.runtime.checks import Checks
from snakefuse.runtime.runner import Runner
from snakefuse.runtime.streaming.noise import Noises
from snakefuse.runtime.streaming.state import Counters
from snakefuse.runtime.streaming.step import Request
from snakefuse.runtime.streaming.streamer import Streamer
from snakefuse.runtime.verify import inputs_at

_BOTH_ROUND = 6  # dB, as each of the two may be as far from the original as is allowed
_EQUAL_CODES = 0.8  # at least; a tie between two changes all that a residual quantiser finds after it


def checked_streamer(runner: Runner, checks: Checks, original: Callable[[Sequence[Any], str], Any]) -> Streamer:
    """The stream also prepares the step of one quantum, so that a user's first push costs what later ones do."""
    streamer = Streamer(runner.plan, runner.workspace.executable, checks, original)
    plan, timeline = streamer.plan, streamer.plan.timeline
    quanta = timeline.least_quanta + plan.lookahead // timeline.quantum + 4
    frames = timeline.start + quanta * timeline.quantum
    with Sandbox(), switched_to(Context(None, ())):
        batch = streamer.arguments.size.batch if streamer.arguments.has_fixed_batch else 1
        signals = {
            key: each[:1] for key, each in streamer.signals(inputs_at(streamer.arguments, Size(batch, frames))).items()
        }
        streamed, seed = _streamed(streamer, signals, frames)
        if plan.noises:
            drawn = Noises(plan, quanta).draw(seed, torch.zeros_like(seed))
            firsts = {port.index: 0 if port.length == ONE else -port.length.at(timeline.start) for port in plan.noises}
            signals |= {index: each[..., firsts[index] :] for index, each in drawn.items()}
        whole = _decoded(runner, signals, frames, plan.output.index)
    if streamed is not None and whole.isfinite().all() and (fault := _disagreement(streamed, whole, streamer)):
        raise UnstreamableError(f"this model cannot stream exactly: a trial stream of {frames} frames {fault}")
    return streamer


def _streamed(streamer: Streamer, signals: dict[int, Tensor], frames: int) -> tuple[Tensor | None, Tensor]:
    """The audio, unless the trial is out of fp16's range, and the stream's seed."""
    pool, quantum, start, pieces = streamer.pool(), streamer.plan.timeline.quantum, 0, []
    table, index = pool.table, pool.index_of(pool.open(1))  # nobody else has the pool yet
    rates = {port.index: port.length.slope for port in streamer.plan.inputs}
    with table.workspace.lock:
        while start <= frames:
            count = min(pool.piece, frames - start - 2 * quantum) if start < frames - 2 * quantum else quantum
            chunks = {
                key: each[..., start * rates[key] :][..., : count * rates[key] or 1] for key, each in signals.items()
            }
            audio, samples = table.run(Request(chunks, index), count if start < frames else None)
            pieces.append(audio[..., : int(samples)].clone() if samples >= 0 else None)
            start += count
    seed = Counters(*table.state.counters[index].T).seed
    return None if any(each is None for each in pieces) else torch.cat(pieces, 2), seed  # type: ignore[arg-type]


def _decoded(runner: Runner, signals: dict[int, Tensor], frames: int, output: int) -> Tensor:
    """By the model's own graph, which has been checked against the original, but with the stream's noise."""
    with runner.workspace.borrow(Size(1, frames)) as replay:
        replay.set_lengths([frames])
        for number, stage in enumerate(runner.plan.stages):
            for port in stage.imports:
                target = replay.tensor(port.index, 0, 1, frames)
                target.copy_(signals[port.index][..., : target.shape[2]])
            if stage.imports:
                replay.run(number)
            if any(port.index == output for port in stage.exports):
                return replay.tensor(output, 0, 1, frames).clone()
    raise AssertionError("some stage has the output")


def _disagreement(streamed: Tensor, whole: Tensor, streamer: Streamer) -> str:
    if streamed.shape != whole.shape:
        return f"has {streamed.shape[2]} samples, and the full decode {whole.shape[2]}"
    if not streamer.plan.output.dtype.is_floating_point:
        share = (streamed == whole).float().mean().item()
        return "" if share >= _EQUAL_CODES else f"has only {share:.0%} of the full call's codes"
    error, least = (streamed - whole).norm(), LEAST_SNR[streamer.plan.model.precision] - _BOTH_ROUND
    snr = 20 * (whole.norm() / error).log10().item()
    return "" if error == 0 or snr >= least else f"has an SNR of {snr:.1f} dB against the full decode"
