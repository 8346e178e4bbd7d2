"""Any NVIDIA GPU from sm_75 on: CUDA C++ with mma.sync, ldmatrix and cp.async, compiled by NVRTC.

It has every kernel of an accelerated model and of a stream's step, and needs only torch. `hopper` builds on it.

    conv         convolutions and products, with `variant` for their forms, `tiles` for their tiles, `runs` for their
                 taps, `packing` for their weights and `relayout` for other layouts
    narrow       a convolution to one or two channels
    units, gates   the residual units and the gated products that it claims
    strips       pointwise programs, thin convolutions, moments, padding and lookup
    sequence     norms, search, attention, recurrence and phase
    antialias    the anti-aliased activation
    launch       a plan of those four, bound to compiled code
    alarms, steps   the checks of a call, and the bookkeeping of a stream's step
    programs, source   a program's way to its tensors, and the generated headers
    gpu          a card's limits, and the way to a launch through `modules`, `nvrtc` and `driver`

The device code is in kernels/; start with conv.cu.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from snakefuse.backends.audio import unsupported_audio
from snakefuse.backends.contraction import is_conv, lower, unsupported_by_kernels
from snakefuse.backends.cuda import antialias, conv, gates, gpu, narrow, sequence, strips
from snakefuse.backends.cuda.alarms import CudaAlarms
from snakefuse.backends.cuda.launch import Plan, PlannedKernel
from snakefuse.backends.cuda.source import Source
from snakefuse.backends.cuda.steps import CudaBookkeeper
from snakefuse.backends.cuda.units import ResidualUnit, claim_unit
from snakefuse.backends.device import Device
from snakefuse.backends.protocol import Alarms, Backend, Kernel
from snakefuse.backends.steps import Bookkeeping
from snakefuse.backends.torch_device import torch_device
from snakefuse.ir.ops.antialias import Antialias
from snakefuse.ir.ops.argmax import Argmax
from snakefuse.ir.ops.attention import Attention, AttentionStep
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.ops.lookup import Lookup
from snakefuse.ir.ops.moments import Moments
from snakefuse.ir.ops.normalise import Normalise
from snakefuse.ir.ops.pad import Pad
from snakefuse.ir.ops.phase import Phase
from snakefuse.ir.ops.pointwise import Pointwise
from snakefuse.ir.ops.recurrence import Recurrence
from snakefuse.ir.ops.window import Window
from snakefuse.ir.problem import Problem

# Each takes a ragged problem's operation, the problem and the chip.
PLANNERS: dict[type, Callable[[Any, Problem, gpu.Chip], Plan]] = {
    Conv: strips.plan_direct,
    Pointwise: strips.plan_pointwise,
    Moments: strips.plan_moments,
    Pad: strips.plan_copy,
    Window: strips.plan_copy,
    Lookup: strips.plan_lookup,
    Normalise: sequence.plan_normalise,
    Argmax: sequence.plan_argmax,
    Attention: sequence.plan_attention,
    AttentionStep: sequence.plan_attention,
    Recurrence: sequence.plan_recurrence,
    Phase: sequence.plan_phase,
    Antialias: antialias.plan_antialias,
}


class CudaBackend(Backend):
    name = "cuda"
    needs_helpers = True  # in a backward pass
    claims = (claim_unit, gates.claim_gate)

    def __init__(self, imitated: int | None = None) -> None:
        """`imitated` is an older architecture, such as 86, whose kernels and limits it is to take."""
        self._imitated, self._alarms = imitated, CudaAlarms(self.gpu_of)

    def gpu_of(self, device: torch.device) -> gpu.Gpu:
        return gpu.gpu_of(device, self._imitated)

    def rejects_device(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.hip:
            return f"it needs an NVIDIA GPU, not {device}"
        found, needed = gpu.architecture_of(device), self._imitated or gpu.OLDEST
        return (
            None
            if found >= needed
            else f"it needs compute capability {needed / 10} or newer, and {device} has {found / 10}"
        )

    def toolchain_fault(self) -> str | None:
        return gpu.toolchain_fault(oldest=(12, 0))

    def declines(self, problem: Problem) -> str | None:
        operation = problem.operation
        if isinstance(operation, ResidualUnit):
            is_faster = conv.is_worth_fusing(problem, self.gpu_of(problem.device).chip)
            return None if is_faster else "two kernels are faster than one here"
        if isinstance(operation, gates.GatedProduct):
            return gates.obstacle(problem) or conv.obstacle(lower(problem))
        if is_conv(problem):
            work = lower(problem)
            may_be_direct = problem.is_ragged and work.prologue.is_identity and None not in work.outputs
            return unsupported_by_kernels(problem) or (None if may_be_direct else conv.obstacle(work))
        if not problem.is_ragged:
            return "outside an accelerated model it has kernels only for convolutions and products"
        if isinstance(operation, AttentionStep) and not operation.has_ring:
            return "it takes a stream's keys only from a ring"
        if problem.shape[2] >= 2**29:
            return "it counts samples only up to 2²⁹"
        return unsupported_audio(problem, antialias.MAX_FILTER_TAPS)

    def open(self, device: torch.device) -> Device:
        return torch_device(device)

    def compile_ahead(self, problems: Sequence[Problem]) -> None:
        card = self.gpu_of(problems[0].device)
        card.start_loading(each for problem in problems for each in sources_of(problem, card.chip))

    def bind(self, problem: Problem) -> Kernel:
        card = self.gpu_of(problem.device)
        if narrow.fits(problem, card.chip):
            return narrow.NarrowKernel(problem, card)
        if _is_tiled(problem):
            return conv.ConvKernel(problem, conv.plan_conv(problem, card.chip), card)
        kind = strips.DirectKernel if problem.weights else PlannedKernel
        return kind(problem, _plan(problem, card.chip), card)

    @property
    def alarms(self) -> Alarms:
        return self._alarms

    def bookkeeping(self, device: torch.device) -> Bookkeeping:
        return CudaBookkeeper.on(self.gpu_of(device))


def sources_of(problem: Problem, chip: gpu.Chip) -> list[Source]:
    """All that its layer will need, at this length and at any other."""
    if narrow.fits(problem, chip):
        return narrow.plan_narrow(problem).sources
    if _is_tiled(problem):
        return conv.sources_of(problem, conv.plan_conv(problem, chip), chip)
    return _plan(problem, chip).sources


def _is_tiled(problem: Problem) -> bool:
    return bool(problem.weights) and not conv.obstacle(lower(problem))


def _plan(problem: Problem, chip: gpu.Chip) -> Plan:
    return PLANNERS[type(problem.operation)](problem.operation, problem, chip)
