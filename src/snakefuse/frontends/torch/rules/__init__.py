"""What torch's functions mean as signals. To teach `accelerate` a function, add a `@rule` to one of these.

layers      convolutions and linear layers
resampling  upsampling and pooling
recurrent   LSTM and GRU
layout      views, indexing, padding, splits and joins
edits       assignment to a part of a tensor
codes       integer codes and their tables; integers has arithmetic on them, and search finds the nearest
norms       means and normalisation; losses has means over the batch
spectral    complex numbers, and the STFT and its inverse
fused       snakefuse's own operators
pointwise   everything in the epilogues' table
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from snakefuse.frontends.torch.capture import Seen
from snakefuse.frontends.torch.rules import (
    codes,
    edits,
    fused,
    integers,
    layers,
    layout,
    losses,
    norms,
    pointwise,
    recurrent,
    resampling,
    search,
    spectral,
)
from snakefuse.frontends.torch.rules.table import RULES, Result
from snakefuse.frontends.torch.trace import Call, leaves, mapped
from snakefuse.frontends.torch.views import Complex, Fill, Folded, Pooled, Stacked, View, axes_of, view_of
from snakefuse.ir.graph import Value
from snakefuse.ir.length import Size
from snakefuse.ir.types import UnsupportedError, require
from snakefuse.passes.fold import Builder

__all__ = ["apply_rule", "fused", "layers", "recurrent", "resampling"]

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def apply_rule(
    build: Builder, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], seen: Seen | None, sizes: Sequence[Size]
) -> Result:
    """`seen` is the call's result, unless it has several."""
    given, kwargs = leaves((args, kwargs)), {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
    views = [each for each in given if isinstance(each, View)]
    try:
        if any(isinstance(each, Stacked) for each in given):
            unstack = layout.index_stack if call.name == "__getitem__" else norms.reduce_stack
            return unstack(build, call.name, *args, **kwargs)
        require(bool(views), "it makes a tensor from sizes alone")
        if call.name in layout.RESHAPES and seen and isinstance(args[0], View):
            if call.name == "squeeze":
                layout.keep_time_axis(build, *args, **kwargs)
            return layout.reshape(args[0], view_of(args[0].value, seen, sizes))
        if folded := [each.value for each in views if isinstance(each.value, Folded)]:
            return _part_by_part(build, call, (args, kwargs), seen, sizes, folded)
        if any(isinstance(each.value, Pooled) for each in views):
            return losses.combine(build, call.name, *args, **kwargs)
        if any(each.dtype in codes.CODE_DTYPES for each in views) and call.name != "embedding":
            if call.name == "__getitem__" and isinstance(args[0], Tensor):
                return codes.look_up(build, *args)
            if call.name not in codes.MOVES:
                require(seen is not None, "there is no kernel for it on integers")
                if seen and seen.dtype in codes.CODE_DTYPES:
                    return integers.arithmetic(build, call.name, *args, **kwargs)
                args, kwargs = mapped(_as_floats, (args, kwargs))
        if call.name == "__setitem__" and seen and isinstance(args[0], (View, Fill)):
            return edits.assign(build, axes_of(seen, sizes), *args)
        if call.name.strip("_") in ("abs", "angle") and isinstance(views[0].value, Complex):
            return spectral.polar_part(build, call.name.strip("_"), *args, **kwargs)
        if call.name in RULES:
            return RULES[call.name](build, *args, **kwargs)
        if seen is None:
            require(call.name in ("max", "min"), "there is no kernel for it")
            return search.extreme(build, call.name, *args, **kwargs)
        if seen.dtype.is_complex:
            return spectral.complex_arithmetic(build, call.name, args, kwargs)
        return pointwise.apply(build, call, args, kwargs, seen)
    except (TypeError, AttributeError, ArithmeticError) as error:
        # A rule's parameters are torch's, less those that it cannot honour, and it counts on their usual types.
        raise UnsupportedError("there is no kernel for it with these arguments") from error


def _part_by_part(
    build: Builder, call: Call, arguments: Any, seen: Seen | None, sizes: Sequence[Size], folded: Sequence[Folded]
) -> Result:
    """Since no rule mixes the items of a batch, each part can go through it alone."""
    require(len({(len(each.parts), each.is_interleaved) for each in folded}) == 1, "its batches are folded otherwise")

    def on_part(number: int) -> Any:
        def part(leaf: Any) -> Any:
            is_folded = isinstance(leaf, View) and isinstance(leaf.value, Folded)
            return replace(leaf, value=leaf.value.parts[number]) if is_folded else leaf

        args, kwargs = mapped(part, arguments)
        return apply_rule(build, call, args, kwargs, seen, sizes)

    def together(parts: Sequence[Any]) -> Folded:
        require(all(isinstance(each, Value) for each in parts), "it has no kernel for a folded batch")
        return folded[0]._replace(parts=parts)

    results = [*map(on_part, range(len(folded[0].parts)))]
    return [*map(together, zip(*results, strict=True))] if isinstance(results[0], list) else together(results)


def _as_floats(leaf: Any) -> Any:
    is_integer = isinstance(leaf, View) and leaf.dtype in codes.CODE_DTYPES
    return replace(leaf, seen=leaf.seen._replace(dtype=torch.float32)) if is_integer else leaf
