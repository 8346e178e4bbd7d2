"""Builds a model's runner at the first precision that agrees with the original."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from snakefuse.engine.plan import make_plan
from snakefuse.engine.runner import Runner
from snakefuse.graph.analyse import Analysis
from snakefuse.graph.arguments import Arguments, Size
from snakefuse.graph.trace import OtherPathError

_SAFER = {"fp16": "tf32", "bf16": "tf32", "tf32": "fp32"}
# The least SNR in dB. Trained vocoders reach about 60 in fp16 and tf32, 42 in bf16 and over 95 in fp32.
_FLOORS = {"fp16": 45, "bf16": 27, "tf32": 45, "fp32": 60}
# An original that itself runs in a half type is no better a judge than this.
_JUDGES = {torch.float16: 35, torch.bfloat16: 17}
# How far the worst sample's error may stand above the error that the floor allows on average, as a share of the peak.
_WORST_SAMPLE = 3
_SEED = 0x5EED_CAFE  # none that a model would set itself


class Verified(NamedTuple):
    runner: Runner
    snr: float


class _Agreement(NamedTuple):
    snr: float
    worst: float  # sample's error, as a share of the peak


def verified_runner(model: Callable[..., Any], analysis: Analysis, precision: str, backend: str | None) -> Verified:
    """It checks at the example's size and at one that the capture has not seen. It seeds torch's generators."""
    capture, lowered, _ = analysis
    arguments, first, second = capture.arguments, *capture.sizes[:2]
    unseen = Size(first.batch, first.frames + second.frames)
    sizes = [size for size in (arguments.size, unseen) if all(each.is_met(size.frames) for each in lowered.conditions)]
    sizes = sizes if len(sizes) == 2 else list(dict.fromkeys([*sizes, first, second]))
    runner = _compiling(analysis, precision, backend)  # while the original runs
    with _without_tf32():
        expected = [pytree.tree_leaves(model(*_inputs(arguments, size))) for size in sizes]
    for size, leaves in zip(sizes, expected, strict=True):
        if not all(each.isfinite().all() for each in leaves if isinstance(each, Tensor)):
            raise ValueError(f"the model itself gives NaN or infinity for the example at {size.frames} frames")
    judge = min((_JUDGES.get(seen.dtype, math.inf) for seen in capture.seen.values()), default=math.inf)

    while True:
        snr, worst = _agreement(runner, sizes, expected)
        floor = min(_FLOORS[precision], judge)
        if snr >= floor and worst <= _WORST_SAMPLE * 10 ** (-floor / 20):
            return Verified(runner, snr)
        fault = f"gives an SNR of {snr:.1f} dB and a worst error of {worst:.1e} of the peak"
        fault = fault if math.isfinite(worst) else "overflows, or gives another shape"
        if precision not in _SAFER:
            raise RuntimeError(
                f"the accelerated model does not agree with the original: even in fp32 it {fault}. A model that keeps "
                "state between calls, or draws random numbers outside torch, cannot be accelerated"
            )
        safer = _SAFER[precision] if arguments.device.type == "cuda" else "fp32"
        warnings.warn(f"snakefuse: in {precision} the model {fault}; moving to {safer}", stacklevel=4)
        precision, runner = safer, _compiling(analysis, safer, backend)


def _compiling(analysis: Analysis, precision: str, backend: str | None) -> Runner:
    runner = Runner(make_plan(analysis, precision), backend)
    runner.workspace.binding(runner.plan.arguments.size).compile_ahead()
    return runner


def _agreement(runner: Runner, sizes: Sequence[Size], expected: Sequence[list[Any]]) -> _Agreement:
    found: list[_Agreement] = []
    arguments = runner.plan.arguments
    for size, leaves in zip(sizes, expected, strict=True):
        try:
            with _without_tf32():
                results = runner.run_batch(_inputs(arguments, size), size)
        except OtherPathError as error:
            raise RuntimeError(f"the model cannot be captured: at {size.frames} frames {error}") from None
        found += map(_compare, results, leaves)
    return _Agreement(min(each.snr for each in found), max(each.worst for each in found))


def _compare(got: Any, expected: Any) -> _Agreement:
    if not isinstance(expected, Tensor):
        return _Agreement(math.inf, 0) if got == expected else _Agreement(-math.inf, math.inf)
    if got.shape != expected.shape or not got.isfinite().all():
        return _Agreement(-math.inf, math.inf)
    if torch.equal(got, expected):
        return _Agreement(math.inf, 0)
    dtype = torch.promote_types(expected.dtype, torch.float32)
    signal, error = expected.to(dtype).abs(), (got.to(dtype) - expected.to(dtype)).abs()
    return _Agreement(20 * (signal.norm() / error.norm()).log10().item(), (error.max() / signal.max()).item())


def _inputs(arguments: Arguments, size: Size) -> list[Any]:
    """Seeds torch's generators. An example of zeros would prove little, so at the second size it is noise."""
    torch.default_generator.manual_seed(_SEED)
    if arguments.device.type != "cpu":
        torch.get_device_module(arguments.device).manual_seed(_SEED)
    args = arguments.resized(size)
    for each in args if size != arguments.size else ():
        if isinstance(each, Tensor) and each.is_floating_point() and not each.any():
            each.normal_()
    return args


@contextmanager
def _without_tf32() -> Iterator[None]:
    """By default cuDNN's convolutions are no more exact than fp16's."""
    cudnn: Any = torch.backends.cudnn
    switches = [each for each in (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul) if each.fp32_precision == "tf32"]
    was_allowed = False
    with suppress(RuntimeError):  # torch's older switch must agree with these, unless it already does not
        was_allowed = cudnn.allow_tf32
    if was_allowed:
        cudnn.allow_tf32 = False
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        if was_allowed:
            cudnn.allow_tf32 = True
        for switch in switches:
            switch.fp32_precision = "tf32"
