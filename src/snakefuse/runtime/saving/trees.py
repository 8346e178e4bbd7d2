"""Lists, tuples, dicts and records as JSON: each container is [its kind, its items], and anything else is a leaf."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from torch import Tensor
from torch.utils import _pytree as pytree

Tree: TypeAlias = Any
_SEQUENCES = {"list": list, "tuple": tuple}


class Record(dict[str, Any]):
    """In place of a result of the model's own class. Its fields are read by name, as attributes, or by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the saved model's result has no {name!r}, but only {', '.join(self)}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


pytree.register_pytree_node(
    Record,
    lambda record: (list(record.values()), list(record)),
    lambda values, names: Record(zip(names, values, strict=True)),
)


def encoded(value: Any, leaf: Callable[[Any], Any]) -> Tree:
    if value is None or isinstance(value, (Tensor, int, float, str)):
        return leaf(value)
    if isinstance(value, (list, tuple)) and not hasattr(value, "_fields"):
        return ["list" if isinstance(value, list) else "tuple", [encoded(each, leaf) for each in value]]
    fields = value if isinstance(value, Mapping) else value._asdict() if hasattr(value, "_asdict") else vars(value)
    if not all(isinstance(each, str) for each in fields):
        raise RuntimeError("this model cannot be saved: a dict that it takes or returns has a key that is no string")
    return ["dict" if type(value) is dict else "record", {key: encoded(each, leaf) for key, each in fields.items()}]


def decoded(tree: Tree, leaf: Callable[[Any], Any]) -> Any:
    if not isinstance(tree, list):
        return leaf(tree)
    kind, items = tree
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decoded(each, leaf) for each in items)
    return {"dict": dict, "record": Record}[kind]({key: decoded(each, leaf) for key, each in items.items()})
