"""The table of rules, and what they share.

A rule takes the builder and then torch's arguments. Among those, a tensor that depends on the input is a View, one
that does not is a Tensor, and a size is an int or a Length. A tensor that holds one value throughout may be a Fill.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from torch import Tensor

from snakefuse.frontends.torch.views import Fill, Shown, Stacked, View
from snakefuse.ir.graph import Value
from snakefuse.ir.length import Length
from snakefuse.ir.types import UnsupportedError
from snakefuse.passes.fold import Builder

Result: TypeAlias = Shown | Stacked | list[Any]  # of a call's several results, None or missing are those with no kernel
Rule = TypeVar("Rule", bound=Callable[..., Result])

RULES: dict[str, Callable[..., Result]] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def fixed(*values: Any) -> None:
    """Weights and settings must not depend on the input."""
    if not all(isinstance(value, (Tensor, int, float, str, type(None))) for value in values):
        raise UnsupportedError("a weight or a setting depends on the input")


def single(value: Any) -> Any:
    """torch takes a 1-D setting bare or in a tuple."""
    (value,) = value if isinstance(value, (tuple, list)) else (value,)
    fixed(value)
    return value


def operand(build: Builder, value: View | Fill | Tensor | Length | float) -> Value:
    if isinstance(value, Length):
        if value.divisor > 64:
            raise UnsupportedError("it computes with a fraction of a length")
        whole = build.count(value * value.divisor)
        return whole if value.divisor == 1 else build.apply("div", whole, value.divisor)
    if isinstance(value, View):
        return value.signal
    if isinstance(value, Fill):
        return build.scalar(value.number)
    return build.constant(value) if isinstance(value, Tensor) else build.scalar(value)
