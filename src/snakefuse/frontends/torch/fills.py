"""Follows tensors that hold one value throughout, from `zeros` and its like through views and arithmetic.

Models make them as buffers to write into, as masks that mask nothing, as a first state and as padding. None is a
signal, and a rule that is handed one uses just its value.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from snakefuse.frontends.torch.capture import Seen
from snakefuse.frontends.torch.sizes import Items
from snakefuse.frontends.torch.trace import Call, filled, leaves, mapped
from snakefuse.frontends.torch.views import Fill, View

_MAKERS = {"zeros": 0, "empty": 0, "ones": 1, "full": None}
_MOVES = {"view", "reshape", "squeeze", "unsqueeze", "transpose", "permute", "getitem", "contiguous", "clone", "to"}
_WIDENINGS = {"expand", "repeat"}
_ARITHMETIC = {"lt", "le", "gt", "ge", "eq", "ne", "and", "or", "invert", "add", "sub", "rsub", "mul", "div", "float"}


def fill_of(call: Call, seen: Seen, values: Mapping[int, Any]) -> Fill | None:
    """The call's result, if that is one. Among `values`, each earlier one is a Fill."""
    name, args, kwargs = call.name.strip("_"), filled(call.args, values), filled(call.kwargs, values)
    given = [values[ref] for ref in call.refs]
    is_timed = not all(map(_has_fixed_sizes, given))
    first = args[0] if args and isinstance(args[0], Fill) else None

    if (maker := name.removeprefix("new_").removesuffix("_like")) in _MAKERS:
        value = kwargs.get("fill_value", args[-1] if args else None) if maker == "full" else _MAKERS[maker]
        return Fill(_as(value, seen), seen, is_timed) if isinstance(value, (int, float)) else None
    if name == "setitem" and first and isinstance(new := args[2], Fill):
        is_whole = all(
            each is ... or each == slice(None) for each in (args[1] if type(args[1]) is tuple else [args[1]])
        )
        return Fill(new.value, seen, first.is_timed) if is_whole and first.seen.dtype == new.seen.dtype else None
    if name == "where" and first and call.function is torch.where and isinstance(first.value, bool) and len(args) == 3:
        chosen = args[1 if first.value else 2]
        return Fill(chosen.value, seen, is_timed) if isinstance(chosen, Fill) else None
    if first and name in _WIDENINGS:
        return Fill(first.value, seen, is_timed)
    if any(isinstance(each, Fill) and isinstance(each.value, View) for each in given):
        return None
    if first and name in _MOVES and not any(isinstance(each, View) for each in given):
        return Fill(_as(first.value, seen), seen, is_timed)
    if name in _ARITHMETIC and all(isinstance(each, (Fill, int, float)) for each in leaves((args, kwargs))):
        numbers = mapped(lambda each: as_tensor(each) if isinstance(each, Fill) else each, (args, kwargs))
        return Fill(call.function(*numbers[0], **numbers[1]).item(), seen, is_timed)
    return None


def as_tensor(fill: Fill) -> Tensor:
    """With no axes."""
    return torch.tensor(fill.number, dtype=fill.seen.dtype, device="cpu")


def _as(value: Any, seen: Seen) -> Any:
    return torch.tensor(value, dtype=torch.float64, device="cpu").to(seen.dtype).item()


def _has_fixed_sizes(given: Any) -> bool:
    """But for the batch."""
    if isinstance(given, (Fill, View)):
        return not (given.is_timed if isinstance(given, Fill) else "t" in given.axes)
    return isinstance(given, (int, float, Tensor)) or (isinstance(given, Items) and not given.each.slope)
