"""Derives a program's backward pass as another program, by the chain rule over the primitives.

At ties and kinks a primitive's rule is torch's, so a kernel's gradient is the composition's.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from snakefuse.expr.functions import cos, exp, log, sin, where
from snakefuse.expr.program import DTYPE_NAMES, MAX_OPERANDS, MAX_OUTPUTS, VERSION, Program, parse, spell
from snakefuse.expr.trace import Expr, Frame, Tracer, primitive


def _shared_at_ties(g: Expr, a: Expr, b: Expr, loses: Expr) -> Expr:
    return where(a == b, g * 0.5, where(loses, 0, g))


# For each argument of a primitive: its gradient, from the result's gradient g, the result y and the arguments.
# None where there is none. Factors that hold no g are grouped, so that a kernel can compute them once a channel.
_RULES: dict[str, Sequence[Callable[..., Expr] | None]] = {
    "neg": [lambda g, y, a: -g],
    "abs": [lambda g, y, a: g * a.sign()],
    "sqrt": [lambda g, y, a: g * (0.5 / y)],
    "exp": [lambda g, y, a: g * y],
    "expm1": [lambda g, y, a: g * exp(a)],
    "log": [lambda g, y, a: g / a],
    "log1p": [lambda g, y, a: g / (a + 1)],
    "sin": [lambda g, y, a: g * cos(a)],
    "cos": [lambda g, y, a: -g * sin(a)],
    "sin_squared": [lambda g, y, a: g * sin(a + a)],
    "atan": [lambda g, y, a: g / (1 + a * a)],
    "tanh": [lambda g, y, a: g * (1 - y * y)],
    "sigmoid": [lambda g, y, a: g * (y * (1 - y))],
    "erf": [lambda g, y, a: g * (2 / math.sqrt(math.pi) * exp(-(a * a)))],
    "to_float16": [lambda g, y, a: g],
    "to_bfloat16": [lambda g, y, a: g],
    "add": [lambda g, y, a, b: g, lambda g, y, a, b: g],
    "sub": [lambda g, y, a, b: g, lambda g, y, a, b: -g],
    "mul": [lambda g, y, a, b: g * b, lambda g, y, a, b: g * a],
    "div": [lambda g, y, a, b: g / b, lambda g, y, a, b: g * -(y / b)],
    "pow": [
        lambda g, y, a, b: where(b == 0, 0, g * (b * primitive("pow", a, b - 1))),
        lambda g, y, a, b: g * where((a == 0) & (b >= 0), 0, y * log(a)),
    ],
    "min": [lambda g, y, a, b: _shared_at_ties(g, a, b, a > b), lambda g, y, a, b: _shared_at_ties(g, a, b, a < b)],
    "max": [lambda g, y, a, b: _shared_at_ties(g, a, b, a < b), lambda g, y, a, b: _shared_at_ties(g, a, b, a > b)],
    "where": [None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)],
    # A zero and not None, so that an optimiser still sees the parameters. Kernels count on a derivative reading g.
    **dict.fromkeys(["floor", "round"], (lambda g, y, a: where(g, 0, 0),)),
    "detach": [None],
    **dict.fromkeys(["lt", "le", "eq"], (None, None)),
}


class Request(NamedTuple):
    """A gradient that is wanted: an operand's, or with no slot the input's. With no dtype it is summed over time."""

    slot: int | None
    dtype: torch.dtype | None


class Derivative(NamedTuple):
    """A program over the same input. Its tensors are numbered as the outputs' gradients and then the operands."""

    text: str | None  # None if nothing is left to compute
    reads: tuple[int, ...]  # the tensor that each of its operands is
    computes: tuple[int, ...]  # the request that each of its outputs answers
    passes: tuple[tuple[int, int], ...]  # (request, tensor): a gradient that arrives unchanged, as a skip's does
    reads_input: bool


@lru_cache(maxsize=1024)
def differentiate(
    text: str, has_gradient: tuple[bool, ...], requests: tuple[Request, ...], may_pass: bool
) -> Derivative | None:
    """None if the result is past a program's limits. A request that is not answered has a gradient of zero."""
    program = parse(text)
    tracer = Tracer(Frame((), torch.float32, torch.device("meta"), channel_axis=-1), "derivative")
    tensor_count = len(program.outputs) + program.operand_count
    if tensor_count > MAX_OPERANDS or len(requests) > MAX_OUTPUTS:
        return None
    tensors = [tracer.lift(torch.empty((), device="meta")) for _ in range(tensor_count)]
    try:
        gradients = _chain_rule(program, tracer, tensors, has_gradient)
    except ValueError:
        return None

    sources = {tensor.node: index for index, tensor in enumerate(tensors) if index < len(program.outputs)}
    computes, passes, statements = [], [], []
    for index, (slot, dtype) in enumerate(requests):
        if slot not in gradients:
            continue
        node = gradients[slot].node
        if may_pass and node in sources:
            passes.append((index, sources[node]))
        else:
            computes.append(index)
            statements.append(f"sum {node}" if dtype is None else f"store {node} {DTYPE_NAMES[dtype]}")
    if not statements:
        return Derivative(None, (), (), tuple(passes), reads_input=False)

    derived = parse(";".join([VERSION, *tracer.statements, *statements]))
    reads = sorted({node.slot for node in derived.nodes if node.op == "load"})
    nodes = tuple(node._replace(slot=reads.index(node.slot)) if node.op == "load" else node for node in derived.nodes)
    reads_input = any(0 in node.args for node in nodes) or any(output.node == 0 for output in derived.outputs)
    return Derivative(spell(replace(derived, nodes=nodes)), tuple(reads), tuple(computes), tuple(passes), reads_input)


def _chain_rule(
    program: Program, tracer: Tracer, tensors: Sequence[Expr], has_gradient: Sequence[bool]
) -> dict[int | None, Expr]:
    """The gradient of the input, under None, and of each operand that has one."""
    values: list[Expr] = []
    for node in program.nodes:
        if node.op == "input":
            values.append(Expr(tracer, 0, torch.float32))
        elif node.op == "load":
            values.append(tensors[len(program.outputs) + node.slot])
        elif node.op == "const":
            values.append(tracer.lift(program.constants[node.slot]))
        else:
            # As a number: between masks, + and * are logical.
            values.append(Expr(tracer, tracer.emit(node.op, *(values[arg] for arg in node.args)).node, torch.float32))

    adjoints: dict[int, Expr] = {}
    gradients: dict[int | None, Expr] = {}

    def accumulate(totals: dict[Any, Expr], key: int | None, term: Expr) -> None:
        totals[key] = totals[key] + term if key in totals else term

    for output, seed, is_live in zip(program.outputs, tensors, has_gradient, strict=False):
        if is_live:
            accumulate(adjoints, output.node, seed)
    varying = program.dependents(index for index, node in enumerate(program.nodes) if node.op in ("input", "load"))
    for index, node in reversed(list(enumerate(program.nodes))):
        if index not in adjoints:
            continue
        if node.op in ("input", "load"):
            accumulate(gradients, node.slot if node.op == "load" else None, adjoints[index])
        for arg, rule in zip(node.args, _RULES.get(node.op, ()), strict=True):
            if rule and arg in varying:
                accumulate(adjoints, arg, rule(adjoints[index], values[index], *(values[each] for each in node.args)))
    return gradients
