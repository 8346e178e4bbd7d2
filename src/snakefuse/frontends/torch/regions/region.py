"""The calls from some signals, through a telltale call, to a tensor that is a signal again."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snakefuse.frontends.torch.capture import Capture
from snakefuse.frontends.torch.excerpts import Excerpt
from snakefuse.frontends.torch.sizes import size_at
from snakefuse.frontends.torch.trace import Call
from snakefuse.frontends.torch.views import Folded, View
from snakefuse.ir.length import Size
from snakefuse.ir.types import UnsupportedError, require

# The calls that only move, scale or add values.
LINEAR = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose"}
LINEAR |= {"permute", "movedim", "swapaxes", "mT", "contiguous", "clone", "detach", "expand", "expand_as", "repeat"}
LINEAR |= {"repeat_interleave", "getitem", "narrow", "select", "split", "chunk", "unbind", "pick", "cat", "stack"}
LINEAR |= {"to", "type", "type_as", "float", "half", "bfloat16", "view_as_complex", "view_as_real", "dropout"}
LINEAR |= {"neg", "add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "iadd", "imul", "size", "dim"}
_TOLERANCE = 2e-4  # as a share of the peak


@dataclass
class Region:
    capture: Capture
    views: Mapping[int, View]
    sizes: Mapping[int, Any]  # see Excerpt
    on_values: Collection[int]  # the calls that depend on more than the input's sizes
    checked_sizes: set[int]  # it adds those of `sizes` that it has seen to be right
    core: int  # the telltale call
    end: int

    def call(self, index: int) -> Call:
        return self.capture.trace.calls[index]

    def shape(self, index: int) -> tuple[int, ...]:
        """At the first of the capture's sizes."""
        require(index in self.capture.seen, "it takes something that is no tensor")
        return self.capture.seen[index].shapes[0]

    def source_of(self, index: int) -> int:
        """The one signal that this tensor is made from."""
        sources = set(self.sources_of(index, LINEAR))
        # A single head passes for a signal, and so does each step that turns it.
        while len(self.shape(latest := max(sources))) > 3 and self._name(latest) in LINEAR:
            given = (ref for ref in self.call(latest).refs if ref in self.on_values)
            sources = sources - {latest} | {each for ref in given for each in self.sources_of(ref, LINEAR)}
        require(len(sources) == 1, "its arguments are not each made from one signal")
        return latest

    def sources_of(self, index: int, through: Collection[str]) -> list[int]:
        """The signals that this tensor is made from, by calls with these names."""
        sources, queue = [], [index]
        for each in queue:
            if each in self.views:
                sources.append(each)
            else:
                require(self._name(each) in through, f"no kernel has `{self._name(each)}` in that place")
                queue += dict.fromkeys(
                    ref for ref in self.call(each).refs if ref in self.on_values and ref not in queue
                )
        return sources

    def _name(self, index: int) -> str:
        return self.call(index).name.strip("_") if index in self.capture.trace.calls else "an argument"

    def tensors(self, signals: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """These (B, C, T) signals as the model has them. A folded one has its parts side by side."""
        tensors = {}
        for index, signal in signals.items():
            view = self.views[index]
            folding = (len(view.value.parts), view.value.is_interleaved) if isinstance(view.value, Folded) else ()
            tensors[index] = as_tensor(signal, view.axes, *folding)
        return tensors

    def excerpt(self, wanted: Iterable[int], given: Collection[int] = (), also: Collection[str] = ()) -> Excerpt:
        """What it does to the given values must be LINEAR, or `also`."""
        excerpt = Excerpt(self.capture.trace.calls, self.sizes, wanted, given)
        for index, call in excerpt.calls.items():
            if index in self.on_values and (name := call.name.strip("_")) not in LINEAR and name not in also:
                raise UnsupportedError(f"no kernel has `{name}` in that place")
        return excerpt

    def require_no_thresholds(self, excerpt: Excerpt, also: Collection[str]) -> None:
        """That it treats late rows as it does the early ones that probes see, also in what it makes from sizes."""
        for name in {call.name.strip("_") for call in excerpt.varying_calls} - LINEAR - {"floordiv", *also}:
            raise UnsupportedError(f"with `{name}`, it may treat a long input otherwise")

    def check(self, excerpt: Excerpt, size: Size, signals: Mapping[int, Tensor], expected: Tensor) -> None:
        """That from these (B, C, T) signals the region makes the expected tensor."""
        values = excerpt(size, self.tensors(signals))
        found = values[self.end]
        is_close = found.shape == expected.shape and (found - expected).abs().max() <= _TOLERANCE * expected.abs().max()
        require(bool(is_close), "it computes something other than the kernel would")
        for index, known in self.sizes.items():
            call = self.call(index)
            if call.refs[0] in values and call.refs[0] not in signals:
                require(call.run(values) == size_at(known, size), "a size in it does not follow from the model's")
                self.checked_sizes.add(index)


def as_signal(tensor: Tensor, axes: str, folds: int = 1, is_interleaved: bool = True) -> Tensor:
    """The inverse of `as_tensor`."""
    order = [axes.index(axis) for axis in "bct" if axis in axes] + [n for n, axis in enumerate(axes) if axis == "1"]
    signal = tensor.permute(order).reshape([tensor.shape[axes.index(axis)] if axis in axes else 1 for axis in "bct"])
    parts: Tensor = (
        signal.unflatten(0, (-1, folds)) if is_interleaved else signal.unflatten(0, (folds, -1)).transpose(0, 1)
    )
    return parts.flatten(1, 2)


def as_tensor(signal: Tensor, axes: str, folds: int = 1, is_interleaved: bool = True) -> Tensor:
    """From (B, C, T) to the axes of a View. With `folds`, so many runs of its channels go into the batch."""
    require("r" not in axes, "it takes the rows of all items at once")
    parts = signal.unflatten(1, (folds, -1))
    signal = (parts if is_interleaved else parts.transpose(0, 1)).flatten(0, 1)
    kept = [axis for axis in axes if axis != "1"]
    shape = [1 if axis == "1" else signal.shape["bct".index(axis)] for axis in axes]
    order = ["bct".index(axis) for axis in (*kept, *sorted(set("bct") - set(kept)))]
    return signal.permute(order).reshape(shape).contiguous()


def noise(*shape: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cpu", generator=torch.Generator().manual_seed(seed))
