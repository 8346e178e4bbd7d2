"""One node as a rule sees it, in the region that is to take it, and the table of rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy
import torch
from onnx import NodeProto, helper
from torch import Tensor

from snakefuse.frontends.onnx.file import Array, OnnxFile
from snakefuse.ir.graph import Value
from snakefuse.ir.length import Length
from snakefuse.ir.ops.sources import Input
from snakefuse.ir.types import Type, UnsupportedError, require
from snakefuse.passes.fold import Builder

Extent: TypeAlias = int | Length | None  # one size of a signal's tensor. None is the batch.


class Import(NamedTuple):
    name: str
    value: Value
    axes: str


@dataclass(eq=False)
class Region:
    build: Builder
    imports: list[Import] = field(default_factory=list)  # by port. The first sets the batch and the frames.
    sources: set[Region] = field(default_factory=set)  # those that its imports come from, by any way
    work: int = 0  # its convolutions' weights
    layers: int = 0  # those of them that are dense and have several taps
    has_one_item: bool = False  # the model counts on a batch of one

    def follows(self, other: Region) -> bool:
        found = [self]
        for each in found:
            found += each.sources.difference(found)
        return other in found


class View(NamedTuple):
    """A tensor as a view of a signal. `axes` has b, c and t for the signal's three, and 1 for any of size one."""

    region: Region
    value: Value
    axes: str
    dtype: torch.dtype

    @property
    def extents(self) -> list[Extent]:
        sizes: dict[str, Extent] = {"b": None, "c": self.value.channels, "t": self.value.length, "1": 1}
        return [sizes[axis] for axis in self.axes]

    def on(self, value: Value, axes: str | None = None) -> View:
        """Another signal with the same axes, or with these."""
        axes = (axes or self.axes).replace("c", "c" if value.channels > 1 else "1")
        return self._replace(value=value, axes=axes.replace("t", "t" if value.type.is_timed else "1"))

    def laid_out_as(self, axes: str) -> bool:
        return len(axes) == len(self.axes) and all(it in (its, "1") for it, its in zip(self.axes, axes, strict=True))


class Sizes(NamedTuple):
    """An integer tensor made of a region's sizes. Each that depends on the input stands in it as a token."""

    region: Region
    array: Array
    tokens: Mapping[int, Extent]

    @property
    def extents(self) -> list[Extent]:
        return [self.tokens.get(each, each) for each in self.array.flatten().tolist()]


@dataclass
class Site:
    file: OnnxFile
    node: NodeProto
    region: Region
    known: Mapping[str, View | Sizes]
    upstream: Mapping[str, set[Region]]  # of each tensor

    @property
    def build(self) -> Builder:
        return self.region.build

    @property
    def attributes(self) -> dict[str, Any]:
        values = ((each.name, helper.get_attribute_value(each)) for each in self.node.attribute)
        return {name: value.decode() if isinstance(value, bytes) else value for name, value in values}

    def has(self, position: int) -> bool:
        return position < len(self.node.input) and bool(self.node.input[position])

    def view(self, position: int = 0) -> View:
        if not (view := self.own(position)):
            raise UnsupportedError("the signal comes in at another of its inputs")
        return view

    def own(self, position: int) -> View | None:
        found = self.known.get(self.node.input[position])
        return found if isinstance(found, View) and found.region is self.region else None

    def is_fixed(self, position: int) -> bool:
        return self.node.input[position] in self.file.fixed

    def tensor(self, position: int) -> Tensor:
        """A weight, on the CPU."""
        array = self.file.array(self.node.input[position])
        if array is None:
            raise UnsupportedError("a weight or a setting depends on the input")
        return torch.from_numpy(numpy.require(array, requirements=["C", "W"]))

    def weight(self, position: int) -> Tensor:
        return self.tensor(position).to(self.build.device, torch.float32)

    def setting(self, position: int, name: str, default: Any = None) -> Any:
        """A list, which was an attribute in older opsets and is an input in newer ones."""
        if not self.has(position):
            return self.attributes.get(name, default)
        sizes = self.known.get(self.node.input[position])
        is_ours = isinstance(sizes, Sizes) and sizes.region is self.region
        return sizes.extents if is_ours and isinstance(sizes, Sizes) else self.tensor(position).flatten().tolist()

    def shape(self, position: int) -> Sequence[int | None] | None:
        """Of a tensor from outside the region, as far as it is known."""
        other = self.known.get(name := self.node.input[position])
        if isinstance(other, View):
            return [each if isinstance(each, int) else None for each in other.extents]
        return self.file.shape(name)

    def imported(self, position: int, channels: int, length: Length, axes: str) -> Value:
        region, name, type = self.region, self.node.input[position], Type(torch.float32, channels, length)
        sources = self.upstream.get(name, set())
        require(not any(each.follows(region) for each in sources), "it waits for nodes that onnxruntime runs")
        region.sources |= sources
        for each in region.imports:
            if (each.name, each.value.type, each.axes) == (name, type, axes):
                return each.value
        region.imports.append(Import(name, self.build.add(Input(len(region.imports), type)), axes))
        return region.imports[-1].value


Rule = TypeVar("Rule", bound=Callable[[Site], View | list[View]])
RULES: dict[str, Callable[[Site], View | list[View]]] = {}


def rule(*op_types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register
