"""An audio operator's plan bound to its generated module."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.backends.triton.audio.antialias import plan_antialias
from snakefuse.backends.triton.audio.moments import plan_merging, plan_moments
from snakefuse.backends.triton.audio.padding import plan_padding
from snakefuse.backends.triton.audio.plan import AudioPlan
from snakefuse.backends.triton.audio.pointwise import plan_adding_up, plan_pointwise
from snakefuse.backends.triton.audio.sequence import (
    plan_argmax,
    plan_attention,
    plan_lookup,
    plan_normalise,
    plan_phase,
    plan_recurrence,
    plan_window,
)
from snakefuse.backends.triton.audio.spectral import plan_spectral
from snakefuse.backends.triton.audio.spectral_kernel import SpectralKernel
from snakefuse.backends.triton.blocks import Target
from snakefuse.backends.triton.launcher import Launcher, target_of
from snakefuse.ir.ops.antialias import Antialias, AntialiasBackward
from snakefuse.ir.ops.argmax import Argmax
from snakefuse.ir.ops.attention import Attention, AttentionStep
from snakefuse.ir.ops.lookup import Lookup
from snakefuse.ir.ops.moments import Moments
from snakefuse.ir.ops.normalise import Normalise
from snakefuse.ir.ops.pad import Pad
from snakefuse.ir.ops.phase import Phase
from snakefuse.ir.ops.pointwise import Pointwise
from snakefuse.ir.ops.recurrence import Recurrence
from snakefuse.ir.ops.spectral import Istft, IstftBackward, Stft, StftBackward
from snakefuse.ir.ops.window import Window
from snakefuse.ir.problem import Problem

# Each takes the problem's operation, the problem and the target.
_PLANNERS: dict[type, Callable[[Any, Problem, Target], AudioPlan]] = {
    Pointwise: plan_pointwise,
    Moments: plan_moments,
    Pad: plan_padding,
    Lookup: plan_lookup,
    Attention: plan_attention,
    AttentionStep: plan_attention,
    Argmax: plan_argmax,
    Normalise: plan_normalise,
    Phase: plan_phase,
    Recurrence: plan_recurrence,
    Window: plan_window,
    Antialias: plan_antialias,
    AntialiasBackward: plan_antialias,
    **dict.fromkeys((Stft, Istft, StftBackward, IstftBackward), plan_spectral),
}


def make_audio_plan(problem: Problem, target: Target) -> AudioPlan:
    return _PLANNERS[type(problem.operation)](problem.operation, problem, target)


def bind(problem: Problem) -> Kernel:
    plan = make_audio_plan(problem, target_of(problem.device))
    if isinstance(problem.operation, (Stft, Istft)):
        return SpectralKernel(problem.operation, plan, problem.device)
    if isinstance(problem.operation, Moments):
        return MomentsKernel(plan, plan_merging(problem), problem.device)
    if isinstance(problem.operation, Recurrence):
        return RecurrentKernel(plan, problem.device)
    return (RaggedAudioKernel if problem.is_ragged else TritonAudioKernel)(plan, problem.device)


class TritonAudioKernel(Kernel):
    def __init__(self, plan: AudioPlan, device: torch.device) -> None:
        self._plan, self._device, self._launch = plan, device, _launcher(plan, device)

    @property
    def tiling(self) -> str:
        return self._plan.tiling

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        plan = self._plan
        written = [buffer.info.allocate(self._device) for buffer in plan.buffers]
        self._launch(x, *operands, *written, *plan.scalars)
        return [
            tensor if buffer.summed_axis is None else tensor.sum(buffer.summed_axis)
            for tensor, buffer in zip(written, plan.buffers, strict=True)
        ]


class RaggedAudioKernel(TritonAudioKernel):
    def __init__(self, plan: AudioPlan, device: torch.device) -> None:
        super().__init__(plan, device)
        sums = {index: plan_adding_up(info) for index, (info, axis) in enumerate(plan.buffers) if axis is not None}
        self._sums = {index: (_launcher(each, device), each.scalars) for index, each in sums.items()}

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        assert ragged
        written = [*ragged.outputs]
        for index in self._sums:
            written[index] = self._plan.buffers[index].info.allocate(self._device)
        self._launch(x, *operands, *written, ragged.lengths, ragged.input_lengths, *self._plan.scalars)
        for index, (add_up, scalars) in self._sums.items():
            add_up(written[index], ragged.outputs[index], *scalars)
        return [*ragged.outputs]


class MomentsKernel(TritonAudioKernel):
    def __init__(self, plan: AudioPlan, merging: AudioPlan, device: torch.device) -> None:
        super().__init__(plan, device)
        self._merging, self._merge = merging, _launcher(merging, device)

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        assert ragged
        partials = [buffer.info.allocate(self._device) for buffer in self._plan.buffers]
        self._launch(x, *operands, *partials, ragged.lengths, ragged.input_lengths, *self._plan.scalars)
        self._merge(*partials, *ragged.outputs, ragged.lengths, *self._merging.scalars)
        return [*ragged.outputs]


class RecurrentKernel(TritonAudioKernel):
    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        assert ragged
        result, *_, scratch = self._plan.buffers
        tensors = (
            x,
            *operands,
            *ragged.outputs,
            scratch.info.allocate(self._device),
            ragged.lengths,
            ragged.input_lengths,
        )
        for step in range(result.info.shape[2]):
            self._launch(*tensors, *self._plan.scalars[:-1], step)
        return [*ragged.outputs]


def _launcher(plan: AudioPlan, device: torch.device) -> Launcher:
    return Launcher(plan.text, plan.grid, plan.warps, 1, device, plan.registers)
