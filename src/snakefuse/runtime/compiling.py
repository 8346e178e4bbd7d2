"""An accelerated model inside `torch.compile`: one operator, whose results' shapes its plan foretells."""

import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from snakefuse.frontends.torch.results import flatten
from snakefuse.frontends.torch.trace import Ref
from snakefuse.runtime.plan import ModelPlan
from snakefuse.runtime.ports import Port

_operators = weakref.WeakValueDictionary[str, "ModelOperator"]()


class _Shapes(NamedTuple):
    leader: int  # among the tensors
    time_axis: int
    is_batched: bool
    ports: list[Port]


class ModelOperator:
    """It holds nothing of one capture but the form of its results, so it outlasts a change to the model's weights."""

    def __init__(self, call: Callable[[Sequence[Any]], Any], plan: ModelPlan, ports: list[Port]) -> None:
        arguments, self.key = plan.arguments, uuid.uuid4().hex  # torch's caches outlive a process
        self.constants = {at: each.example for at, each in enumerate(arguments.each) if not _is_tensor(each.example)}
        tensors = [each for each in arguments.each if _is_tensor(each.example)]
        leader, axis = next((at, each.time_axis) for at, each in enumerate(tensors) if each.time_axis is not None)
        self.shapes, self.call = _Shapes(leader, axis, arguments.is_batched, ports), call
        places, self._structure = iter(range(len(ports))), plan.structure
        self._leaves = [(next(places), None) if type(each) is Ref else (None, each) for each in plan.results]
        _operators[self.key] = self

    @staticmethod
    def of(call: Callable[[Sequence[Any]], Any], plan: ModelPlan) -> "ModelOperator | None":
        """None unless the kernels make all its results, and it has no other effect."""
        exports = {port.index: port for stage in plan.stages for port in stage.exports}
        ports = [
            exports.get(it.index) if type(it) is Ref else None for it in plan.results if isinstance(it, (Ref, Tensor))
        ]
        is_plain = all(ports) and not plan.effects and not plan.arguments.has_fixed_batch
        return ModelOperator(call, plan, list(filter(None, ports))) if is_plain else None

    def takes(self, args: Sequence[Any]) -> bool:
        return {at: each for at, each in enumerate(args) if not _is_tensor(each)} == self.constants

    def __call__(self, args: Sequence[Any]) -> Any:
        made = torch.ops.snakefuse_runtime.model(self.key, [each for each in args if _is_tensor(each)])
        leaves = [other if place is None else made[place] for place, other in self._leaves]
        return pytree.tree_unflatten(leaves, self._structure)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def _run(key: str, tensors: list[Tensor]) -> list[Tensor]:
    operator, remaining = _operators[key], iter(tensors)
    count = len(tensors) + len(operator.constants)
    args = [operator.constants[at] if at in operator.constants else next(remaining) for at in range(count)]
    results = [each.contiguous() for each in flatten(operator.call(args))[0] if _is_tensor(each)]
    if [(each.shape, each.dtype) for each in results] != _foretold(key, tensors):
        raise RuntimeError("the model's results are no longer like those that torch.compile saw: compile it again")
    return results


def _foretold(key: str, tensors: list[Tensor]) -> list[tuple[tuple[int, ...], torch.dtype]]:
    leader, time_axis, is_batched, ports = _operators[key].shapes
    batch, frames = tensors[leader].shape[0] if is_batched else 1, tensors[leader].shape[time_axis]
    return [(each.arranged(batch, each.channels, each.length.at(frames)), each.dtype) for each in ports]


def _fake(key: str, tensors: list[Tensor]) -> list[Tensor]:
    return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in _foretold(key, tensors)]


# It may draw noise, and it waits for its checks.
_TAGS = (torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe)
_LIBRARY = torch.library.Library("snakefuse_runtime", "DEF")
_LIBRARY.define("model(str key, Tensor[] tensors) -> Tensor[]", tags=_TAGS)
_LIBRARY.impl("model", _run, "CompositeExplicitAutograd")
torch.library.register_fake("snakefuse_runtime::model", _fake, lib=_LIBRARY)
