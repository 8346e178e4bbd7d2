"""A saved model as a function in plain torch. It takes the original's place: it judges the kernels, and runs what
they cannot."""

import inspect
import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from snakefuse.expr.program import DTYPES
from snakefuse.frontends.torch.arguments import Arguments
from snakefuse.frontends.torch.capture import Seen
from snakefuse.frontends.torch.partition import Hollow
from snakefuse.frontends.torch.sizes import BATCH
from snakefuse.frontends.torch.trace import Call, Ref, filled
from snakefuse.geometry import round_up
from snakefuse.ir.graph import Graph
from snakefuse.ir.interpret import interpret
from snakefuse.ir.length import Condition, Length, Size
from snakefuse.ir.ops.lookup import Lookup
from snakefuse.ir.ops.sources import Input, Weight
from snakefuse.ir.text import from_text
from snakefuse.ir.types import Type
from snakefuse.passes.pipeline import optimise
from snakefuse.runtime.jumps import has_jumps, without_jumps
from snakefuse.runtime.nesting import Nesting
from snakefuse.runtime.plan import PRECISIONS, ModelPlan, TorchStage
from snakefuse.runtime.ports import Port
from snakefuse.runtime.saving.description import SavedPort, SavedTensor
from snakefuse.runtime.saving.file import Contents
from snakefuse.runtime.saving.trees import decoded
from snakefuse.runtime.saving.vetting import vet, vet_cost

_COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "eq", "ne", "gt", "ge")}
_DRAWS = {"randn": torch.randn_like, "rand": torch.rand_like}
_MOST_EXAMPLE_ELEMENTS = 2**27


