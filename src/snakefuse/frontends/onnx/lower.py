"""Goes through a model's nodes in order, and gives each to a region that can take it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy
import torch
from onnx import NodeProto, TensorProto

from snakefuse.frontends.onnx import layers, layout, pointwise
from snakefuse.frontends.onnx.file import Array, OnnxFile, is_standard
from snakefuse.frontends.onnx.site import RULES, Extent, Region, Site, Sizes, View
from snakefuse.ir.types import UnsupportedError, require
from snakefuse.passes.fold import Builder

__all__ = ["Lowered", "layout", "lower", "pointwise"]

_MOVE_SIZES = ("Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Identity", "Cast")
_FIRST_TOKEN = -(2**62)


class Lowered(NamedTuple):
    views: dict[str, View]
    reasons: dict[int, str]  # by node, why no region took one that it came to


def lower(file: OnnxFile, device: torch.device) -> Lowered:
    return _Lowering(file, device).run()


def _delicate(file: OnnxFile) -> set[int]:
    """The nodes that lead to a running sum, as of a phase or of durations. Their other readers stay with them, so that
    onnxruntime rewrites them as it does in the whole model."""
    sums = (node.input[0] for node in file.nodes.values() if node.op_type == "CumSum")
    sizes = {node.output[0] for node in file.nodes.values() if node.op_type == "Shape"}
    leading = file.ancestry(sums, sizes | file.constants)[0]
    made = {name for number in leading for name in file.nodes[number].output}
    return leading | {number for number, names in enumerate(file.reads) if made.intersection(names)}


class _Lowering:
    def __init__(self, file: OnnxFile, device: torch.device) -> None:
        self._file, self._device = file, device
        self._known: dict[str, View | Sizes] = {}
        self._upstream: dict[str, set[Region]] = {}
        self._tokens: dict[int, Extent] = {}
        self._reasons = dict.fromkeys(_delicate(file), "a running sum would magnify any change in its rounding")

    def run(self) -> Lowered:
        for number, node in self._file.nodes.items():
            upstream = set().union(*(self._upstream.get(each, ()) for each in self._file.reads[number]))
            self._file.fixed.update(self._file.made_from(number, self._file.fixed))
            if not (node.output[0] in self._file.fixed or number in self._reasons or self._follow_sizes(node)):
                for region in self._candidates(node):
                    try:
                        self._take(node, region)
                    except UnsupportedError as error:
                        self._reasons.setdefault(number, str(error))
                    else:
                        upstream.add(region)
                        break
            self._upstream |= dict.fromkeys(node.output, upstream)
        return Lowered({name: each for name, each in self._known.items() if isinstance(each, View)}, self._reasons)

    def _candidates(self, node: NodeProto) -> Iterator[Region]:
        """Where two meet, the larger goes on."""
        kind = Sizes if node.op_type == "ConstantOfShape" else View
        regions = dict.fromkeys(it.region for each in node.input if isinstance(it := self._known.get(each), kind))
        yield from sorted(regions, key=lambda each: -each.work)
        if node.op_type in layers.CONVOLUTIONS and not regions:
            yield Region(Builder(self._device))

    def _take(self, node: NodeProto, region: Region) -> None:
        require(is_standard(node) and node.op_type in RULES, "there is no kernel for it")
        maker = self._file.makers.get(node.input[0], -1)
        is_quantised = maker >= 0 and self._file.nodes[maker].op_type == "DequantizeLinear"
        require(not (is_quantised and node.op_type in layers.CONVOLUTIONS), "onnxruntime runs it in integers")
        region.build.label = node.name.removesuffix(node.op_type).strip("/")
        try:
            results = RULES[node.op_type](Site(self._file, node, region, self._known, self._upstream))
        except (TypeError, ValueError, LookupError, ArithmeticError, StopIteration) as error:
            # A rule counts on the usual attributes and ranks.
            raise UnsupportedError("there is no kernel for it in this form") from error
        self._known.update(zip(node.output, results if isinstance(results, list) else [results], strict=False))

    def _follow_sizes(self, node: NodeProto) -> bool:
        """Whether it only moves a signal's sizes about. If none that it keeps depends on the input, it is fixed."""
        given = {name: self._known.get(name) for name in node.input if name and name not in self._file.fixed}
        regions = {each.region for each in given.values() if each}
        if not is_standard(node) or len(regions) != 1 or not all(given.values()):
            return False
        if node.op_type == "Shape" and isinstance(view := given[node.input[0]], View):
            bounds = {each.name: each.i for each in node.attribute}
            extents = view.extents[bounds.get("start") : bounds.get("end")]
            array: Array | None = numpy.array(list(map(self._token, extents)), numpy.int64)
        elif node.op_type in _MOVE_SIZES and all(isinstance(each, Sizes) for each in given.values()):
            is_narrowed = node.op_type == "Cast" and node.attribute[0].i != TensorProto.INT64
            if is_narrowed or (node.op_type != "Concat" and [*given] != [node.input[0]]):
                return False
            arrays: dict[str, Array | None] = {
                name: each.array for name, each in given.items() if isinstance(each, Sizes)
            }
            arrays |= {name: self._file.array(name) for name in node.input if name in self._file.fixed}
            array = self._file.evaluate(node, arrays)[node.output[0]]
        else:
            array = None
        if array is None:
            return False
        if self._tokens.keys() & set(array.flat):
            self._known[node.output[0]] = Sizes(regions.pop(), array, self._tokens)
        else:
            self._file.fix(node.output[0], array)
        return True

    def _token(self, extent: Extent) -> int:
        if isinstance(extent, int):
            return extent
        self._tokens[token := _FIRST_TOKEN + len(self._tokens)] = extent
        return token
