"""What torch's functions mean as signals. To teach `accelerate` a function, add a `@rule` to one of these.

layers     convolutions, linear layers and nearest upsampling
layout     views, indexing, padding, splits and joins
norms      means and normalisation
spectral   complex numbers and the inverse STFT
fused      snakefuse's own operators
pointwise  everything in the epilogues' table
"""

from collections.abc import Sequence
from typing import Any

from snakefuse.frontends.torch.capture import Seen
from snakefuse.frontends.torch.rules import fused, layers, layout, norms, pointwise, spectral
from snakefuse.frontends.torch.rules.table import RULES, Result
from snakefuse.frontends.torch.trace import Call, leaves
from snakefuse.frontends.torch.views import View, axes_of
from snakefuse.ir.length import Size
from snakefuse.ir.types import UnsupportedError
from snakefuse.passes.fold import Builder

__all__ = ["apply_rule", "fused", "layers", "layout", "norms"]


def apply_rule(
    build: Builder, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], seen: Seen | None, sizes: Sequence[Size]
) -> Result:
    """`seen` is the call's result, unless it has several."""
    try:
        if not any(isinstance(each, View) for each in leaves((args, kwargs))):
            raise UnsupportedError("it makes a tensor from sizes alone")
        if call.name in layout.RESHAPES and seen:
            if call.name == "squeeze":
                layout.keep_time_axis(build, *args, **kwargs)
            return layout.reshape(args[0], axes_of(seen, sizes))
        if call.name in RULES:
            return RULES[call.name](build, *args, **kwargs)
        if seen is None:
            raise UnsupportedError("there is no kernel for it")
        if seen.dtype.is_complex:
            return spectral.complex_arithmetic(build, call.name, args, kwargs)
        return pointwise.apply(build, call, args, kwargs, seen)
    except (TypeError, AttributeError, ArithmeticError) as error:
        # A rule's parameters are torch's, less those that it cannot honour, and it counts on their usual types.
        raise UnsupportedError("there is no kernel for it with these arguments") from error
