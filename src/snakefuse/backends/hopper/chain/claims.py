"""The subgraphs that become chains, and the moments that a chain then takes over."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from snakefuse.backends.cuda.units import FEWEST_ROWS, ResidualUnit, claim_unit
from snakefuse.backends.hopper.chain.operator import Chain
from snakefuse.expr.program import Output, Program
from snakefuse.ir.graph import Node, Value
from snakefuse.ir.operator import Programmed
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.ops.moments import Moments
from snakefuse.ir.ops.pointwise import Pointwise
from snakefuse.passes.claims import Claim


class _Activation(NamedTuple):
    """How a stored value can be computed from another."""

    program: Program
    x: Value
    operands: list[Value]


def claim_pair(node: Node) -> Claim | None:
    """A residual unit that computes its own activation, so that only one form of its input is stored."""
    if not ((found := claim_unit(node)) and isinstance(unit := found.op, ResidualUnit)):
        return None
    activated, first, second, *rest = found.inputs
    if not (source := _from_a_sibling(activated) or _from_pointwise(activated)):
        return None
    chain = replace(_as_chain(unit, source.program), between=unit.prologue, second=unit.second)
    return found._replace(op=chain, inputs=[source.x, first, second, *source.operands, *rest])


def claim_activation(node: Node) -> Claim | None:
    """A convolution with the pointwise kernel before it, as after a norm."""
    if not (type(conv := node.op) is Conv and (source := _from_pointwise(node.inputs[0]))):
        return None
    activated, weight, *rest = node.inputs
    inputs = [source.x, weight, *source.operands, *rest]
    return Claim([activated.node, node], _as_chain(conv, source.program), inputs, FEWEST_ROWS)


def claim_moments(node: Node) -> Claim | None:
    if not (isinstance(node.op, Moments) and isinstance(chain := (x := node.inputs[0]).op, Chain)):
        return None
    return Claim([x.node, node], replace(chain, measured=x.number), x.inputs, inner_results=x.node.outputs)


def _as_chain(conv: Conv, activation: Program) -> Chain:
    return Chain(conv.name, conv.spec, activation, conv.epilogue, conv.has_bias, extra_rows=conv.extra_rows)


def _from_pointwise(activated: Value) -> _Activation | None:
    if not isinstance(op := activated.op, Pointwise):
        return None
    x, *operands = activated.inputs
    return (
        _Activation(op.program, x, operands)
        if (x.channels, x.length) == (activated.channels, activated.length)
        else None
    )


def _from_a_sibling(activated: Value) -> _Activation | None:
    """A kernel often stores a signal twice: as it is for a skip, and activated for a convolution."""
    if not (isinstance(op := activated.op, Programmed) and op.takes_epilogue):
        return None
    outputs, operands = op.program.outputs, activated.inputs[op.operand_inputs]
    for sibling, output in zip(activated.node.outputs, outputs, strict=True):
        if sibling != activated and sibling.type == activated.type:
            with suppress(ValueError):
                program, slots = op.program.part([Output(outputs[activated.number].node)], start=output.node)
                return _Activation(program, sibling, [operands[each] for each in slots])
    return None
