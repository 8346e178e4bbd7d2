"""Applies an activation by itself: to a traced value as part of that program, or to a tensor with torch."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from snakefuse.expr.evaluate import evaluate
from snakefuse.expr.program import parse
from snakefuse.expr.trace import Expr, Frame, trace
from snakefuse.ops.context import note_composition
from snakefuse.ops.shapes import FLOATS, check_broadcasts


def apply_pointwise(name: str, formula: Callable[[Expr], Any], x: Tensor | Expr, parameters: Sequence[Any]) -> Tensor:
    """To the function that is being traced, an Expr is a Tensor."""
    for value in (x, *parameters):
        if isinstance(value, Expr):
            return cast(Tensor, formula(value.tracer.lift(x)))
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} needs a tensor, got {type(x).__name__}")
    if x.dtype not in FLOATS:
        raise TypeError(f"{name} needs float16, bfloat16, float32 or float64, got the dtype {x.dtype}")

    traced = trace(formula, Frame(tuple(x.shape), x.dtype, x.device, 1 if x.dim() > 1 else 0), name)
    for operand in traced.operands:
        check_broadcasts(operand, x.shape, name)
        if operand.device != x.device:
            raise ValueError(f"a parameter of {name} is on the device {operand.device}, but x is on {x.device}")
    if torch.compiler.is_compiling():
        return cast(Tensor, torch.ops.snakefuse.pointwise(x, traced.operands, traced.text)[0])
    note_composition(name, "it has kernels for activations only as a prologue or an epilogue")
    return _compose(x, traced.operands, traced.text)[0]


def _compose(x: Tensor, operands: list[Tensor], text: str) -> list[Tensor]:
    program = parse(text)
    return [x.clone()] if program.is_identity else evaluate(program, x, operands, x.dtype)


# An op hides the parser from Dynamo. Being a composite, it is taken apart again for Inductor to fuse.
_library = torch.library.Library("snakefuse", "FRAGMENT")
_library.define("pointwise(Tensor x, Tensor[] operands, str program) -> Tensor[]")
_library.impl("pointwise", _compose, "CompositeImplicitAutograd")
