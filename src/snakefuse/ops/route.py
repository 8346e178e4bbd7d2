"""Takes a public call to its kernel by the shortest way that nothing in torch can tell from the long one.

The torch.library op costs more Python than a short kernel takes to run. So a call that a compiler, a mode or the
profiler might look at goes through the op, and any other goes straight to the bound kernel. If it has no Python
function to trace and no tensor to convert, it is remembered whole, and the next one like it skips the argument checks.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snakefuse.ops import dispatch
from snakefuse.ops.context import note_composition
from snakefuse.ops.fusion import Call, Pointwise, Weight, autocast_dtype, identify
from snakefuse.ops.gradients import track
from snakefuse.ops.library import OPS, differentiate
from snakefuse.ops.packing import tensor_of
from snakefuse.ops.shapes import check_call
from snakefuse.ops.watchers import are_plain, are_tracked, is_watched, why_composed


def route(
    prepare: Callable[..., Call],
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    prologue: Pointwise | None,
    epilogue: Pointwise | None,
    *options: Any,
) -> Any:
    """Run `prepare(x, weight, bias, prologue, epilogue, *options)`, and return what the user expects."""
    if torch.compiler.is_compiling() or is_watched():
        call = prepare(x, weight, bias, prologue, epilogue, *options)
        return _as_returned(call, _through_torch(call))

    tensor = tensor_of(weight)
    (before, first), (after, second) = identify(prologue), identify(epilogue)
    inputs = x, tensor, bias, *first, *second
    key = None
    if before is not None and after is not None and x is not None and tensor is not None and are_plain(inputs):
        is_tracked = are_tracked(inputs)
        signature = dispatch.signature(x, tensor, bias, first + second)
        key = (prepare, options, before, after, is_tracked, autocast_dtype(x), signature)
        try:
            bound = dispatch.bound_calls.get(key)
        except TypeError:  # a list, such as padding=[1, 2]
            bound = key = None
        if bound:
            outputs = _run(bound, inputs, is_tracked)
            return tuple(outputs) if bound.returns_tuple else outputs[0]

    call = prepare(x, weight, bias, prologue, epilogue, *options)
    prepared = call.x, call.weight, call.bias, *call.operands
    if not are_plain(prepared):
        return _as_returned(call, _through_torch(call))
    bound = dispatch.bind_conv(call.name, call.x, call.weight, call.bias, call.operands, *call.settings)
    if key and call.shape is None and _can_stand_for(inputs, prepared, is_tracked):
        dispatch.remember(key, bound._replace(returns_tuple=call.returns_tuple))
    return _as_returned(call, _run(bound, prepared, are_tracked(prepared)))


def _run(call: dispatch.BoundCall, inputs: Sequence[Any], is_tracked: bool) -> list[Tensor]:
    x, operands = inputs[0], dispatch.conv_operands(*inputs[1:])
    if not is_tracked:
        return call.run(x, operands)
    name = call.bound.problem.operation.name
    return track(partial(call.run, x, operands), partial(differentiate, name), inputs, call.settings, call.plans)


def _can_stand_for(given: Sequence[Any], prepared: Sequence[Any], is_tracked: bool) -> bool:
    """A kernel reads only an operand's address, so one that was reshaped will do, unless gradients need its shape."""
    exact = len(given) if is_tracked else 3
    is_same = all(map(operator.is_, given[:exact], prepared[:exact]))
    return is_same and dispatch.addresses(given[3:]) == dispatch.addresses(prepared[3:])


def _through_torch(call: Call) -> list[Tensor]:
    tensors = call.x, call.weight, call.bias, call.operands
    if reason := why_composed():
        operation, _ = dispatch.operation_of(call.name, *call.settings)
        check_call(operation, *tensors)
        note_composition(call.name, reason)
        return operation.apply(*tensors)
    outputs: list[Tensor] = OPS[call.name](*tensors, *call.settings)
    return outputs


def _as_returned(call: Call, outputs: list[Tensor]) -> Any:
    if call.shape is not None:
        # The op's tensors have three axes, and its sums two.
        outputs = [output.view(call.shape if output.dim() == 3 else call.shape[:-1]) for output in outputs]
    return tuple(outputs) if call.returns_tuple else outputs[0]
