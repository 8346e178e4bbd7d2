"""Runs a program with torch operations: its definition, its fallback and the source of its gradient."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from snakefuse.expr.program import Output, Program

_TORCH: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("neg", "abs", "floor", "round", "sqrt", "exp", "expm1", "log")},
    **{name: getattr(torch, name) for name in ("log1p", "sin", "cos", "atan", "tanh", "sigmoid", "erf")},
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "pow", "lt", "le", "eq", "where")},
    "min": torch.minimum,
    "max": torch.maximum,
    "sin_squared": lambda x: torch.sin(x).square(),
    "to_float16": lambda x: x.to(torch.float16).to(x.dtype),
    "to_bfloat16": lambda x: x.to(torch.bfloat16).to(x.dtype),
    "detach": Tensor.detach,
}


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic on tensors of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def output_dtype(output: Output, input_dtype: torch.dtype) -> torch.dtype:
    return working_dtype(input_dtype) if output.is_sum else output.dtype or input_dtype


def evaluate(program: Program, x: Tensor, operands: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Apply `program` to `x` for an operator whose input has `dtype`. Outputs may alias the arguments."""
    working = working_dtype(dtype)
    last_use = {arg: index for index, node in enumerate(program.nodes) for arg in node.args}
    last_use.update({output.node: len(program.nodes) for output in program.outputs})
    values: dict[int, Tensor] = {}
    for index, node in enumerate(program.nodes):
        if node.op == "input":
            values[index] = x.to(working)
        elif node.op == "load":
            values[index] = operands[node.slot].to(working)
        elif node.op == "const":
            # Rounded on the host, where a constant past fp32's range becomes infinity and not an error.
            constant = program.constants[node.slot]
            is_too_large = abs(constant) > torch.finfo(working).max
            values[index] = x.new_full((), constant * torch.inf if is_too_large else constant, dtype=working)
        else:
            # Comparisons stay bool until they are used as numbers.
            dtypes = (torch.bool, working, working) if node.op == "where" else (working, working)
            values[index] = _TORCH[node.op](*(values[arg].to(to) for arg, to in zip(node.args, dtypes, strict=False)))
        for arg in set(node.args):
            if last_use[arg] == index:
                del values[arg]

    results = []
    for output in program.outputs:
        value = values[output.node].to(output_dtype(output, dtype)).expand(x.shape)
        results.append(value.sum(-1) if output.is_sum else value)
    return results
