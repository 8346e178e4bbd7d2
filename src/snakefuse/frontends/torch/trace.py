"""What a model did in one call, as a straight line of torch calls and of arithmetic on sizes."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from snakefuse.frontends.torch.places import Place


@dataclass(frozen=True, slots=True)
class Ref:
    """The result of the call with this index. A trace's first indices are the model's arguments."""

    index: int


DRAWS = ("randn", "rand", "randn_like", "rand_like")  # the plain ones
READ_NO_VALUES = (Tensor.size, Tensor.dim)  # calls that tell a number about a tensor's shape
# What to tell the model's code at some of its comparisons of sizes, whatever the sizes are. See `branch_key`.
Answers: TypeAlias = Mapping[Hashable, bool]
_FILLED = {Ref, tuple, list, dict, slice}


class Autocast(NamedTuple):
    """The dtype that autocast gives on each type of device, or None where it is off."""

    cpu: torch.dtype | None = None
    cuda: torch.dtype | None = None

    @contextmanager
    def entered(self) -> Iterator[None]:
        """It caches no weights, which would outlive a change to them."""
        with ExitStack() as stack:
            for kind, dtype, current in zip(self._fields, self, autocast_now(), strict=True):
                if dtype or current:
                    stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False))
            yield


NO_AUTOCAST = Autocast()


def autocast_now() -> Autocast:
    if not torch._C._is_any_autocast_enabled():
        return NO_AUTOCAST
    return Autocast(*(torch.get_autocast_dtype(k) if torch.is_autocast_enabled(k) else None for k in Autocast._fields))


class Call(NamedTuple):
    """Its arguments hold a Ref for whatever depends on the input. Any other tensor in them is a constant."""

    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    scope: str  # the path of the module that made it
    is_random: bool = False
    writes: bool = False  # to its first argument, which is then its result
    is_replayable: bool = False  # a CUDA graph can hold it
    autocast: Autocast = NO_AUTOCAST
    opaque: str = ""  # if it is a module that runs whole, why
    work: int = 0  # see work.py

    @property
    def refs(self) -> list[int]:
        return refs_in((self.args, self.kwargs))

    def run(self, values: Mapping[int, Any]) -> Any:
        """Autocast must be off."""
        if self.autocast is not NO_AUTOCAST:
            with self.autocast.entered():
                return self._replace(autocast=NO_AUTOCAST).run(values)
        args, kwargs = filled(self.args, values), filled(self.kwargs, values)
        if not self.writes:
            return self.function(*args, **kwargs)
        # Others may still want the value that it had.
        target = args[0].clone()
        self.function(target, *args[1:], **kwargs)
        return target


class Effect(NamedTuple):
    """A value that a call leaves behind: in an attribute, or in the argument with this index."""

    place: Place | None
    key: Any
    value: Any  # it may hold Refs


class Trace(NamedTuple):
    calls: dict[int, Call]  # in order
    results: list[Any]  # the leaves of what the model returned
    structure: pytree.TreeSpec
    effects: list[Effect]

    @property
    def outputs(self) -> list[int]:
        return refs_in([self.results, [each.value for each in self.effects]])


class OtherPathError(Exception):
    """At this input the model's Python goes another way than it did in the trace."""


def expect(value: Any, expected: Any, where: str) -> None:
    """The function of a call that stands for an `if`, or for a size that became a plain number."""
    if value != expected:
        raise OtherPathError(f"the code at {where} depends on the input")


def branch_key(comparison: Call, where: str) -> Hashable:
    """It is the same on every path that comes by this comparison."""
    return where, comparison.name, *(None if type(each) is Ref else repr(each) for each in comparison.args)


def calls_on_values(calls: Mapping[int, Call], arguments: int) -> set[int]:
    """Those that follow from more than the input's sizes, and the arguments."""
    found = set(range(arguments))
    for index, call in calls.items():
        reads_values = call.function not in (*READ_NO_VALUES, Tensor.numel, Tensor.nelement)
        if call.is_random or (reads_values and found.intersection(call.refs)):
            found.add(index)
    return found


def pick(results: Any, index: int, count: int) -> Any:
    """The function of a call that takes one of several results."""
    found = pytree.tree_leaves(results)
    if len(found) != count:
        raise OtherPathError("the number of a call's results depends on the input")
    return found[index]


def on_a_copy(model: Callable[..., Any], *args: Any) -> Any:
    """Calls it with a copy of its first tensor. As in the kernels, an in-place activation does not spoil the signal."""
    place = next(place for place, each in enumerate(args) if isinstance(each, Tensor))
    return model(*args[:place], args[place].clone(), *args[place + 1 :])


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    """`function` of each leaf. Unlike torch's pytrees, it looks inside slices."""
    kind = type(nest)
    if kind is tuple or kind is list:
        return kind([mapped(function, each) for each in nest])
    if kind is dict:
        return {key: mapped(function, each) for key, each in nest.items()}
    if kind is slice:
        return slice(function(nest.start), function(nest.stop), function(nest.step))
    if kind is torch.Size:
        return tuple(map(function, nest))
    return function(nest)


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, nest)
    return found


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(nest) if isinstance(leaf, Tensor)]


def refs_in(nest: Any) -> list[int]:
    return [leaf.index for leaf in leaves(nest) if type(leaf) is Ref]


def filled(nest: Any, values: Mapping[int, Any]) -> Any:
    """`mapped`, written out, since it is on the way to every call's first kernel."""
    kind = type(nest)
    if kind is Ref:
        return values[nest.index]
    if kind is tuple or kind is list:
        return kind([filled(each, values) if type(each) in _FILLED else each for each in nest])
    if kind is dict:
        return {key: filled(each, values) if type(each) in _FILLED else each for key, each in nest.items()}
    return slice(*filled([nest.start, nest.stop, nest.step], values)) if kind is slice else nest


def with_last_uses(calls: Mapping[int, Call], kept: Iterable[int]) -> Iterator[tuple[int, Call, Sequence[int]]]:
    """Each call, with the values that can be dropped after it."""
    last = {index: index for index in calls} | {ref: index for index, call in calls.items() for ref in call.refs}
    dropped: dict[int, list[int]] = {index: [] for index in calls}
    for ref in last.keys() - set(kept):
        dropped[last[ref]].append(ref)
    return ((index, call, dropped[index]) for index, call in calls.items())
