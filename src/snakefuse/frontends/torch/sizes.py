"""The model's arithmetic on sizes, in numbers or in tensors of one element, redone on exact lengths."""

import math
import operator
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snakefuse.ir.length import FRAMES, ONE, Condition, Length, Size

_COMPARISONS = ("lt", "le", "eq", "ne", "gt", "ge")
_ARITHMETIC: dict[str, Callable[..., Length]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg")},
    "div": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "floor": math.floor,
    "ceil": math.ceil,
}
_UNCHANGED = ("pos", "item", "float", "double", "clone", "detach", "cpu", "tensor", "as_tensor", "to")
_TRUNCATING = ("int", "long", "index", "trunc")


@dataclass(frozen=True)
class Items:
    """The batch size times `each`."""

    each: Length


BATCH = Items(ONE)


class OnBatch(NamedTuple):
    """A comparison of the batch size, which takes the place of the frames."""

    condition: Condition


class Branch(NamedTuple):
    """A comparison of a size at which the model's code goes one way or the other."""

    key: Hashable  # see trace.branch_key
    where: str
    condition: Condition  # that is met where the code goes the way of the trace
    is_on_batch: bool

    def answer(self, size: Size) -> bool:
        return self.condition._replace(expected=True).is_met(size.batch if self.is_on_batch else size.frames)

    def is_taken(self, size: Size) -> bool:
        return self.answer(size) == self.condition.expected

    @property
    def turning_points(self) -> set[int]:
        """The counts on either side of each change of its answer."""
        amount, is_met = self.condition.amount, self.condition.is_met
        roots = [-offset // amount.slope for offset in amount.offsets]
        nearby = range(max(1, min(roots) - 1), max(roots) + 2)
        return {each for count in nearby if is_met(count) != is_met(count + 1) for each in (count, count + 1)}


def evaluate(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype | None) -> Any:
    """A number, a Length or a Condition, or None if the call is none of those. `dtype` is its result's, if a tensor."""
    name = name.strip("_")
    if name[:1] == "r" and name[1:] in _ARITHMETIC:
        name, args = name[1:], args[::-1]
    if any(isinstance(each, Items) for each in args):
        return None if kwargs or dtype is not None else _on_items(name, *args)
    if args and isinstance(args[0], (Condition, bool)) and name in ("bool", "item"):
        return args[0]
    count = 1 if name in _UNCHANGED else len(args)
    lengths = [length for each in args[:count] if (length := _as_length(each))]
    if not lengths or len(lengths) != count:
        return None
    try:
        result = _apply(name, lengths, kwargs)
        if isinstance(result, Length) and dtype is not None and not dtype.is_floating_point:
            result = None if dtype == torch.bool else _truncated(result)
    except ArithmeticError:
        return None
    return simplest(result) if isinstance(result, Length) else result


def size_at(known: Any, size: Size) -> Any:
    if isinstance(known, Items):
        return size.batch * known.each.at(size.frames)
    return known.at(size.frames) if isinstance(known, Length) else known


def _on_items(name: str, first: Any, second: Any = None, *others: Any) -> Any:
    if name in ("int", "pos") and second is None:
        return first
    if name in _COMPARISONS and first == second:
        return getattr(operator, name)(0, 0)
    if name in _COMPARISONS and BATCH in (first, second) and int in (type(first), type(second)):
        amounts = [FRAMES if each == BATCH else Length.of(each) for each in (first, second)]
        return OnBatch(Condition(amounts[0] - amounts[1], getattr(operator, name)))
    one, other = (each.each if isinstance(each, Items) else each for each in (first, second))
    if others or not all(isinstance(each, (int, Length)) for each in (one, other)):
        return None
    with suppress(ArithmeticError):
        if name == "mul" and isinstance(first, Items) != isinstance(second, Items):
            return Items(Length.of(one) * other)
        if name == "floordiv" and isinstance(first, Items):
            quotient = ONE if one == Length.of(other) else one / other
            if quotient == math.floor(quotient):
                return simplest(quotient) if isinstance(second, Items) else Items(quotient)
    return None


def simplest(length: Length) -> Length | int | float:
    value = length.constant
    return length if value is None else int(value) if value.denominator == 1 else float(value)


def _apply(name: str, args: list[Length], kwargs: dict[str, Any]) -> Any:
    if name in _UNCHANGED:
        return args[0]
    if kwargs:
        return args[0] // args[1] if (name, kwargs) == ("div", {"rounding_mode": "floor"}) else None
    if name in _TRUNCATING:
        return _truncated(args[0])
    if name in _ARITHMETIC:
        return _ARITHMETIC[name](*args)
    if name not in (*_COMPARISONS, "bool"):
        return None
    condition = (
        Condition(args[0], operator.ne) if name == "bool" else Condition(args[0] - args[1], getattr(operator, name))
    )
    return condition if condition.amount.constant is None else condition.is_met(0)


def _truncated(length: Length) -> Length | None:
    floor = math.floor(length)
    return floor if floor == length or length.bounds[0] >= 0 else None


def _as_length(value: Any) -> Length | None:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    is_number = isinstance(value, (int, float)) and math.isfinite(value)
    return Length.of(value) if is_number or isinstance(value, Length) else None
