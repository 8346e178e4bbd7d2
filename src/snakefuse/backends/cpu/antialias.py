"""The anti-aliased activation and its backward pass, bound to the driver in code/antialias.py."""

from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from snakefuse.backends.contraction import View
from snakefuse.backends.cpu.code.antialias import AntialiasArguments, Pass, antialias
from snakefuse.backends.cpu.code.panels import spare_floats, transpose
from snakefuse.backends.cpu.code.transforms import Filter, resample
from snakefuse.backends.cpu.compiler import address_of
from snakefuse.backends.cpu.launch import CPU, Launcher, Outputs, Record, Scratch, addresses_of, signal_view
from snakefuse.backends.cpu.machine import Machine
from snakefuse.backends.cpu.stages import COPY, NO_STAGE, Panel, Strided, bind_fill, bind_stage, runs_in_time
from snakefuse.backends.protocol import Kernel, Ragged
from snakefuse.geometry import ceil_div, round_up
from snakefuse.ir.ops.antialias import Antialias, AntialiasBackward, default_taps, kaiser_sinc
from snakefuse.ir.problem import Problem

_BLOCK_FRAMES, _WIDEST_BAND = 96, 64
_OVERRUN = 16  # frames, by which a filter or a transpose may round a block up
_UP, _DOWN = 0, 1  # among a call's addresses, before x's, the operands' and the outputs'


class _Reach(NamedTuple):
    filter: Filter
    taps: int
    before: int
    after: int


def _upsampling(which: int, taps: int, centre: int, ratio: int, gain: int) -> _Reach:
    """u[n] = gain Σ_t x[t] f[n + centre - ratio t]"""
    before, after = (taps - 1 - centre) // ratio, (ratio - 1 + centre) // ratio
    reads = [[(before + t, phase + centre - ratio * t) for t in range(-before, after + 1)] for phase in range(ratio)]
    rows = tuple(tuple((row, tap) for row, tap in each if 0 <= tap < taps) for each in reads)
    return _Reach(Filter(rows, 1, gain), which, before, after)


def _downsampling(which: int, taps: int, centre: int, ratio: int, gain: int) -> _Reach:
    """y[t] = gain Σ_k f[k] u[ratio t + k - centre], which is the adjoint."""
    before, after = ceil_div(centre, ratio), (taps - 1 - centre) // ratio
    reads = tuple((before * ratio - centre + tap, tap) for tap in range(taps))
    return _Reach(Filter((reads,), ratio, gain), which, before, after)


class Resampler(Kernel):
    def __init__(self, operation: Antialias | AntialiasBackward, problem: Problem, machine: Machine) -> None:
        self._resampling, is_backward = operation.resampling, isinstance(operation, AntialiasBackward)
        (batch, channels, frames), ratio = problem.x.shape, operation.resampling.ratio
        up_taps, down_taps = operation.resampling.taps(problem.operands)
        up = (_UP, up_taps, (up_taps - ratio) // 2, ratio, ratio)
        down = (_DOWN, down_taps, (down_taps - 1) // 2, ratio, 1)
        reaches = [_upsampling(*up), _downsampling(*(up if is_backward else down))]
        reaches.append(_upsampling(*down) if is_backward else reaches[0])
        margin, down_margin = up_taps // ratio - 1, ceil_div(down_taps // 2, ratio)

        pitch = round_up(ceil_div(channels, ceil_div(channels, _WIDEST_BAND)), 16)
        rows = _BLOCK_FRAMES + 2 * (margin + down_margin) + sum(each.before + each.after for each in reaches) + _OVERRUN
        scratch = Scratch()
        scratch.take(rows * pitch)
        upsampled, gradient = scratch.take(rows * ratio * pitch), scratch.take(rows * ratio * pitch * is_backward)
        spare = scratch.take(spare_floats(rows))

        blocks, is_sum = ceil_div(frames, _BLOCK_FRAMES), [output.is_sum for output in operation.program.outputs]
        self._outputs = Outputs(problem.outputs, is_sum, slots=blocks, spare_slots=blocks)
        stages = _bind_stages(operation, problem, machine, Panel(gradient - upsampled) if is_backward else None)
        read, read_gradient, activate, write, zeros = (each.address for each in stages)
        plan = AntialiasArguments(
            *(batch, frames, channels, ratio, _BLOCK_FRAMES, pitch, margin, down_margin),
            *(upsampled, gradient, spare, blocks, int(not all(is_sum))),
            *(read, read_gradient, activate, write, zeros, address_of(transpose, machine)),
        )
        passes = [Pass(address_of(resample, machine, each.filter, pitch), *each[1:]) for each in reaches]
        self._launch = Launcher(
            address_of(antialias, machine, is_backward),
            Record([*plan, *chain(*passes)], keeps=stages),
            scratch.floats,
            units=batch * blocks * ceil_div(channels, pitch),
            operations=batch * channels * frames * (up_taps + down_taps + 32 * ratio),
        )

    @property
    def tiling(self) -> str:
        return f"blocks of {_BLOCK_FRAMES} rows"

    def run(self, x: Tensor, operands: Sequence[Tensor], ragged: Ragged | None = None) -> list[Tensor]:
        *given, operands = self._resampling.split(operands)
        default = _default_filter(self._resampling.ratio)
        filters = [default if each is None else each.detach().float().contiguous() for each in given]
        outputs = self._outputs.allocate(ragged)
        self._launch(addresses_of(*filters, x, *operands, *outputs), (ragged.lengths,) * 2 if ragged else ())
        return self._outputs.finish(outputs, ragged)


def _bind_stages(
    operation: Antialias | AntialiasBackward, problem: Problem, machine: Machine, gradient: Panel | None
) -> list[Record]:
    """In the plan's order. A backward pass's first operand is read as x is, and reaches the program as a panel."""
    program, (batch, channels, _) = operation.program, problem.x.shape
    inputs = [problem.x, *operation.resampling.split(problem.operands)[2]]
    x, *operands = (Strided(index, signal_view(info)) for index, info in enumerate(inputs, 2))
    result: Strided | None = None
    targets: list[Strided | Panel] = []
    for index, (output, info) in enumerate(zip(program.outputs, problem.outputs, strict=True), 2 + len(inputs)):
        if output.is_sum:
            targets.append(Strided(index, View(channels, 0, 1, torch.float32), batch * channels))
        else:
            result = Strided(index, signal_view(info))
            targets.append(Panel(dtype=output.dtype or torch.float32))

    def read(tensor: Strided) -> Record:
        return bind_stage(machine, COPY, [tensor], [Panel()], runs_in_time(tensor.view))

    sources: list[Strided | Panel] = [Panel(), gradient, *operands[1:]] if gradient else [Panel(), *operands]
    return [
        read(x),
        read(operands[0]) if gradient else NO_STAGE,
        bind_stage(machine, program, sources, targets, is_turned=False),
        bind_stage(machine, COPY, [Panel()], [result], runs_in_time(result.view)) if result else NO_STAGE,
        bind_fill(machine, 0, [result], runs_in_time(result.view)) if result and problem.is_ragged else NO_STAGE,
    ]


@cache
def _default_filter(ratio: int) -> Tensor:
    return kaiser_sinc(default_taps(ratio), ratio, torch.float32, CPU)
