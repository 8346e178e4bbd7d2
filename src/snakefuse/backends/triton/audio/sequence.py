"""The operators that only an accelerated model runs. They are always ragged and channels-last."""

import torch

from snakefuse.backends.triton.audio.plan import AudioPlan, Buffer, needs_64_bits
from snakefuse.backends.triton.blocks import Target, cover
from snakefuse.backends.triton.source import Signature
from snakefuse.geometry import ceil_div
from snakefuse.ir.ops.argmax import Argmax
from snakefuse.ir.ops.attention import MAX_WIDTH, Attention, AttentionStep
from snakefuse.ir.ops.lookup import Lookup
from snakefuse.ir.ops.normalise import MAX_CHANNELS, Normalise
from snakefuse.ir.ops.phase import RESULT_BITS, SUM_BITS, Phase
from snakefuse.ir.ops.recurrence import MAX_UNITS, Recurrence
from snakefuse.ir.ops.window import Window
from snakefuse.ir.problem import Problem, TensorInfo

_BLOCK_ELEMENTS = 1024
_RECURRENT_ITEMS = 4  # that a block takes in turn, with the same weights
_QUERIES = 32  # few, since a codec's ten seconds are only some hundred rows


def plan_lookup(op: Lookup, problem: Problem, target: Target) -> AudioPlan:
    (batch, channels, rows), (y,), signature = problem.shape, problem.outputs, _signature(problem)
    assert all(each.strides[0] == 1 or each.shape[0] == 1 for each in problem.operands), "each entry is dense"
    width = cover(channels, 256)
    height = _BLOCK_ELEMENTS // width
    row_blocks = ceil_div(rows, height)
    arguments = [_view("x", problem.x, signature), *map(signature.tensor, ("table", "books")), _view("y", y, signature)]
    arguments += [signature.lengths(True)[0], *map(signature.integer, (row_blocks, problem.operands[1].shape[1]))]
    text = _module(signature, "lookup.look_up", *arguments, channels, height, width)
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
    if isinstance(op, AttentionStep):
        edges, cursor, ring = op.state_of(problem.operands)
        arguments += [_view(*each, signature) for each in (("edges", edges), ("cursor", cursor), ("ring", ring))]
    else:
        arguments += ["None"] * 3
    arguments += [_view("y", y, signature), *signature.lengths(True)]
    arguments += [*map(signature.integer, (row_blocks, op.past, op.future)), signature.real(op.scale)]
    arguments += map(repr, (op.heads, op.key_heads, op.block, op.width, half, _QUERIES, 16 if is_single else 32))
    text = _module(signature, "attention.attend", *arguments, "'ieee'")
    return AudioPlan(text, batch * row_blocks * op.heads, signature.values, [Buffer(y)], warps=8 if is_single else 4)


def plan_argmax(op: Argmax, problem: Problem, target: Target) -> AudioPlan:
    (batch, channels, rows), (y,), signature = problem.x.shape, problem.outputs, _signature(problem)
    width = cover(channels, 256)
    height = _BLOCK_ELEMENTS // width
    row_blocks = ceil_div(rows, height)
    arguments = [_view("x", problem.x, signature), _view("y", y, signature), signature.lengths(True)[0]]
    text = _module(signature, "argmax.search", *arguments, signature.integer(row_blocks), channels, height, width)
    return AudioPlan(text, batch * row_blocks, signature.values, [Buffer(y)])


def plan_normalise(op: Normalise, problem: Problem, target: Target) -> AudioPlan:
    (batch, channels, rows), (y,), signature = problem.shape, problem.outputs, _signature(problem)
    width = cover(channels, MAX_CHANNELS)
    height = ceil_div(_BLOCK_ELEMENTS, width)
    row_blocks = ceil_div(rows, height)
    arguments = [_view("x", problem.x, signature), *map(signature.tensor, ("gain", "bias")), _view("y", y, signature)]
    arguments += [signature.lengths(True)[0], signature.integer(row_blocks), signature.real(op.eps)]
    text = _module(signature, "normalise.scale_rows", *arguments, op.is_centred, channels, height, width)
    return AudioPlan(text, batch * row_blocks, signature.values, [Buffer(y)], warps=4 if width <= 2048 else 16)


