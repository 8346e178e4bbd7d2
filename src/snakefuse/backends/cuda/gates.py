"""The two products of a gated layer, such as SwiGLU's, which NVIDIA's back ends claim as one of twice the width.

The weights' columns are interleaved four by four, so that a thread's octet holds both sums of four results.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snakefuse.backends.contraction import HALVES, lower
from snakefuse.expr.evaluate import evaluate
from snakefuse.expr.program import Program
from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import Node
from snakefuse.ir.ops.conv import UNCHANGED, Conv
from snakefuse.ir.problem import Problem
from snakefuse.passes.claims import Claim


@dataclass(frozen=True)
class GatedProduct(Conv):
    """Its inputs are x and two weights. The input of `gate` is the first product, and its one operand the second."""

    gate: Program = UNCHANGED
    weight_count = 2

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        first, second = (Conv(self.name).compose(x.float(), [each])[0] for each in operands)
        return evaluate(self.gate, first, [second], x.dtype)


def claim_gate(node: Node) -> Claim | None:
    """Of products with no bias, whose programs read nothing but the two."""
    if not (_is_product(node, 3) and _is_product(earlier := node.inputs[2].node, 2)):
        return None
    (x, weight, gated), (same_x, earlier_weight) = node.inputs, earlier.inputs
    if x != same_x or gated.type[:3] != node.types[0][:3] or node.types[0].dtype != x.type.dtype:
        return None
    assert isinstance(node.op, Conv)
    assert isinstance(earlier.op, Conv)
    gate = _joined(node.op.epilogue, earlier.op.epilogue)
    return Claim([earlier, node], GatedProduct(node.op.name, gate=gate), [x, weight, earlier_weight])


def obstacle(problem: Problem) -> str | None:
    work = lower(problem)
    assert work.gate is not None
    (output,), zero = work.outputs, torch.zeros(1, 1, 1, device="cpu")
    if (
        work.x.dtype not in HALVES
        or not (work.x.has_aligned_rows and output and output.has_aligned_rows)
        or work.columns % 16
    ):
        return "a gated product takes whole octets of float16 or bfloat16"
    if evaluate(work.gate, zero, [zero], torch.float32)[0].item() != 0:
        return "a gate must make zero of the zeros past an item's end"
    per_element = work.gate.dependents(
        index for index, each in enumerate(work.gate.nodes) if each.op in ("input", "load")
    )
    is_plain = all(index in per_element or not each.args for index, each in enumerate(work.gate.nodes))
    return None if is_plain and work.gate.instructions(per_element) <= 48 else "its gate is too long"


def interleaved(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([each.unflatten(0, (-1, 4)) for each in (first, second)], 1).flatten(0, 2).contiguous()


def _is_product(node: Node, inputs: int) -> bool:
    return (
        type(op := node.op) is Conv
        and replace(op, epilogue=UNCHANGED) == Conv("conv1d", ConvSpec())
        and (len(node.inputs), len(node.types), node.inputs[1].type.shape[2]) == (inputs, 1, 1)
    )


def _joined(outer: Program, inner: Program) -> Program:
    """`outer`, with `inner` applied to its operand."""
    shift = len(inner.nodes)
    nodes = [outer.nodes[0], inner.nodes[0]._replace(op="load")]
    nodes += (each._replace(args=tuple(arg + 1 for arg in each.args)) for each in inner.nodes[1:])
    places = [
        0,
        *(inner.outputs[0].node + 1 if it.op == "load" else at + shift for at, it in enumerate(outer.nodes) if at),
    ]
    for op, args, slot in outer.nodes[1:]:
        moved = tuple(places[arg] for arg in args)
        nodes.append(nodes[0]._replace(op=op, args=moved, slot=slot + len(inner.constants) * (op == "const")))
    output = outer.outputs[0]._replace(node=places[outer.outputs[0].node])
    return Program(tuple(nodes), (output,), (*inner.constants, *outer.constants), 1)
