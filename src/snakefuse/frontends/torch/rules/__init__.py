"""What torch's functions mean as signals. To teach `accelerate` a function, add a `@rule` to one of these.

layers     convolutions, linear layers and nearest upsampling
layout     views, indexing, padding, splits and joins
codes      integer codes and their tables
norms      means and normalisation
spectral   complex numbers and the inverse STFT
fused      snakefuse's own operators
pointwise  everything in the epilogues' table
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from snakefuse.frontends.torch.capture import Seen
from snakefuse.frontends.torch.rules import codes, fused, layers, layout, norms, pointwise, spectral
from snakefuse.frontends.torch.rules.table import RULES, Result
from snakefuse.frontends.torch.trace import Call, leaves
from snakefuse.frontends.torch.views import Stacked, View, axes_of
from snakefuse.ir.length import Size
from snakefuse.ir.types import UnsupportedError
from snakefuse.passes.fold import Builder

__all__ = ["apply_rule", "fused", "layers", "layout", "norms"]


def apply_rule(
    build: Builder, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], seen: Seen | None, sizes: Sequence[Size]
) -> Result:
    """`seen` is the call's result, unless it has several."""
    try:
        given = leaves((args, kwargs))
        if any(isinstance(each, Stacked) for each in given):
            return norms.reduce_stack(build, call.name, *args, **kwargs)
        if not any(isinstance(each, View) for each in given):
            raise UnsupportedError("it makes a tensor from sizes alone")
        for dtype in {each.dtype for each in given if isinstance(each, View)}.intersection(codes.CODE_DTYPES):
            stays_whole = seen is None or seen.dtype in codes.CODE_DTYPES
            if call.name == "__getitem__" and isinstance(args[0], Tensor):
                return codes.look_up(build, *args)
            if call.name.strip("_") in ("add", "radd") and stays_whole and not kwargs:
                return codes.add_offset(build, *args)
            if call.name != "embedding" and not (call.name in codes.MOVES and stays_whole):
                raise UnsupportedError(f"it works on {dtype}")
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