def plan_phase(op: Phase, problem: Problem, target: Target) -> AudioPlan:
    (batch, channels, _), signature = problem.shape, _signature(problem)
    arguments = [_view("x", problem.x, signature), *_state_and_outputs(problem, signature), signature.lengths(True)[0]]
    rows = _BLOCK_ELEMENTS * (4 if target.is_nvidia and not op.has_state else 1)  # a step has few; AMD would spill
    text = _module(signature, "phase.accumulate", *arguments, channels, SUM_BITS, RESULT_BITS, rows)
    return AudioPlan(text, batch * channels, signature.values, list(map(Buffer, problem.outputs)), warps=16)


def plan_recurrence(op: Recurrence, problem: Problem, target: Target) -> AudioPlan:
    """Of one step, whose number is the last scalar. The last buffer is scratch."""
    (batch, units, _), signature = problem.shape, _signature(problem)
    assert problem.operands[0].strides[1] == 1 or units == 1, "each unit's weights are dense"
    width = cover(units, MAX_UNITS)
    height = cover(units, MAX_UNITS // width)
    arguments = [_view("x", problem.x, signature), signature.tensor("weight")]
    arguments += [signature.tensor("bias") if op.name == "gru" else "None", *_state_and_outputs(problem, signature)]
    arguments += [signature.tensor("state"), signature.lengths(True)[0], *map(signature.integer, (batch, 0))]
    text = _module(signature, "recurrence.advance", *arguments, units, op.is_reversed, _RECURRENT_ITEMS, height, width)
    state = TensorInfo((batch, 3, units), (3 * units, units, 1), torch.float32)
    grid = ceil_div(batch, _RECURRENT_ITEMS) * ceil_div(units, height)
    return AudioPlan(text, grid, signature.values, list(map(Buffer, [*problem.outputs, state])), warps=8)


def plan_window(op: Window, problem: Problem, target: Target) -> AudioPlan:
    (batch, channels, rows), (y,), signature = problem.shape, problem.outputs, _signature(problem)
    width = cover(channels, 256)
    height = _BLOCK_ELEMENTS // width
    row_blocks = ceil_div(rows, height)
    tensors = zip(("x", "edges", "own_edges", "y"), (problem.x, *problem.operands, y), strict=True)
    arguments = [*(_view(*each, signature) for each in tensors), signature.lengths(True)[0]]
    arguments += [
        *map(signature.integer, (row_blocks, problem.x.shape[2], op.offset, op.shift)),
        signature.real(op.value),
    ]
    text = _module(signature, "window.copy_rows", *arguments, repr(op.mode), channels, height, width)
    return AudioPlan(text, batch * row_blocks * ceil_div(channels, width), signature.values, [Buffer(y)])


def _state_and_outputs(problem: Problem, signature: Signature) -> list[str]:
    """In a stream, the state from the step before; the result; and in a stream, the state for the next step."""
    y, *state = problem.outputs
    if not state:
        return ["None", _view("y", y, signature), "None"]
    return [_view(*each, signature) for each in (("initial", problem.operands[-1]), ("y", y), ("final", state[0]))]


def _module(signature: Signature, function: str, *arguments: object) -> str:
    """Whose entry point only calls this function of device/."""
    file, call = function.partition(".")[0], f"{function}({', '.join(map(str, arguments))})"
    return signature.module(f"fused_{file}", [f"from snakefuse.backends.triton.device import {file}"], [call])


def _signature(problem: Problem) -> Signature:
    """The kernels widen their own indices, so only a stride can need more than 32 bits."""
    return Signature(needs_64_bits([problem.x, *problem.outputs]))


def _view(name: str, info: TensorInfo, signature: Signature) -> str:
    batch, column, row = info.strides
    assert column == 1
    return signature.view(name, batch, row, column, 1 if row % 8 or batch % 8 else 8)
