"""Means, variances and norms along one axis of a signal, which is "b", "c", "t" or "1".

They are in fp32. A variance sums squared deviations, since E[x²] - E[x]² would cancel.
"""

from snakefuse.ir.graph import Value
from snakefuse.ir.types import UnsupportedError
from snakefuse.passes.fold import Builder


def sum_along(build: Builder, x: Value, axis: str) -> Value:
    if axis == "t":
        return build.sum(x)
    if axis == "b":
        raise UnsupportedError("it mixes the items of a batch")
    return x if axis == "1" else build.sum_channels(x)


def _count(build: Builder, x: Value, axis: str) -> Value:
    return build.count(x.length) if axis == "t" else build.scalar(x.channels if axis == "c" else 1)


def mean_along(build: Builder, x: Value, axis: str) -> Value:
    return build.apply("div", sum_along(build, x, axis), _count(build, x, axis))


def centred_along(build: Builder, x: Value, axis: str) -> Value:
    return build.apply("sub", x, mean_along(build, x, axis))


def variance_along(build: Builder, x: Value, axis: str, correction: float = 0) -> Value:
    centred, count = centred_along(build, x, axis), _count(build, x, axis)
    squares = (
        build.squared_deviations(x) if axis == "t" else sum_along(build, build.apply("mul", centred, centred), axis)
    )
    return build.apply("div", squares, build.apply("sub", count, correction) if correction else count)


def scaled(
    build: Builder, centred: Value, variance: Value, eps: float, gain: Value | None, bias: Value | None
) -> Value:
    scale = build.apply("div", 1, build.apply("sqrt", build.apply("add", variance, eps)))
    y = build.apply("mul", centred, scale)
    y = y if gain is None else build.apply("mul", y, gain)
    return y if bias is None else build.apply("add", y, bias)
