"""What a model returns, as leaves and the containers that hold them."""

from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from snakefuse.frontends.torch.reads import is_library
from snakefuse.frontends.torch.symbols import Symbol

LEAVES = (Tensor, Symbol, int, float, str, type(None))


class _Instance:
    """Makes a container of an object that is nothing but its attributes, such as a dataclass or a VAE's posterior."""

    def __init__(self, held: object) -> None:
        self.held = held


def flatten(result: Any) -> tuple[list[Any], pytree.TreeSpec]:
    """`pytree.tree_unflatten` puts it together again."""
    return pytree.tree_flatten(_opened(result))


def _opened(result: Any) -> Any:
    if not any(map(_is_plain_object, pytree.tree_leaves(result))):
        return result
    return pytree.tree_map(lambda each: _Instance(each) if _is_plain_object(each) else each, result)


def _is_plain_object(value: object) -> bool:
    """With no compiled base, slots or hooks for copying, which could hold state that its `__dict__` does not show."""
    special = {"__slots__", "__new__", "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__del__"}
    kinds = type(value).__mro__[:-1]
    is_users = bool(kinds) and not any(is_library(each.__module__) or special & vars(each).keys() for each in kinds)
    return is_users and any(isinstance(each, Tensor) for each in getattr(value, "__dict__", {}).values())


def _taken_apart(instance: _Instance) -> tuple[list[Any], Any]:
    attributes = vars(instance.held)
    return list(map(_opened, attributes.values())), (type(instance.held), tuple(attributes))


def _put_together(values: Any, context: Any) -> Any:
    kind, names = context
    vars(made := object.__new__(kind)).update(zip(names, values, strict=True))
    return made


pytree.register_pytree_node(_Instance, _taken_apart, _put_together)
