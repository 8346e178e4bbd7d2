"""Sizes as keys. A model may remember, in a dict by length, what it has computed from that length.

While it is recorded, a size equals no key that was there before, so the model computes the value and the trace has
that. This is the model only if the dict is such a memo, and no table of special cases.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from snakefuse.frontends.torch.symbols import Symbol
from snakefuse.frontends.torch.trace import Call, leaves


class Hashing(NamedTuple):
    """One use of a size as a key."""

    symbol: Symbol
    containers: list[Any]  # in which the code there may have looked for it
    module: nn.Module | None
    where: str


def containers_in_sight(frame: FrameType) -> list[Any]:
    """The dicts and sets among its variables, its constants, and the attributes that it names."""
    names = frame.f_code.co_names
    found = [*frame.f_locals.values(), *frame.f_code.co_consts, *map(frame.f_globals.get, names)]
    for holder in found[:]:
        own = (
            object.__getattribute__(holder, "__dict__") if type(holder).__dictoffset__ else {}
        )  # no read of a module's
        scopes = (own, *map(vars, type(holder).__mro__))
        found += (scope[name] for scope in scopes for name in names if name in scope)
    return [each for each in found if isinstance(each, (dict, set, frozenset))]


def is_memo(hashing: Hashing, calls: Mapping[int, Call]) -> bool:
    """Once the model has run: it stored under that size, and nothing that it could have found was different."""
    is_stored = False
    for container in hashing.containers:
        ours = [key for key in container if any(each is hashing.symbol for each in leaves(key))]
        others = [key for key in container if any(type(each) in (int, float) for each in leaves(key))]
        if ours and isinstance(container, dict):
            is_stored = True
            if any(_contradictions(hashing.symbol, container[ours[0]], container, others, calls)):
                return False
        elif ours or others:
            return False
    return is_stored


def _contradictions(
    size: Symbol, value: Any, memo: dict[Any, Any], keys: Iterable[Any], calls: Mapping[int, Call]
) -> Iterator[bool]:
    """For each earlier entry whose key and value are numbers, whether the traced arithmetic gives another."""
    for key in (each for each in keys if type(each) is int and isinstance(memo[each], (int, float))):
        values = {size.ref.index: key}
        for index in range(size.ref.index + 1, value.ref.index + 1) if isinstance(value, Symbol) else ():
            with suppress(KeyError):  # it needs more than the size
                values[index] = calls[index].run(values)
        yield (values.get(value.ref.index) if isinstance(value, Symbol) else value) != memo[key]
