"""Gathers primitives into kernels, and decides which values are stored, in what dtype.

Every node but a primitive or a view is an anchor, with a kernel of its own. A primitive belongs to the last anchor that
it waits for. If that takes an epilogue and has its shape, the primitive is part of the epilogue: so skip adds, branch
means and the next activation end up there. Any other primitive is computed again by each kernel that reads it, unless
its moments are taken, for which it is stored anyway.

Kernels are drafted last to first, so all that is wanted of an anchor is known by its turn. Then they are built first
to last.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from snakefuse.expr.program import Program
from snakefuse.ir.graph import Graph, GraphBuilder, Node, Value, ancestry
from snakefuse.ir.operator import Assembly, Operator, Programmed, View
from snakefuse.ir.ops.moments import Moments
from snakefuse.ir.ops.pointwise import Pointwise
from snakefuse.ir.ops.primitive import Primitive
from snakefuse.ir.ops.sources import Constant, Input, Weight
from snakefuse.ir.ops.sum import Sum
from snakefuse.passes.programs import program_of, stretch_of

FP32 = torch.float32
_MAX_OUTPUTS, _AUDIO_CHANNELS = 4, 2


class _Stored(NamedTuple):
    """A value of the old graph, as the new one stores it."""

    value: Value
    dtype: torch.dtype | None  # None: in whichever it is stored anyway
    part: int | None = None  # only this input's part of an assembly


class _Draft(NamedTuple):
    """A node of the new graph."""

    op: Operator
    inputs: list[_Stored]
    outputs: list[_Stored]
    label: str


def fuse(graph: Graph, dtype: torch.dtype) -> Graph:
    """Convolutions read `dtype`, and skip connections are kept in it. Whatever else is stored is fp32."""
    return _Fuser(graph, dtype).run()


class _Fuser:
    def __init__(self, graph: Graph, dtype: torch.dtype) -> None:
        self._graph, self._dtype, self._stages = graph, dtype, graph.stages
        self._wanted: dict[Value, dict[torch.dtype | None, None]] = defaultdict(dict)
        self._drafts: list[_Draft] = []  # last to first
        self._build, self._built = GraphBuilder(), dict[_Stored, Value]()
        self._measured = {node.inputs[0] for node in graph.nodes if isinstance(node.op, Moments)}
        delicate = (node.inputs[0] for node in graph.nodes if node.op.needs_exact_input)
        self._exact = set(ancestry(delicate))

        self._followers: dict[Node, list[Value]] = {}  # of each anchor
        self._hosts: dict[Value, Node] = {}  # the anchor whose epilogue a primitive is in
        anchors: dict[Value, Node] = {}
        for node in graph.nodes:
            if isinstance(node.op, (Primitive, View)):
                if waits_for := [anchors[each] for each in node.inputs if each in anchors]:
                    anchor = anchors[Value(node)] = max(waits_for, key=self._turn)
                    self._followers[anchor].append(Value(node))
                    within = (each for each in node.inputs if anchors.get(each) is anchor)
                    if _can_host(anchor, node) and all(each.node is anchor or each in self._hosts for each in within):
                        self._hosts[Value(node)] = anchor
            elif not isinstance(node.op, Constant):
                anchors |= dict.fromkeys(node.outputs, node)
                self._followers[node] = []

    def run(self) -> Graph:
        outputs = {port: self._want(value, FP32) for port, value in self._graph.outputs.items()}
        for anchor in sorted(self._followers, key=self._turn, reverse=True):
            self._draft_primitives([each for each in self._followers[anchor] if each not in self._hosts])
            if _takes_epilogue(anchor):
                self._draft_with_epilogue(anchor)
            elif not isinstance(anchor.op, Input):
                for dtype in dict.fromkeys(dtype for each in anchor.outputs for dtype in self._dtypes(each)):
                    self._draft(anchor, dtype)
        for op, inputs, results, label in reversed(self._drafts):
            values = list(map(self._fetch, inputs))
            self._build.label = label
            self._built.update(zip(results, self._build.add_node(op, values), strict=True))
        return self._build.finish({port: self._fetch(each) for port, each in outputs.items()})

    def _turn(self, anchor: Node) -> tuple[int, bool, int]:
        return self._stages[anchor], not isinstance(anchor.op, Input), anchor.serial

    def _is_recomputed(self, value: Value) -> bool:
        return value not in self._hosts and value not in self._measured

    def _want(self, value: Value, dtype: torch.dtype | None) -> _Stored:
        self._wanted[value.base][dtype] = None
        return _Stored(value, dtype)

    def _dtypes(self, value: Value) -> list[torch.dtype]:
        """Those that it is stored in."""
        wanted = self._wanted[value]
        is_cheap = not value.type.is_timed or value.channels == 1
        return [each for each in wanted if each] or [FP32 if is_cheap or value.node in self._exact else self._dtype][
            : len(wanted)
        ]

    def _draft_with_epilogue(self, anchor: Node) -> None:
        op, result = anchor.op, Value(anchor)
        assert isinstance(op, Programmed)
        hosted = [each for each in self._followers[anchor] if each in self._hosts]
        while True:
            outputs = [(value, dtype) for value in (result, *hosted) for dtype in self._dtypes(value)]
            roots = [value for value, _ in outputs]
            stretch = stretch_of(roots, lambda each: self._hosts.get(each) is anchor or self._is_recomputed(each))
            if not hosted or (stretch.is_whole and len(outputs) <= _MAX_OUTPUTS):
                break
            for each in hosted:  # it is too much for one kernel
                del self._hosts[each]
            self._draft_primitives(hosted)
            hosted = []

        program, operands = program_of(stretch, result, outputs)
        op = replace(op, is_exact=True) if anchor in self._exact else op  # type: ignore[type-var]
        dtype, split = FP32 if op.is_exact else self._dtype, op.first_operand
        # The weights of a layer that makes the audio are few and count the most. A kernel may keep more of their bits.
        x, *weights = anchor.inputs[:split]
        is_narrow = result.channels <= _AUDIO_CHANNELS and result.type.is_timed
        inputs = [self._want(x, dtype), *(self._want(each, FP32 if is_narrow else dtype) for each in weights)]
        inputs += [self._want(each, None) for each in (*operands, *anchor.inputs[split:])]
        label = _label(anchor, op.describe(anchor.input_types), program)
        self._drafts.append(_Draft(op.with_program(program), inputs, [_Stored(*each) for each in outputs], label))

    def _draft_primitives(self, values: Sequence[Value]) -> None:
        for value in reversed(values):
            for dtype in self._dtypes(value):
                self._draft_pointwise(value, _Stored(value, dtype))

    def _draft_pointwise(self, root: Value, result: _Stored) -> None:
        """A kernel that writes `root` into `result`: itself, its sum, or an assembly that it is part of."""
        target = result.value
        stretch = stretch_of([root], lambda each: each == target or self._is_recomputed(each))
        stored = [each for each in stretch.leaves if not isinstance(each.op, Constant)]
        x = max(stored, key=lambda each: (each.length == root.length, each.channels))
        program, operands = program_of(stretch, x, [(root, result.dtype)], sums=isinstance(target.op, Sum))
        label = _label(target.node, "pointwise" if target == root else target.op.name, program)
        self._drafts.append(
            _Draft(Pointwise(program), [self._want(each, FP32) for each in (x, *operands)], [result], label)
        )

    def _draft(self, anchor: Node, dtype: torch.dtype) -> None:
        op, outputs = anchor.op, [_Stored(each, dtype) for each in anchor.outputs]
        if isinstance(op, Sum):
            self._draft_pointwise(anchor.inputs[0], outputs[0])
        elif isinstance(op, Assembly):
            parts = [outputs[0]._replace(part=number) for number in range(len(anchor.inputs))]
            self._drafts.append(_Draft(op, parts, outputs, anchor.label))
            for value, part in zip(anchor.inputs, parts, strict=True):
                self._draft_pointwise(value, part)
        else:
            op, read_as = op.storing(dtype)
            inputs = [self._want(anchor.inputs[0], read_as), *(self._want(each, FP32) for each in anchor.inputs[1:])]
            label = _label(anchor, op.describe(anchor.input_types), op.program if isinstance(op, Programmed) else None)
            self._drafts.append(_Draft(op, inputs, outputs, label))

    def _fetch(self, stored: _Stored) -> Value:
        """Its value in the new graph. Views and sources are added as they are first needed."""
        value, build, op = stored.value, self._build, stored.value.op
        build.label = ""
        if isinstance(op, View):
            return build.add(op, self._fetch(stored._replace(value=value.inputs[0])))
        if value.inputs:
            dtype = stored.dtype or max(self._dtypes(value), key=lambda each: each.itemsize)
            return self._built[stored._replace(dtype=dtype)]
        stored = stored._replace(dtype=stored.dtype if value.type.shape else None)
        if stored not in self._built and isinstance(op, Weight):
            tensor = self._graph.weights[op.key]
            if value.type.shape:  # a copy, which no later change to the model reaches
                self._built[stored] = build.weight(op.key, tensor.to(stored.dtype, copy=True))
            else:
                self._built[stored] = build.column(op.key, tensor)
        elif stored not in self._built:
            self._built[stored] = build.add(op)
        return self._built[stored]


def _takes_epilogue(node: Node) -> bool:
    return isinstance(node.op, Programmed) and node.op.takes_epilogue


def _can_host(anchor: Node, node: Node) -> bool:
    return _takes_epilogue(anchor) and isinstance(node.op, Primitive) and node.types == anchor.types


def _label(node: Node, name: str, program: Program | None) -> str:
    ops = [each.op for each in (program.nodes if program else ()) if each.args and each.op != "detach"]
    return (f"{node.label}: " if node.label else "") + name + (f" + {', '.join(ops)}" if ops else "")
