"""Takes a public call to its kernel by the shortest way that nothing in torch can tell from the long one.

The torch.library op costs more Python than a short kernel takes to run. So a call that a compiler, a mode or the
profiler might look at goes through the op, and any other goes straight to the bound kernel. If it has no gradient to
track and no Python function to trace, it is remembered whole, and the next one like it skips the argument checks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snakefuse.ops import dispatch
from snakefuse.ops.activation import FusedActivation
from snakefuse.ops.context import note_composition
from snakefuse.ops.fusion import Call, Pointwise, Weight, is_autocast
from snakefuse.ops.gradients import track
from snakefuse.ops.library import OPS, differentiate
from snakefuse.ops.packing import tensor_of
from snakefuse.ops.shapes import check_call
from snakefuse.ops.watchers import are_plain, are_tracked, is_transformed, is_watched
from snakefuse.reference.contraction import compose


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
    key, operands = _shortcut_key(x, tensor, bias, prologue, epilogue, (prepare, *options))
    if bound := dispatch.bound_kernels.get(key):
        return bound.run(x, tensor, bias, operands)[0]

    call = prepare(x, weight, bias, prologue, epilogue, *options)
    inputs = call.x, call.weight, call.bias, *call.operands
    if not are_plain(inputs):
        return _as_returned(call, _through_torch(call))
    bound = dispatch.bind(call.name, call.x, call.weight, call.bias, call.operands, *call.settings)
    if are_tracked(inputs):
        run = partial(bound.run, call.x, call.weight, call.bias, call.operands)
        return _as_returned(call, track(run, partial(differentiate, call.name), inputs, call.settings))
    is_unchanged = call.x is x and call.weight is tensor and call.bias is bias and call.shape is None
    if key and is_unchanged and [each.data_ptr() for each in call.operands] == [each.data_ptr() for each in operands]:
        dispatch.remember(key, bound)
    return _as_returned(call, bound.run(call.x, call.weight, call.bias, call.operands))


def _shortcut_key(
    x: Tensor, weight: Tensor, bias: Tensor | None, prologue: Any, epilogue: Any, options: tuple[Any, ...]
) -> tuple[Any, tuple[Tensor, ...]]:
    """All that a call's kernel depends on, and its operands. None if it has to be traced or converted each time."""
    operands: tuple[Tensor, ...] = ()
    for function in (prologue, epilogue):
        if type(function) is FusedActivation:
            options, operands = (*options, function._signature), operands + function._tensors
        elif function is None:
            options = (*options, None)
        else:
            return None, ()
    inputs = x, weight, bias, *operands
    if x is None or weight is None or not are_plain(inputs) or are_tracked(inputs) or is_autocast(x):
        return None, ()
    try:
        hash(options)
    except TypeError:  # a list, such as padding=[1, 2]
        return None, ()
    return (options, dispatch.signature(x, weight, bias, operands)), operands


def _through_torch(call: Call) -> list[Tensor]:
    tensors = call.x, call.weight, call.bias, call.operands
    if not torch.compiler.is_compiling() and is_transformed():
        operation, _ = dispatch.operation_of(call.name, *call.settings)
        check_call(operation, *tensors)
        note_composition(call.name, "torch.func and forward-mode gradients need the torch composition")
        return compose(operation, *tensors)
    outputs: list[Tensor] = OPS[call.name](*tensors, *call.settings)
    return outputs


def _as_returned(call: Call, outputs: list[Tensor]) -> Any:
    if call.shape is not None:
        # The op's tensors have three axes, and its sums two.
        outputs = [output.view(call.shape if output.dim() == 3 else call.shape[:-1]) for output in outputs]
    return tuple(outputs) if call.returns_tuple else outputs[0]
