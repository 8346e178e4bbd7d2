"""Small calls that between them reach every WebGPU kernel and every primitive, judged against the reference in float64.

They dwell on what shader compilers are free to get wrong: NaN, infinity, large angles and rounding to 16 bits.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import snakefuse as sf

_SPECIAL = (0, 1, -1, 0.5, -2.5, 1e-8, 12, -90, 1e4, 131072, math.inf, -math.inf, math.nan)
# In roundings: of the largest value for an operator, and of each value for a function. docs/numerics.md has both.
_FLOORS = {torch.float32: 32, torch.float16: 1, torch.bfloat16: 1}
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

Forced = Callable[[], AbstractContextManager[None]]


class Verdict(NamedTuple):
    name: str
    error: float
    allowed: float

    @property
    def has_passed(self) -> bool:
        return self.error <= self.allowed


def verdicts(forced: Forced) -> Iterator[Verdict]:
    """`forced()` forces the back end that is to be judged. It seeds torch's generator."""
    torch.manual_seed(0)
    sizes = torch.logspace(-6, 4, 200)
    x = torch.cat([torch.tensor(_SPECIAL), sizes, -sizes, torch.linspace(-4, 4, 200)])[:, None]
    for name, (function, roundings) in _FUNCTIONS.items():
        with forced():
            got = sf.linear(x, torch.ones(1, 1), epilogue=partial(_in_fp32, function))
        with sf.use_backend("reference"):
            exact = function(x.double()).double()
        exact = exact.where(exact.float().isfinite(), exact.float())
        floor = 1e-3 if name in ("sin", "cos") else 1e-30  # near a zero, a sine is as good as its reduced angle
        yield Verdict(name, _worst(got, exact, exact.abs().clamp(min=floor)), roundings * 2**-24)
    for dtype in _FLOORS:
        for name, call, shapes in _operators():
            yield _judge(f"{name}, {str(dtype).removeprefix('torch.')}", forced, call, shapes, dtype)
    yield from _model(forced)


def _in_fp32(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x).float()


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
        window = torch.hann_window(64).to(x.dtype)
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


def _judge(
    name: str, forced: Forced, call: Callable[..., Tensor], shapes: Sequence[tuple[int, ...]], dtype: torch.dtype
) -> Verdict:
    tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    with forced():
        got = call(*tensors)
    with sf.use_backend("reference"):
        exact, theirs = call(*(each.double() for each in tensors)), call(*tensors)
    peak, rounding = exact.abs().max(), torch.finfo(got.dtype).eps / 2
    return Verdict(name, _worst(got, exact, peak), 2 * _worst(theirs, exact, peak) + _FLOORS[got.dtype] * rounding)


def _model(forced: Forced) -> Iterator[Verdict]:
    layers = nn.Conv1d(8, 32, 7, padding=3), sf.nn.Snake(32), nn.ConvTranspose1d(32, 8, 8, 4, 2), nn.Tanh()
    model, x = nn.Sequential(*layers, nn.Conv1d(8, 1, 7, padding=3)), torch.randn(2, 8, 50)
    with forced():
        fast = sf.accelerate(model, x, precision="fp32")
    with torch.no_grad(), sf.use_backend("reference"):
        whole, short = model(x), model(x[1:, :, :31])
    stream, peak = fast.stream(), whole.abs().max()
    yield Verdict("ragged batch", _worst(fast(x, lengths=[50, 31])[0][1:, :, :124], short, peak), 1e-5)
    yield Verdict(
        "stream", _worst(torch.cat([*map(stream.push, x.split(7, -1)), stream.flush()], -1), whole, peak), 1e-5
    )


def _worst(got: Tensor, exact: Tensor, scale: Tensor) -> float:
    """The largest error over `scale`. It is infinite unless every NaN and infinity is in its place."""
    is_same = (got == exact) | (got.isnan() & exact.isnan())
    errors = ((got.double() - exact) / scale).abs().nan_to_num(math.inf, math.inf)
    return errors.masked_fill(is_same, 0).max().item()
