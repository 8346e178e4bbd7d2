"""Means and normalisation."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from snakefuse.frontends.statistics import centred_along, mean_along, scaled, sum_along, variance_along
from snakefuse.frontends.torch.rules.table import fixed, operand, rule, single
from snakefuse.frontends.torch.views import Stacked, View
from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import Value
from snakefuse.ir.types import UnsupportedError, require
from snakefuse.passes.fold import Builder


def _scaled(build: Builder, centred: Value, variance: Value, eps: float, weight: Any, bias: Any) -> Value:
    fixed(weight, bias, eps)
    return scaled(build, centred, variance, eps, *(None if it is None else operand(build, it) for it in (weight, bias)))


@rule("sum")
def total(build: Builder, input: View, dim: Any, keepdim: bool = False) -> Value:
    return sum_along(build, input.signal, input.axis(dim))


@rule("mean")
def mean(build: Builder, input: View, dim: Any, keepdim: bool = False) -> Value:
    return mean_along(build, input.signal, input.axis(dim))


def reduce_stack(build: Builder, name: str, input: Stacked, dim: Any = None, keepdim: bool = False) -> Value:
    if name not in ("sum", "mean") or single(dim) % input.rank != input.axis:
        raise UnsupportedError("only the sum or the mean of stacked signals has a kernel")
    total = reduce(partial(build.apply, "add"), input.parts)
    return total if name == "sum" else build.apply("div", total, len(input.parts))


@rule("var")
def variance(
    build: Builder, input: View, dim: Any, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Value:
    if isinstance(dim, bool):
        raise UnsupportedError("it works on several axes at once")
    return variance_along(build, input.signal, input.axis(dim), unbiased if correction is None else correction)


@rule("std")
def deviation(build: Builder, input: View, *args: Any, **kwargs: Any) -> Value:
    return build.apply("sqrt", variance(build, input, *args, **kwargs))


@rule("norm", "linalg_norm", "linalg_vector_norm")
def norm(
    build: Builder, input: View, p: Any = 2, dim: Any = None, keepdim: bool = False, ord: Any = 2, **unused: None
) -> Value:
    require(p in (2, "fro", None) and ord in (2, None) and not any(unused.values()), "it is no Euclidean norm")
    return build.apply("sqrt", sum_along(build, build.apply("mul", input.signal, input.signal), input.axis(dim)))


@rule("normalize")
def normalize(build: Builder, input: View, p: float = 2, dim: int = 1, eps: float = 1e-12, out: None = None) -> Value:
    return build.apply("div", input.signal, build.apply("max", norm(build, input, p, dim), eps))


@rule("instance_norm")
def instance_norm(
    build: Builder,
    input: View,
    *,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Value:
    if running_mean is not None or running_var is not None:
        return batch_norm(build, input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    x = input.shaped("bct")
    return _scaled(build, centred_along(build, x, "t"), variance_along(build, x, "t"), eps, weight, bias)


@rule("batch_norm")
def batch_norm(
    build: Builder,
    input: View,
    running_mean: Any,
    running_var: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Value:
    if training:
        raise UnsupportedError("it is in training mode")
    centred = build.apply("sub", input.shaped("bct"), operand(build, running_mean))
    return _scaled(build, centred, operand(build, running_var), eps, weight, bias)


@rule("group_norm")
def group_norm(
    build: Builder, input: View, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Value:
    x = input.shaped("bct")
    size = x.channels // num_groups
    averaging = torch.full((x.channels, size, 1), 1 / size, device=build.device)

    def group_mean(values: Value) -> Value:
        return build.conv(values, averaging, None, ConvSpec(groups=num_groups))

    # A channel varies about its own mean, and that about its group's.
    means, variances = mean_along(build, x, "t"), variance_along(build, x, "t")
    centre = group_mean(means)
    offsets = build.apply("sub", means, centre)
    variances = group_mean(build.apply("add", variances, build.apply("mul", offsets, offsets)))
    return _scaled(build, build.apply("sub", x, centre), variances, eps, weight, bias)


@rule("layer_norm")
def layer_norm(
    build: Builder, input: View, normalized_shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> Value:
    x = _by_channel(input, normalized_shape)
    return _scaled(build, centred_along(build, x, "c"), variance_along(build, x, "c"), eps, weight, bias)


@rule("rms_norm")
def rms_norm(build: Builder, input: View, normalized_shape: Sequence[int], weight: Any, eps: float | None) -> Value:
    x, eps = _by_channel(input, normalized_shape), torch.finfo(torch.float32).eps if eps is None else eps
    return _scaled(build, x, mean_along(build, build.apply("mul", x, x), "c"), eps, weight, None)


def _by_channel(x: View, normalized_shape: Sequence[int]) -> Value:
    if len(normalized_shape) != 1:
        raise UnsupportedError("it works on several axes at once")
    return x.shaped("c")
