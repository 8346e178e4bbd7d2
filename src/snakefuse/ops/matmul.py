"""matmul and linear. Their ops take matrices with at most one batch axis; other ranks are reshaped here."""

import math
from typing import Any

from torch import Tensor

from snakefuse.expr.program import IDENTITY
from snakefuse.ops.fusion import Call, Pointwise, Weight, checked_tensors, fuse
from snakefuse.ops.packing import tensor_of
from snakefuse.ops.route import route
from snakefuse.ops.shapes import Shape, check_broadcasts, product_shape


def matmul(a: Weight, b: Weight, epilogue: Pointwise | None = None) -> Any:
    """`epilogue(a @ b)` as one kernel, with torch.matmul's broadcasting. The last axis is the channel axis.

    Returns what the epilogue returns, a tensor or a tuple of them. Each has a's dtype unless it ends in
    `.to(dtype)`; a `.sum(-1)` is fp32.
    """
    return route(_matmul, tensor_of(a), b, None, None, epilogue)


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None, *, epilogue: Pointwise | None = None) -> Any:
    """`epilogue(F.linear(x, weight, bias))` as one kernel. It returns as `matmul` does."""
    return route(_linear, x, weight, bias, None, epilogue)


def _matmul(a: Tensor, b: Weight, bias: None, prologue: None, epilogue: Pointwise | None) -> Call:
    a, b = checked_tensors(a, b, None, ("a", "b"))
    if a.dim() == 0 or b.dim() == 0:
        raise ValueError(f"a and b need at least one axis each, got the shapes {tuple(a.shape)} and {tuple(b.shape)}")
    if b.dim() == 1 and a.dim() > 1:
        product_shape("matmul", a.shape, (b.shape[0], 1))
        # As a row vector times a's transpose, the result's last axis is the product's columns.
        return _call("matmul", b, a.transpose(-1, -2), None, epilogue)
    if b.dim() == 1:
        return _call("matmul", a, b.unsqueeze(-1), None, epilogue, is_scalar=True)
    return _call("matmul", a, b, None, epilogue)


def _linear(x: Tensor, weight: Weight, bias: Tensor | None, prologue: None, epilogue: Pointwise | None) -> Call:
    x, tensor = checked_tensors(x, weight, bias, ("x", "weight"))
    if x.dim() == 0 or tensor.dim() != 2:
        raise ValueError(
            "x must be (..., in_features) and weight (out_features, in_features), "
            f"got the shapes {tuple(x.shape)} and {tuple(tensor.shape)}"
        )
    if bias is not None and bias.shape in ((), (1,)):
        bias = bias.expand(tensor.shape[0])
    return _call("linear", x, tensor, bias, epilogue)


def _call(
    name: str, a: Tensor, b: Tensor, bias: Tensor | None, epilogue: Pointwise | None, is_scalar: bool = False
) -> Call:
    is_vector = a.dim() == 1
    rows = a.unsqueeze(0) if is_vector else a
    full = product_shape(name, rows.shape, b.shape)
    shape = () if is_scalar else (*full[:-2], full[-1]) if is_vector else full
    after = fuse(epilogue, shape, a, -1, "epilogue")
    if len(full) <= 3 and not is_vector:
        return Call(name, a, b, bias, after.operands, (IDENTITY, after.text), after.returns_tuple)

    operands = []
    for operand in after.operands:
        check_broadcasts(operand, shape, "epilogue")
        operands.append(_one_batch_axis(operand.unsqueeze(-2) if is_vector and operand.dim() else operand, full[:-2]))
    rows = _one_batch_axis(rows, full[:-2], keep=True)
    return Call(
        name, rows, _one_batch_axis(b, full[:-2]), bias, operands, (IDENTITY, after.text), after.returns_tuple, shape
    )


def _one_batch_axis(tensor: Tensor, batch: Shape, keep: bool = False) -> Tensor:
    """Merge the batch axes, which copies only if the strides demand it. Without `keep` a plain matrix stays one."""
    if tensor.dim() <= 2 and not keep:
        return tensor
    matrix = tensor.shape[-2:]
    return tensor.expand(*batch, *matrix).reshape(math.prod(batch), *matrix)
