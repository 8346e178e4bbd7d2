"""Any function that an epilogue may call."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from snakefuse.expr.program import parse
from snakefuse.expr.trace import Expr, Frame, UnfusableError, trace
from snakefuse.frontends.torch.capture import Seen
from snakefuse.frontends.torch.fills import as_tensor
from snakefuse.frontends.torch.rules.table import operand
from snakefuse.frontends.torch.trace import Call, leaves, mapped
from snakefuse.frontends.torch.views import Fill, View
from snakefuse.ir.graph import Value
from snakefuse.ir.length import Length
from snakefuse.ir.types import UnsupportedError
from snakefuse.passes.fold import Builder
from snakefuse.passes.phases import modulo


def apply(build: Builder, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], seen: Seen) -> Value:
    first = next(each for each in leaves((args, kwargs)) if isinstance(each, View))
    if call.function is Tensor.where:
        args = (args[1], args[0], *args[2:])
    if call.name.strip("_") in ("mod", "imod", "remainder") and args[0] is first and isinstance(args[1], (int, float)):
        first = replace(first, value=modulo(build, first.signal, abs(args[1])))
        args = (first, *args[1:])
    views: dict[int, View | Length] = {}

    def function(x: Expr) -> Any:
        def traced(leaf: Any) -> Any:
            if not isinstance(leaf, (View, Length)):
                return as_tensor(leaf) if isinstance(leaf, Fill) else leaf
            if leaf is first:
                return x
            stand_in = torch.empty(1, dtype=leaf.dtype if isinstance(leaf, View) else None, device="meta")
            views[id(stand_in)] = leaf
            return x.tracer.lift(stand_in)

        return x.tracer.call(call.name, mapped(traced, args), mapped(traced, kwargs))

    try:
        text, tensors, _ = trace(function, Frame(seen.shapes[0], first.dtype, build.device, 1), "model")
    except UnfusableError:
        raise UnsupportedError("there is no kernel for it") from None
    operands = [operand(build, views.get(id(tensor), tensor)) for tensor in tensors]
    return build.inline(parse(text), first.signal, operands)[0]
