"""Views, indexing, padding, splits and joins."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from snakefuse.frontends.torch.rules.table import fixed, rule
from snakefuse.frontends.torch.views import Complex, Stacked, View, Zeros
from snakefuse.geometry import ceil_div
from snakefuse.ir.graph import Value
from snakefuse.ir.length import Length
from snakefuse.ir.ops.concat import Concat
from snakefuse.ir.types import UnsupportedError
from snakefuse.passes.fold import Builder

RESHAPES = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")


def reshape(x: View, axes: str) -> Value | Complex:
    if x.axes.replace("1", "") != axes.replace("1", ""):
        raise UnsupportedError("it rearranges channels or time")
    return x.value


def keep_time_axis(build: Builder, input: View, dim: int | Sequence[int] | None = None) -> None:
    """`squeeze` would take it from a signal of one sample."""
    dims = range(len(input.axes)) if dim is None else [dim] if isinstance(dim, int) else dim
    if any(input.axes[each] == "t" for each in dims):
        build.assume_not_negative((input.value if isinstance(input.value, Value) else input.value.real).length - 2)


@rule("transpose", "permute", "movedim", "swapaxes", "t", "T", "mT", "contiguous", "clone", "detach", "data")
@rule("expand", "expand_as", "to", "type", "type_as", "long", "int", "float", "half", "bfloat16", "cpu", "cuda")
def unchanged(build: Builder, input: View, *args: Any, **kwargs: Any) -> Value | Complex:
    """A view's axes, dtype and device are read off the real result, and checked there."""
    if any(getattr(each, "dtype", each) is torch.bool for each in (*args, *kwargs.values())):
        return build.apply("eq", build.apply("eq", input.signal, 0), 0)
    return input.value


@rule("pad")
def pad(build: Builder, input: View, pad: Sequence[Any], mode: str = "constant", value: float | None = None) -> Value:
    x = input.signal
    for axis, left, right in zip(input.axes[::-1], pad[::2], pad[1::2], strict=False):
        if (left, right) != (0, 0):
            fixed(value)
            if axis != "t" or isinstance(left, Length):
                raise UnsupportedError("only time can be padded, and on the left only by a fixed amount")
            length = x.length + int(left) + (right if isinstance(right, Length) else int(right))
            x = build.pad(x, int(left), length, "zeros" if mode == "constant" else mode, value or 0.0)
    return x


@rule("__getitem__")
def index(build: Builder, input: View, key: Any) -> Value:
    keys = [each for each in (key if isinstance(key, tuple) else (key,)) if each is not None]
    if not all(each is ... or type(each) in (int, slice) for each in keys):
        raise UnsupportedError("it indexes with tensors or lists")
    if ... in keys:
        place = keys.index(...)
        keys[place : place + 1] = [slice(None)] * (len(input.axes) - len(keys) + 1)
    x = input.signal
    for axis, each in zip(input.axes, keys, strict=False):
        x = _cut(build, x, axis, each if isinstance(each, slice) else slice(each, each + 1 or None))
    return x


@rule("narrow")
def narrow(build: Builder, input: View, dim: int, start: int, length: Any) -> Value:
    if start < 0:
        raise UnsupportedError("it counts from the end")
    return _cut(build, input.signal, input.axis(dim), slice(start, length + start))


def _cut(build: Builder, x: Value, axis: str, cut: slice) -> Value:
    start, stop = cut.start or 0, cut.stop
    if cut.step not in (None, 1):
        raise UnsupportedError("it takes steps")
    if axis == "1" or (start, stop) == (0, None):
        return x
    if axis == "c":
        channels = range(x.channels)[start:stop]
        return build.slice(x, channels.start, len(channels))
    if axis != "t" or not isinstance(start, int) or start < 0:
        raise UnsupportedError("it cuts the batch, or counts time from the end")
    end = stop if isinstance(stop, Length) else x.length + (stop or 0)
    if (isinstance(stop, int) and stop >= 0) or (end - x.length).bounds[1] > 0:
        raise UnsupportedError("it ends at a time that the signal may not reach")
    return build.pad(x, -start, end - start)


@rule("split", "split_with_sizes")
def split(build: Builder, input: View, split_size: int | Sequence[int], dim: int = 0) -> list[Value]:
    x = input.signal
    if input.axis(dim) != "c":
        raise UnsupportedError("only channels can be split")
    if isinstance(split_size, int):
        split_size = [min(split_size, x.channels - start) for start in range(0, x.channels, split_size)]
    return [build.slice(x, end - size, size) for size, end in zip(split_size, accumulate(split_size), strict=True)]


@rule("unbind")
def unbind(build: Builder, input: View, dim: int = 0) -> list[Value]:
    return [input.signal] if input.axis(dim) == "1" else split(build, input, 1, dim)


@rule("select")
def select(build: Builder, input: View, dim: int, index: int) -> Value:
    return _cut(build, input.signal, input.axis(dim), slice(index, index + 1 or None))


@rule("stack")
def stack(build: Builder, tensors: Sequence[View], dim: int = 0) -> Value | Stacked:
    parts, rank = [each.signal for each in tensors], len(tensors[0].axes) + 1
    if len(parts) > 1 and "c" in tensors[0].axes:
        return Stacked(parts, dim % rank, rank)
    return build.add(Concat(), *parts)


@rule("chunk")
def chunk(build: Builder, input: View, chunks: int, dim: int = 0) -> list[Value]:
    return split(build, input, ceil_div(input.signal.channels, chunks), dim)


@rule("cat", "concat", "concatenate")
def cat(build: Builder, tensors: Sequence[Any], dim: int = 0) -> Value:
    signals = [place for place, each in enumerate(tensors) if not isinstance(each, Zeros)]
    if len(signals) == 1 and (view := tensors[signals[0]]).axis(dim) == "t":
        left, right = (
            sum(each.shape[dim] for each in side) for side in (tensors[: signals[0]], tensors[signals[0] + 1 :])
        )
        return build.pad(view.signal, left, view.signal.length + left + right)
    if any(each.axis(dim) != "c" and (each.axis(dim) != "1" or "c" in each.axes) for each in tensors):
        raise UnsupportedError("only channels can be joined")
    return build.add(Concat(), *(each.signal for each in tensors))
