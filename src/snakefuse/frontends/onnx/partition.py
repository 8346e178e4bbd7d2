"""Decides which regions run on the kernels, and cuts the rest into as few of onnxruntime's parts as can be."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from snakefuse.frontends.onnx.file import OnnxFile
from snakefuse.frontends.onnx.lower import Lowered
from snakefuse.frontends.onnx.site import Region, View
from snakefuse.ir.graph import Graph

# Each region costs one more session of onnxruntime's, and two changes of layout. One pays if it has so many layers, or
# such a share of the model's.
_FEWEST_LAYERS, _LEAST_SHARE = 3, 0.25
_QUANTISED = ("ConvInteger", "QLinearConv")
_HEAVY = ("Conv", "MatMul", "Gemm", "LSTM", "GRU")


class Part(NamedTuple):
    """Some of the model's nodes. With a region, the kernels run them."""

    nodes: set[int]
    inputs: list[str]
    outputs: list[str]
    region: Region | None = None
    exports: Mapping[int, View] = {}  # by port, in the order of the outputs

    @property
    def graph(self) -> Graph:
        assert self.region
        return self.region.build.finish({port: view.value for port, view in self.exports.items()})


def partition(file: OnnxFile, lowered: Lowered) -> list[Part]:
    """In an order in which they can run."""
    regions = {each.region for each in lowered.views.values()}
    layers = sum(each.layers for each in regions) + sum(node.op_type in _QUANTISED for node in file.nodes.values())
    enough = max(1, min(_FEWEST_LAYERS, _LEAST_SHARE * layers))
    ours = {name: view for name, view in lowered.views.items() if view.region.layers >= enough}

    # From the outputs back: what each region must hand on, and which nodes are left.
    exports, left, needed = defaultdict[Region, list[str]](list), set[int](), set(queue := list(file.outputs))
    for name in queue:
        if name in ours:
            exports[ours[name].region].append(name)
            read = [each.name for each in ours[name].region.imports]
        else:
            left.update([file.makers[name]] if name in file.makers else ())
            read = file.reads[file.makers[name]] if name in file.makers else []
        queue += (new := [each for each in dict.fromkeys(read) if each not in needed])
        needed.update(new)

    turns = _turns(file, ours, left)
    parts: list[tuple[int, Part]] = []
    for region, names in exports.items():
        nodes, inputs = file.ancestry(names, {each.name for each in region.imports})
        views = dict(enumerate(map(ours.__getitem__, names), len(region.imports)))
        parts.append((turns[names[0]], Part(nodes, inputs, names, region, views)))

    wanted = {*file.outputs, *(name for _, part in parts for name in part.inputs)} - ours.keys() - file.inputs.keys()
    for turn in sorted({turns[name] for name in turns if name not in ours} | {0}, reverse=True):
        outputs = sorted(name for name in wanted if turns.get(name, 0) == turn)
        earlier = {name for name, its in turns.items() if its < turn and name not in file.constants}
        nodes, inputs = file.ancestry(outputs, earlier | file.inputs.keys())
        parts += [(turn, Part(nodes, inputs, outputs))] * bool(outputs)
        wanted |= set(inputs) - ours.keys() - file.inputs.keys()
    return _in_order(parts)


def left_over(file: OnnxFile, lowered: Lowered, parts: list[Part]) -> list[str]:
    """A line for each layer that onnxruntime runs, and for each node at which a region of ours ends."""
    left = {number for part in parts if not part.region for number in part.nodes}
    ours = {name for part in parts if part.region for name in part.outputs}

    def reason(number: int) -> str:
        if file.nodes[number].output[0] in lowered.views:
            return "its region has too few layers"
        return lowered.reasons.get(number, "no region reaches it")

    return [
        f"{node.op_type}: {reason(number)}"
        for number, node in file.nodes.items()
        if number in left and (any(each in node.op_type for each in _HEAVY) or ours.intersection(node.input))
    ]


def _turns(file: OnnxFile, ours: Mapping[str, View], left: set[int]) -> dict[str, int]:
    """The first turn at which each tensor can be made. onnxruntime has the even ones, and the regions the odd."""

    @cache
    def turn_of(region: Region) -> int:
        return max(turns.get(each.name, 0) for each in region.imports) | 1

    turns: dict[str, int] = {}
    while True:  # until none is put off: a region's later imports hold up its earlier results
        before = dict(turns)
        turn_of.cache_clear()
        for number, node in file.nodes.items():
            if number in left:
                latest = max((turns.get(each, 0) for each in file.reads[number]), default=0)
                turns |= dict.fromkeys(node.output, latest + latest % 2)
            turns |= {name: turn_of(ours[name].region) for name in node.output if name in ours}
        if turns == before:
            return turns


def _in_order(parts: list[tuple[int, Part]]) -> list[Part]:
    """Regions of one turn may feed each other."""
    regions = [part.region for _, part in parts if part.region]
    return [
        part
        for _, part in sorted(
            parts, key=lambda it: (it[0], sum(map(it[1].region.follows, regions)) if it[1].region else 0)
        )
    ]
