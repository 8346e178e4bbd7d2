"""Tensors inside a model's lists, tuples and dicts. To all else in the runtime, each is an argument of its own."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils import _pytree as pytree

from snakefuse.frontends.torch.trace import tensors_in


class Nesting(NamedTuple):
    """For each argument of the example that holds tensors, its containers with 0 in the place of each item."""

    outlines: dict[int, Any]
    arguments: int

    @staticmethod
    def of(example: Sequence[Any]) -> "Nesting":
        nested = {
            index: each for index, each in enumerate(example) if not isinstance(each, Tensor) and tensors_in(each)
        }
        return Nesting({index: pytree.tree_map(lambda _: 0, each) for index, each in nested.items()}, len(example))

    def flatten(self, args: Sequence[Any]) -> Sequence[Any]:
        if not self.outlines:
            return args
        if len(args) != self.arguments:
            raise TypeError(f"the model was accelerated for {self.arguments} argument(s), got {len(args)}")
        return [item for index, each in enumerate(args) for item in self._items(index, each)]

    def unflatten(self, items: Sequence[Any]) -> list[Any]:
        remaining = iter(items)
        return [pytree.tree_map(lambda _: next(remaining), self.outlines.get(at, 0)) for at in range(self.arguments)]

    def time_dims(self, time_dim: Any) -> Any:
        """An argument's axis serves all the tensors in it."""
        if not isinstance(time_dim, (tuple, list)) or len(time_dim) != self.arguments:
            return time_dim
        return tuple(
            axis for index, axis in enumerate(time_dim) for _ in pytree.tree_leaves(self.outlines.get(index, 0))
        )

    def taking_items(self, model: Callable[..., Any]) -> Callable[..., Any]:
        """The model, for flattened arguments. Like a bound method, it tells whose it is."""
        if not self.outlines:
            return model
        flat = partial(_call_nested, model, self)
        vars(flat)["__self__"] = getattr(model, "__self__", model)
        return flat

    def _items(self, index: int, value: Any) -> list[Any]:
        if index not in self.outlines:
            return [value]
        outline = self.outlines[index]
        items, structure = pytree.tree_flatten(value)
        if structure != pytree.tree_structure(outline):
            shown = (pytree.tree_map(lambda _: ..., each) for each in (outline, value))
            raise ValueError(
                "argument {} must be like the example's, {}, got {}".format(index, *shown).replace("Ellipsis", "_")
            )
        return items


def _call_nested(model: Callable[..., Any], nesting: Nesting, *items: Any) -> Any:
    args = nesting.unflatten(items)
    result = model(*args)
    after = [
        item
        for index, each in enumerate(args)
        for item in (pytree.tree_leaves(each) if index in nesting.outlines else [each])
    ]
    if len(after) != len(items) or not all(map(is_, after, items)):
        raise ValueError("the model changes a list or a dict that it is given, which its caller would not see")
    return result
