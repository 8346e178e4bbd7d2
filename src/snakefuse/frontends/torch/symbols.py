"""The numbers that a model gets for a tensor's sizes while it is recorded.

They are torch's symbolic types, since torch's functions accept no other stand-in for an int. Arithmetic on them is
recorded. Whatever turns one into a plain value, such as a comparison or a string, is recorded as an
expectation.
"""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import numpy
import torch

from snakefuse.frontends.torch.trace import Ref

_UFUNCS: dict[str, Any] = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "ceil": math.ceil}
_UFUNCS |= {
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "floor": math.floor,
}


class Notebook(Protocol):
    def compute(self, function: Callable[..., Any], *args: Any) -> Any: ...

    def settle(self, function: Callable[..., Any], *args: Any) -> Any: ...

    def note_key(self, symbol: "Symbol") -> None: ...


class Symbol:
    def __init__(self, notebook: Notebook, ref: Ref, value: Any) -> None:
        self.notebook, self.ref, self.value = notebook, ref, value

    @property
    def node(self) -> Any:
        """torch's C++ reads this where a size reaches it behind the recorder's back."""
        raise TypeError("a size is used where it cannot be followed")

    def __repr__(self) -> str:
        return repr(self.notebook.settle(item, self))

    def __format__(self, spec: str) -> str:
        return format(self.notebook.settle(item, self), spec)

    def __hash__(self) -> int:
        """Unlike any number's, so it finds no entry but its own: see memos.py."""
        with suppress(ReferenceError):  # it has outlived its recording in some cache
            self.notebook.note_key(self)
        return id(self)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        """numpy's arithmetic on single numbers, which its own scalars call too."""
        function = _UFUNCS.get(ufunc.__name__) if method == "__call__" and not kwargs else None
        args = tuple(map(from_numpy, args))
        if function and all(isinstance(each, (int, float, Symbol)) for each in args):
            result = function(*args)
            return result * 1.0 if function in (math.ceil, math.floor) else result
        settled = (self.notebook.settle(item, each) if isinstance(each, Symbol) else each for each in args)
        return getattr(ufunc, method)(*settled, **kwargs)


def plain(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Symbol) else leaf


def from_numpy(value: Any) -> Any:
    return value.item() if isinstance(value, numpy.number) else value


def item(number: Any) -> Any:
    """Unlike `operator.pos`, it leaves a bool one."""
    return number


def _method(function: Callable[..., Any], settles: bool = False, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, *others: Any) -> Any:
        others = tuple(map(from_numpy, others))
        if not all(isinstance(other, (int, float, Symbol)) for other in others):
            return NotImplemented if isinstance(others[0], torch.Tensor) else _plainly(function, self, others)
        args = (*others, self) if is_reflected else (self, *others)
        return (self.notebook.settle if settles else self.notebook.compute)(function, *args)

    def _plainly(function: Callable[..., Any], symbol: Symbol, others: tuple[Any, ...]) -> Any:
        if function in (operator.eq, operator.ne) and others[0] is None:
            return function is operator.ne
        value = symbol.notebook.settle(operator.pos, symbol)
        return function(*others, value) if is_reflected else function(value, *others)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Symbol, f"__{_name}__", _method(getattr(operator, _name)))
    setattr(Symbol, f"__r{_name}__", _method(getattr(operator, _name), is_reflected=True))
for _name in ("lt", "le", "eq", "ne", "gt", "ge"):
    setattr(Symbol, f"__{_name}__", _method(getattr(operator, _name), settles=True))
_FOLLOWED: dict[str, Any] = {"neg": operator.neg, "pos": operator.pos, "abs": abs, "round": round, "trunc": math.trunc}
_FOLLOWED |= {
    "floor": math.floor,
    "ceil": math.ceil,
    "sym_max": max,
    "sym_min": min,
    "sym_float": float,
    "sym_int": int,
}
_SETTLING: dict[str, Any] = {"bool": bool, "int": int, "float": float, "index": operator.index}
for _name, _function in (_FOLLOWED | _SETTLING).items():
    setattr(Symbol, f"__{_name}__", _method(_function, settles=_name in _SETTLING))


class IntSymbol(Symbol, torch.SymInt):
    pass


class FloatSymbol(Symbol, torch.SymFloat):
    pass
