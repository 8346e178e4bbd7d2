"""Snake and torch's activations, each written once for every back end.

A branch that `where` discards still gets a gradient of zero, and zero times infinity is NaN. So the argument of
an `exp` is bounded before the call, not after.
"""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from snakefuse.expr.functions import clone, erf, exp, expm1, log1p, sigmoid, tanh, where
from snakefuse.expr.trace import Expr, Frame, Value, formula, primitive


def along_axis(parameter: Tensor, name: str, frame: Frame, axis: int | None = None) -> Tensor:
    """Shape a 1-D parameter to run along `axis`, by default the channel axis. Other shapes broadcast as they are."""
    if parameter.dim() != 1:
        return parameter
    rank = len(frame.shape)
    if axis is None:
        axis = frame.channel_axis
    elif not -rank <= axis < rank:
        raise ValueError(f"dim must lie in [{-rank}, {rank - 1}] for a tensor of shape {frame.shape}, got {axis}")
    length, expected = parameter.shape[0], frame.shape[axis] if rank else 1
    if length != expected and length != 1:
        raise ValueError(f"{name} has {length} values, but axis {axis} of the shape {frame.shape} has {expected}")
    if rank == 0:
        return parameter[0]
    for _ in range(rank - 1 - axis % rank):
        parameter = parameter.unsqueeze(-1)
    return parameter


def _per_channel(x: Expr, parameter: Value, name: str, axis: int | None = None) -> Expr:
    if isinstance(parameter, Tensor):
        parameter = along_axis(parameter, name, x.tracer.frame, axis)
    return x.tracer.lift(parameter)


def snake(x: Expr, alpha: Value, beta: Value | None, eps: float, logscale: bool, dim: int | None = None) -> Expr:
    """x + sin²(αx) / (β + eps). The reciprocal depends on no sample, so kernels compute it once per channel."""
    frequency = _per_channel(x, alpha, "alpha", dim)
    divisor = frequency if beta is None else _per_channel(x, beta, "beta", dim)
    if logscale:
        frequency, divisor = exp(frequency), exp(divisor)
    return x + primitive("sin_squared", frequency * x) * (1 / (divisor + eps))


@formula("threshold", "_threshold")
def threshold(x: Expr, threshold: float, value: float) -> Expr:
    return where(x <= threshold, value, x)


@formula("relu")
def relu(x: Expr) -> Expr:
    return threshold(x, 0, 0)


@formula("leaky_relu")
def leaky_relu(x: Expr, negative_slope: Value = 0.01) -> Expr:
    return where(x > 0, x, x * negative_slope)


@formula("prelu", raw=True)
def prelu(x: Expr, weight: Value) -> Expr:
    """torch.prelu runs its weight along axis 1, whatever the operator."""
    return leaky_relu(x, _per_channel(x, weight, "weight", 1 if x.ndim > 1 else None))


def channel_prelu(x: Expr, slope: Value) -> Expr:
    return leaky_relu(x, _per_channel(x, slope, "slope"))


@formula("elu")
def elu(x: Expr, alpha: float = 1.0) -> Expr:
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x)))


@formula("celu")
def celu(x: Expr, alpha: float = 1.0) -> Expr:
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x) / alpha))


@formula("softplus")
def softplus(x: Expr, beta: float = 1.0, threshold: float = 20.0) -> Expr:
    scaled = x * beta
    is_linear = scaled > threshold
    return where(is_linear, x, log1p(exp(where(is_linear, 0, scaled))) / beta)


@formula("gelu")
def gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        # (1 + tanh u) / 2 is sigmoid(2u), which neither overflows nor cancels.
        slope = 2 * math.sqrt(2 / math.pi)
        return x * sigmoid(x * (slope + slope * 0.044715 * (x * x)))
    if approximate != "none":
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


@formula("hardtanh")
def hardtanh(x: Expr, min_val: float = -1.0, max_val: float = 1.0) -> Expr:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


@formula("hardsigmoid")
def hardsigmoid(x: Expr) -> Expr:
    return hardtanh(x + 3, 0, 6) * (1 / 6)


def shrink(x: Expr, bias: float, threshold: float) -> Expr:
    return where(x < -threshold, x + bias, where(x <= threshold, 0, x - bias))


@formula("dropout")
def dropout(x: Expr, p: float = 0.5, training: bool = True, **aliases: Any) -> Expr:
    if p and aliases.get("train", training):
        x.tracer.refuse("dropout", "it draws random numbers in training mode")
    return clone(x)


formula("relu6")(lambda x: hardtanh(x, 0, 6))
formula("selu")(lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772))
formula("silu")(lambda x: x * sigmoid(x))
formula("mish")(lambda x: x * tanh(softplus(x)))
formula("hardswish")(lambda x: x * hardsigmoid(x))
formula("softsign")(lambda x: x / (1 + abs(x)))
formula("logsigmoid", "log_sigmoid")(lambda x: -softplus(-x))
formula("tanhshrink")(lambda x: x - tanh(x))
formula("softshrink")(lambda x, lambd=0.5: shrink(x, lambd, lambd))
formula("hardshrink")(lambda x, lambd=0.5: shrink(x, 0, lambd))
