"""Views, indexing, padding, splits and joins."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from snakefuse.frontends.filters import every
from snakefuse.frontends.torch.rules.table import fixed, rule
from snakefuse.frontends.torch.views import Fill, Shown, Stacked, View, first_signal
from snakefuse.geometry import ceil_div
from snakefuse.ir.graph import Value
from snakefuse.ir.length import Length
from snakefuse.ir.ops.concat import Concat
from snakefuse.ir.types import UnsupportedError, require
from snakefuse.passes.fold import Builder

RESHAPES = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")


def reshape(x: View, result: View) -> Shown:
    before, after = (each.axes.replace("1", "").replace("r", "bt") for each in (x, result))
    require(before == after, "it rearranges channels or time")
    return x.value


def keep_time_axis(build: Builder, input: View, dim: int | Sequence[int] | None = None) -> None:
    """`squeeze` would take it from a signal of one sample."""
    dims = range(len(input.axes)) if dim is None else [dim] if isinstance(dim, int) else dim
    if any(input.axes[each] == "t" for each in dims):
        build.assume_not_negative(first_signal(input.value).length - 2)


@rule("transpose", "permute", "movedim", "swapaxes", "t", "T", "mT", "contiguous", "clone", "detach", "data")
@rule("repeat")
@rule("expand", "expand_as", "to", "type", "type_as", "long", "int", "float", "half", "bfloat16", "cpu", "cuda")
def unchanged(build: Builder, input: View, *args: Any, **kwargs: Any) -> Shown:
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
    x = input.signal
    for axis, cut, _ in cuts_of(input.axes, key):
        x = _cut(build, x, axis, cut)
    return x


def index_stack(build: Builder, name: str, input: Stacked, key: Any) -> Value:
    cuts = cuts_of("?" * input.rank, key)
    _, picked, stays = cuts.pop(input.axis)
    require(not stays and all(cut == slice(0, None) for _, cut, _ in cuts), "it has two axes of channels")
    part: Value = input.parts[picked.start]
    return part


def cuts_of(axes: str, key: Any) -> list[tuple[str, slice, bool]]:
    """Each axis, what the key takes of it, and whether it stays an axis."""
    keys = [each for each in (key if isinstance(key, tuple) else (key,)) if each is not None]
    require(all(each is ... or type(each) in (int, slice) for each in keys), "it indexes with tensors or lists")
    keys += [...] * (... not in keys)
    keys[keys.index(...) : keys.index(...) + 1] = [slice(None)] * (len(axes) - len(keys) + 1)
    return [
        (axis, slice(each.start or 0, each.stop, None if each.step == 1 else each.step), True)
        if isinstance(each, slice)
        else (axis, slice(each, each + 1 or None), False)
        for axis, each in zip(axes, keys, strict=True)
    ]


def first_row_mask(build: Builder, x: Value) -> Value:
    """One channel as long as x: a one, and then zeros."""
    return build.pad(build.like(build.slice(x, 0, 1), build.scalar(0)), 1, x.length, "zeros", 1.0)


@rule("narrow")
def narrow(build: Builder, input: View, dim: int, start: int, length: Any) -> Value:
    if start < 0:
        raise UnsupportedError("it counts from the end")
    return _cut(build, input.signal, input.axis(dim), slice(start, length + start))


def _cut(build: Builder, x: Value, axis: str, cut: slice) -> Value:
    start, stop = cut.start or 0, cut.stop
    if cut.step is not None:
        require(axis == "t" and type(cut.step) is int, "it takes steps")
        return every(build, _cut(build, x, axis, slice(start, stop)), cut.step)
    if axis == "1" or (start, stop) == (0, None):
        return x
    if axis == "c":
        channels = range(x.channels)[start:stop]
        return build.slice(x, channels.start, len(channels))
    if axis != "t" or not isinstance(start, int) or start < 0:
        raise UnsupportedError("it cuts the batch, or counts time from the end")
    if (start, stop) == (0, 1):
        build.first_rows[row := build.sum(build.apply("where", first_row_mask(build, x), x, 0))] = x
        return row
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
    signals = [place for place, each in enumerate(tensors) if not isinstance(each, Fill)]
    if len(signals) == 1 and (view := tensors[signals[0]]).axis(dim) == "t":
        return _with_margins(build, view, dim, tensors[: signals[0]], tensors[signals[0] + 1 :])
    if any(each.axis(dim) != "c" and (each.axis(dim) != "1" or "c" in each.axes) for each in tensors):
        raise UnsupportedError("only channels can be joined")
    return build.add(Concat(), *(each.signal for each in tensors))


def _with_margins(build: Builder, view: View, dim: int, before: Sequence[Fill], after: Sequence[Fill]) -> Value:
    x, margins = view.signal, [*before, *after]
    require(not any(each.is_timed for each in margins), "it changes the length by more than a bounded amount")
    left, right = (sum(each.seen.shapes[0][dim] for each in side) for side in (before, after))
    if all(isinstance(each.value, View) for each in before) and not after:
        copied = {(each.value.value, each.value.axes) for each in before if isinstance(each.value, View)}
        require(copied <= {(x, view.axes)}, "it joins another signal's first row")
        return build.pad(x, left, x.length + left, "replicate")
    values = {each.number for each in margins}
    require(len(values) == 1, "it joins several numbers")
    return build.pad(x, left, x.length + left + right, "zeros", values.pop())