class SavedModel:
    def __init__(self, contents: Contents, device: torch.device) -> None:
        """Raises, with any class of error, if the contents do not hang together."""
        description, graph = contents.description, from_text(contents.graph, contents.weights)
        vet(graph)
        self._graph, self._device = _on(device, graph), device
        self.contents = contents._replace(weights=self._graph.weights)
        if sum(math.prod(each.shape) for each in description.tensors) > _MOST_EXAMPLE_ELEMENTS:
            raise ValueError("its example is too large")
        tensors = [_like(each, device) for each in description.tensors]
        nested = decoded(description.arguments, lambda it: tensors[it["tensor"]] if isinstance(it, dict) else it)
        self.nesting = Nesting.of(nested)
        self.example = self.nesting.flatten(nested)  # as the other arguments here, one for each tensor
        axes = {id(tensor): each.time_axis for tensor, each in zip(tensors, description.tensors, strict=True)}
        self.time_dims = [axes.get(id(each)) for each in self.example]
        self._arguments = Arguments(self.example, self.time_dims, description.is_batched)
        names = (inspect.Parameter(each, inspect.Parameter.POSITIONAL_OR_KEYWORD) for each in description.parameters)
        self.__signature__ = inspect.Signature(list(names)) if description.parameters else None

        types = {node.op.port: node.op.type for node in graph.nodes if isinstance(node.op, Input)}
        self._imports = [_port(each, types.pop(each.number)) for each in description.inputs]
        self._exports = [_port(each, graph.outputs[each.number].type) for each in description.outputs]
        self._draws = {each.number: _DRAWS[each.draw] for each in description.inputs if each.draw}
        result = decoded(description.result, lambda it: Ref(it["port"]) if isinstance(it, dict) else it)
        self._results, self._structure = pytree.tree_flatten(result)
        self._conditions = {
            Condition(Length.parse(each.amount), _COMPARISONS[each.comparison], each.expected): each.reason
            for each in description.conditions
        }
        for length in {node.length for node in graph.nodes if node.length.bounds[0] < 1}:
            self._conditions.setdefault(Condition(length - 1, operator.ge), "it is too short")
        self.trial = next((each for each in self._trials() if not self._obstacle(each.frames)), self._arguments.size)
        vet_cost(graph, self.trial, self._arguments.size)
        if types or not all(map(self._has_its_argument, self._imports)):
            raise ValueError("its arguments do not fit its graph")

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedModel, (self.contents, self._device)

    def __call__(self, *args: Any) -> Any:
        size = self._arguments.size_of(items := self.nesting.flatten(args))
        if reason := "it is empty" if 0 in size else self._obstacle(size.frames):
            raise ValueError(f"only the original model can take {size.frames} frame(s), because {reason}")
        values = dict(enumerate(items)) | {
            index: draw(self._hollow(index).at(size)) for index, draw in self._draws.items()
        }
        signals = {it.index: it.as_signal(values[it.index]).expand(size.batch, -1, -1) for it in self._imports}
        outputs = interpret(self._graph, signals, size.frames)
        for port in self._exports:
            signal = outputs[port.index].mean(0, keepdim=True) if port.is_pooled else outputs[port.index]
            values[port.index] = port.from_signal(signal).to(port.dtype, copy=True)
        return pytree.tree_unflatten(filled(self._results, values), self._structure)

    def plan(self, precision: str) -> ModelPlan:
        return self._plan_of(self._graph, precision)

    @property
    def smooth_plan(self) -> Callable[[str], ModelPlan] | None:
        """See runtime/jumps.py."""
        return partial(self._plan_of, without_jumps(self._graph)) if has_jumps(self._graph) else None

    def _plan_of(self, graph: Graph, precision: str) -> ModelPlan:
        calls = [
            (index, Call(draw, draw.__name__, (Ref(-index),), {}, "", is_random=True, is_replayable=True), ())
            for index, draw in self._draws.items()
        ]
        axes = {each.index: each.axes for each in self._exports}
        return ModelPlan(
            precision,
            self._arguments,
            optimise(graph, PRECISIONS[precision]),
            [TorchStage(calls, self._imports, self._exports)],
            sizes={-index: self._hollow(index) for index in self._draws},
            guesses={},
            conditions=self._conditions,
            roundings=[],
            code_limits=[(port, at, low, high) for port, at, low, high in self.contents.description.code_limits],
            results=self._results,
            structure=self._structure,
            effects=[],
            result_axes=[axes[each.index] if type(each) is Ref else None for each in self._results],
            in_torch=[f"{call.name}: it may draw random numbers" for _, call, _ in calls],
        )

    def _trials(self) -> Iterator[Size]:
        """Short ones first, since a server is waiting."""
        batch, frames = self._arguments.size
        counts = (round_up(4 << each, self._arguments.step) for each in range(frames.bit_length()))
        return (Size(1 if self._arguments.is_batched else batch, each) for each in counts if each < frames)

    def _obstacle(self, frames: int) -> str:
        return next((reason for condition, reason in self._conditions.items() if not condition.is_met(frames)), "")

    def _hollow(self, index: int) -> Hollow:
        port = next(each for each in self._imports if each.index == index)
        extents = {"b": BATCH, "c": port.channels, "t": port.length, "1": 1}
        return Hollow(tuple(map(extents.__getitem__, port.axes)), Seen([], port.dtype, self._device, port.order))

    def _has_its_argument(self, port: Port) -> bool:
        if port.index in self._draws:
            return port.index >= len(self.example)
        argument, sizes = self._arguments.each[port.index], (self.trial, self._arguments.size, Size(1, 2**20))
        return (
            port.index >= 0
            and port.dtype == argument.example.dtype
            and all(
                argument.shape_at(it) == port.arranged(it.batch, port.channels, port.length.at(it.frames))
                for it in sizes
            )
        )


def _on(device: torch.device, graph: Graph) -> Graph:
    """A file has its tensors row by row, and a lookup reads its own column by column."""
    looked_up = (each.op for node in graph.nodes if isinstance(node.op, Lookup) for each in node.inputs[1:])
    turned = {each.key for each in looked_up if isinstance(each, Weight)}
    weights = {key: each.to(device) for key, each in graph.weights.items()}
    return graph._replace(weights={key: it.T.contiguous().T if key in turned else it for key, it in weights.items()})


def _like(saved: SavedTensor, device: torch.device) -> Tensor:
    """Noise with the example's spread."""
    (mean, deviation, least, most), generator = saved.spread, torch.Generator().manual_seed(0)
    noise = torch.randn(saved.shape, dtype=torch.float32, device="cpu", generator=generator)
    return noise.mul_(deviation).add_(mean).clamp_(least, most).to(device, DTYPES[saved.dtype])


def _port(saved: SavedPort, type: Type) -> Port:
    needed = "c" * (type.channels > 1) + "t" * type.is_timed
    if sorted(saved.axes.replace("1", "").replace("b", "", 1)) != [*needed] or sorted(saved.order) != [
        *range(len(saved.axes))
    ]:
        raise ValueError(f"the axes of its port {saved.number} do not fit its graph")
    return Port(
        saved.number, type.channels, type.length, saved.axes, DTYPES[saved.dtype], (*saved.order,), saved.is_pooled
    )
