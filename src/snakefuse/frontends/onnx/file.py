"""An ONNX model: its nodes in order, what is known of its tensors, and any part of it as a model of its own."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from graphlib import TopologicalSorter
from typing import Any, TypeAlias

import numpy
import onnx
import onnx.inliner
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = list[int | None]  # None for a size that depends on the input

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_SMALL = 1024  # elements. Shape inference reads no larger constant.


class OnnxFile:
    def __init__(self, model: ModelProto) -> None:
        """It takes the weights out of the model, as arrays that torch can share."""
        self.initializers: dict[str, Array] = {
            each.name: numpy_helper.to_array(each).copy() for each in model.graph.initializer
        }
        model.graph.ClearField("initializer")
        self.model = model = onnx.inliner.inline_local_functions(
            model
        )  # a copy, since protobuf frees only whole models
        self.inputs = {each.name: each for each in model.graph.input if each.name not in self.initializers}
        self.outputs = {each.name: each for each in model.graph.output}
        listed = list(model.graph.node)
        self.makers = {name: number for number, node in enumerate(listed) for name in node.output if name}
        self.reads = [list(dict.fromkeys(_names_read(node))) for node in listed]
        earlier = {n: [self.makers[it] for it in its if it in self.makers] for n, its in enumerate(self.reads)}
        # By their numbers. Quantisers and converters leave them in any order.
        self.nodes = {number: listed[number] for number in TopologicalSorter(earlier).static_order()}
        self.opsets = {each.domain: each.version for each in model.opset_import}
        self.types = self._inferred_types()
        self._arrays: dict[str, Array | None] = {}
        self.constants = set(self.initializers)  # the tensors that are made from no input
        for number in self.nodes:
            self.constants.update(self.made_from(number, self.constants))
        self.fixed = set(self.constants)  # and those made from the sizes that no input changes, as they are found

    def made_from(self, number: int, names: set[str]) -> Iterable[str]:
        """A node's outputs, if these tensors alone decide them."""
        node = self.nodes[number]
        is_decided = is_standard(node) and not node.op_type.startswith(_RANDOM) and names.issuperset(self.reads[number])
        return node.output if is_decided else ()

    def fix(self, name: str, array: Array) -> None:
        self.fixed.add(name)
        self._arrays[name] = array

    def shape(self, name: str) -> Shape | None:
        if name not in self.types or not self.types[name].type.tensor_type.HasField("shape"):
            return None
        return [each.dim_value if each.dim_value > 0 else None for each in self.types[name].type.tensor_type.shape.dim]

    def array(self, name: str) -> Array | None:
        """The value of a fixed tensor, which is worked out when it is first asked for."""
        if name in self.fixed and name not in self._arrays:
            if name in self.initializers:
                return self.initializers[name]
            number = self.makers[name]
            self._arrays |= self.evaluate(self.nodes[number], {each: self.array(each) for each in self.reads[number]})
        return self._arrays.get(name)

    def evaluate(self, node: NodeProto, inputs: Mapping[str, Array | None]) -> dict[str, Array | None]:
        """None for each output, if onnx cannot."""
        if node.op_type == "Constant" and node.attribute[0].name == "value":  # most are, and the evaluator is slow
            return {node.output[0]: numpy_helper.to_array(node.attribute[0].t)}
        if all(each is not None for each in inputs.values()):
            graph = helper.make_graph([node], "", _named(inputs), _named(node.output))
            try:
                results: Any = ReferenceEvaluator(graph, opsets=self.opsets).run(None, dict(inputs))
                return dict(zip(node.output, map(numpy.asarray, results), strict=True))
            except Exception:  # of any class. Then onnxruntime runs it, or says what is wrong.
                pass
        return dict.fromkeys(node.output)

    def ancestry(self, names: Iterable[str], given: Collection[str]) -> tuple[set[int], list[str]]:
        """The nodes that make these tensors, and which of the given ones they start from."""
        numbers, reached, seen = set[int](), list[str](), set(queue := list(names))
        for name in queue:
            if name in given:
                reached.append(name)
            elif name in self.makers:
                numbers.add(self.makers[name])
                queue += (new := [each for each in self.reads[self.makers[name]] if each not in seen])
                seen.update(new)
        return numbers, reached

    def part(self, numbers: Collection[int], inputs: Mapping[str, int], outputs: Collection[str]) -> bytes:
        """A model of these nodes. `inputs` have their element types."""
        model = ModelProto(ir_version=max(4, self.model.ir_version), opset_import=self.model.opset_import)
        read = {name for number in numbers for name in self.reads[number]}.union(outputs)
        model.graph.name = self.model.graph.name
        model.graph.node.extend(node for number, node in self.nodes.items() if number in numbers)
        model.graph.initializer.extend(
            numpy_helper.from_array(each, name) for name, each in self.initializers.items() if name in read
        )
        inner = read - inputs.keys()  # onnxruntime fuses by the file's notes of their shapes, and then rounds alike
        model.graph.value_info.extend(each for each in self.model.graph.value_info if each.name in inner)
        for name, kind in inputs.items():
            shape = self.shape(name)  # only its rank: a file's own notes of sizes are often those of one example
            handed_on = helper.make_tensor_value_info(name, kind, shape and [None] * len(shape))
            model.graph.input.append(self.inputs.get(name, handed_on))
        model.graph.output.extend(_named(outputs))
        return bytes(model.SerializeToString())

    def keep_only(self, numbers: Collection[int]) -> None:
        """Lets go of all weights but these nodes'."""
        read = {name for number in numbers for name in self.reads[number]}
        self.initializers, self._arrays = {name: it for name, it in self.initializers.items() if name in read}, {}

    def _inferred_types(self) -> dict[str, ValueInfoProto]:
        """On a copy without the weights, which inference would copy twice."""
        model = ModelProto(ir_version=max(4, self.model.ir_version), opset_import=self.model.opset_import)
        model.graph.node.extend(self.nodes.values())
        model.graph.input.extend(self.inputs.values())
        for name, each in self.initializers.items():
            if each.size <= _SMALL:
                model.graph.initializer.append(numpy_helper.from_array(each, name))
            else:
                model.graph.input.append(helper.make_tensor_value_info(name, element_type(each), each.shape))
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        return {each.name: each for each in (*graph.input, *graph.value_info)}


def is_standard(node: NodeProto) -> bool:
    return node.domain in ("", "ai.onnx")


def element_type(array: Array) -> int:
    return TensorProto.STRING if array.dtype.kind in "OSU" else int(helper.np_dtype_to_tensor_dtype(array.dtype))


def _named(names: Iterable[str]) -> list[ValueInfoProto]:
    return [ValueInfoProto(name=each) for each in names]


def _names_read(node: NodeProto) -> Iterator[str]:
    """The bodies of an If or a Loop read from the graph around them."""
    yield from filter(None, node.input)
    for body in (graph for each in node.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)):
        own = {each.name for each in (*body.input, *body.initializer)} | {it for n in body.node for it in n.output}
        names = [*(name for inner in body.node for name in _names_read(inner)), *(each.name for each in body.output)]
        yield from (name for name in names if name not in own)
