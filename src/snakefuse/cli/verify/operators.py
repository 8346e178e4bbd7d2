"""Small calls that between them reach every primitive and each operator, judged against the reference in float64.

They dwell on what a GPU's compiler is free to get wrong: NaN, infinity, large angles and rounding to 16 bits.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import snakefuse as sf
from snakefuse.cli.verify.trial import Check, Measure, Trial, worst_error

_SPECIAL = (0, 1, -1, 0.5, -2.5, 1e-8, 12, -90, 1e4, 131072, math.inf, -math.inf, math.nan)
# In roundings: of the largest value for an operator, and of each value for a function. docs/numerics.md has both.
_FLOORS = {torch.float32: 32, torch.float16: 1, torch.bfloat16: 1}
_WINOGRAD = 2e-5  # of the peak: see docs/cpu.md
_FUNCTIONS: dict[str, tuple[Callable[[Tensor], Tensor], int]] = {
    "snake": (lambda x: sf.snake(x, 1.0, 1.0), 12),
    "clamp": (lambda x: x.clamp(-0.5, 0.25), 0),
    "relu": (torch.relu, 0),
    "where": (lambda x: torch.where(x <= 1, 2.0, x.round()), 0),
    "float16": (lambda x: x.half() * 1, 0),
    "reciprocal": (lambda x: 1 / x, 4),
    "pow": (lambda x: x**1.5, 256),
    **{
        name: (getattr(torch, name), bound)
        for name, bound in {"sqrt": 4, "sin": 6, "cos": 6, "log": 6, "erf": 6}.items()
    },
    **{name: (getattr(torch, name), bound) for name, bound in {"atan": 8, "tanh": 10, "log1p": 10}.items()},
    **{name: (getattr(torch, name), 128) for name in ("exp", "expm1", "sigmoid")},
}


def checks(trial: Trial) -> Iterator[Check]:
    for name in _FUNCTIONS:
        yield name, partial(_measure_function, trial, name)
    for dtype in _FLOORS:
        for name, call, shapes in _operators():
            least = _WINOGRAD if trial.key == "cpu" and "conv" in name else 0.0
            measure = partial(_measure_operator, trial, call, shapes, dtype, least)
            yield f"{name}, {str(dtype).removeprefix('torch.')}", measure


def _measure_function(trial: Trial, name: str) -> Measure:
    """In the epilogue of a product of zeros, which every back end takes."""
    (function, roundings), sizes = _FUNCTIONS[name], torch.logspace(-6, 4, 200)
    x = torch.cat([torch.tensor(_SPECIAL), sizes, -sizes, torch.linspace(-4, 4, 200)])[:, None]
    values, zeros = x.to(trial.device), torch.zeros(len(x), 32, dtype=torch.float16, device=trial.device)
    with trial.running():
        got = sf.linear(zeros, zeros[:32], epilogue=lambda y: function(y + values).float())[:, :1]
    with sf.use_backend("reference"):
        exact = function(x.double()).double()
    exact = exact.where(exact.float().isfinite(), exact.float())
    floor = 1e-3 if name in ("sin", "cos") else 1e-30  # near a zero, a sine is as good as its reduced angle
    return Measure(worst_error(got, exact, exact.abs().clamp(min=floor)), roundings * 2**-24)


def _operators() -> Iterator[tuple[str, Callable[..., Tensor], Sequence[tuple[int, ...]]]]:
    """Each with the shapes of its arguments."""

    def residual(x: Tensor, weight: Tensor, alpha: Tensor) -> Tensor:
        y: Tensor = sf.conv1d(x, weight / 32, padding="same", dilation=3, epilogue=lambda y: sf.snake(y + x, alpha))
        return y

    def gradient(x: Tensor, alpha: Tensor) -> Tensor:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(sf.antialias(x, sf.FusedActivation.snake(alpha)), x, x.detach())[0]

    def round_trip(x: Tensor) -> Tensor:
        window = torch.hann_window(64).to(x)
        return sf.istft(sf.stft(x, 64, window=window) * 1j, 64, window=window)

    yield "conv1d", residual, [(2, 64, 300), (64, 64, 7), (64,)]
    strided = partial(sf.conv1d, stride=2, padding=2, groups=2, padding_mode="reflect", prologue=F.leaky_relu)
    yield "odd conv1d", strided, [(2, 10, 301), (6, 5, 4)]
    yield "conv_transpose1d", partial(sf.conv_transpose1d, stride=5, padding=3), [(1, 20, 70), (20, 48, 10), (48,)]
    yield "depthwise", partial(sf.conv1d, dilation=9, groups=36), [(2, 36, 200), (36, 1, 7)]
    yield "matmul", partial(sf.matmul, epilogue=F.silu), [(2, 130, 50), (2, 50, 24)]
    yield "sum", partial(sf.linear, epilogue=lambda y: (y * y).sum(-1)), [(7, 8), (300, 8)]
    yield "antialias", lambda x, alpha: sf.antialias(x, sf.FusedActivation.snake(alpha)), [(2, 20, 300), (20,)]
    yield "antialias backward", gradient, [(1, 8, 150), (8,)]
    yield "pad1d", partial(sf.pad1d, padding=(3, 2), mode="replicate"), [(3, 3, 333)]
    yield "stft and istft", round_trip, [(2, 1000)]


def _measure_operator(
    trial: Trial,
    call: Callable[..., Tensor],
    shapes: Sequence[tuple[int, ...]],
    dtype: torch.dtype,
    least_allowed: float,
) -> Measure:
    tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    with trial.running():
        got = call(*(each.to(trial.device) for each in tensors))
    with sf.use_backend("reference"):
        exact, theirs = call(*(each.double() for each in tensors)), call(*tensors)
    peak, rounding = exact.abs().max(), torch.finfo(got.dtype).eps / 2
    allowed = 2 * worst_error(theirs, exact, peak) + _FLOORS[got.dtype] * rounding
    return Measure(worst_error(got, exact, peak), max(allowed, least_allowed))
