"""Code lookup and attention. Only an accelerated model runs them, so they are always ragged and channels-last."""

import torch

from snakefuse.backends.triton.audio.plan import AudioPlan, Buffer, needs_64_bits
from snakefuse.backends.triton.blocks import Target, cover
from snakefuse.backends.triton.source import Signature
from snakefuse.geometry import ceil_div
from snakefuse.ir.ops.attention import MAX_WIDTH, Attention
from snakefuse.ir.ops.lookup import Lookup
from snakefuse.ir.problem import Problem, TensorInfo

_LOOKUP_ELEMENTS = 1024
_QUERIES = 32  # few, since a codec's ten seconds are only some hundred rows


def plan_lookup(op: Lookup, problem: Problem, target: Target) -> AudioPlan:
    (batch, channels, rows), (y,), signature = problem.shape, problem.outputs, _signature(problem)
    assert all(each.strides[0] == 1 or each.shape[0] == 1 for each in problem.operands), "each entry is dense"
    width = cover(channels, 256)
    height = _LOOKUP_ELEMENTS // width
    row_blocks = ceil_div(rows, height)
    arguments = [_view("x", problem.x, signature), *map(signature.tensor, ("table", "books")), _view("y", y, signature)]
    arguments += [signature.lengths(True)[0], *map(signature.integer, (row_blocks, problem.operands[1].shape[1]))]
    body = [f"lookup.look_up({', '.join(arguments)}, {channels}, {height}, {width})"]
    text = signature.module("fused_lookup", ["from snakefuse.backends.triton.device import lookup"], body)
    return AudioPlan(text, batch * row_blocks * ceil_div(channels, width), signature.values, [Buffer(y)])


def plan_attention(op: Attention, problem: Problem, target: Target) -> AudioPlan:
    (batch, _, rows), (y,), signature = problem.shape, problem.outputs, _signature(problem)
    row_blocks, half = ceil_div(rows, _QUERIES), max(16, cover(ceil_div(op.width, 2), MAX_WIDTH))
    is_single = problem.x.dtype == torch.float32
    arguments = [_view("x", problem.x, signature)]
    arguments += [
        signature.tensor(name) if has else "None"
        for name, has in (("frequencies", op.has_rotary), ("slopes", op.has_slopes))
    ]
    arguments += [_view("y", y, signature), *signature.lengths(True)]
    arguments += [*map(signature.integer, (row_blocks, op.first_query, op.past, op.future)), signature.real(op.scale)]
    arguments += map(repr, (op.heads, op.key_heads, op.width, half, _QUERIES, 16 if is_single else 32))
    body = [f"attention.attend({', '.join(arguments)}, 'ieee')"]
    text = signature.module("fused_attention", ["from snakefuse.backends.triton.device import attention"], body)
    return AudioPlan(text, batch * row_blocks * op.heads, signature.values, [Buffer(y)], warps=8 if is_single else 4)


def _signature(problem: Problem) -> Signature:
    """The kernels widen their own indices, so only a stride can need more than 32 bits."""
    return Signature(needs_64_bits([problem.x, *problem.outputs]))


def _view(name: str, info: TensorInfo, signature: Signature) -> str:
    batch, column, row = info.strides
    assert column == 1
    return signature.view(name, batch, row, column, 1 if row % 8 else 8)
