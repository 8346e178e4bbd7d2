"""A program by itself: a convolution's epilogue, applied to a tile of x."""

import math
from collections.abc import Sequence

import torch

from snakefuse.backends.triton.audio.plan import AudioPlan, Buffer, needs_64_bits
from snakefuse.backends.triton.audio.tiling import Tiling
from snakefuse.backends.triton.blocks import Target
from snakefuse.backends.triton.source import Signature, as_tuple, language_for, print_epilogue
from snakefuse.expr.program import Program
from snakefuse.geometry import ceil_div
from snakefuse.ir.ops.pointwise import Pointwise
from snakefuse.ir.problem import Problem, TensorInfo


def plan_pointwise(operation: Pointwise, problem: Problem, target: Target) -> AudioPlan:
    program, x = operation.program, problem.x
    is_sum = [output.is_sum for output in program.outputs]
    # A sum is an output that does not move in time.
    outputs = [
        TensorInfo((*info.shape, 1), (*info.strides, 0), info.dtype) if summed else info
        for info, summed in zip(problem.outputs, is_sum, strict=True)
    ]
    inputs = [x, *problem.operands]
    leader = next((info for info, summed in zip(outputs, is_sum, strict=True) if not summed), x)
    tiling = Tiling(
        x.shape, [leader, *inputs, *outputs], _tile_elements(program, inputs), any(is_sum), problem.is_ragged
    )

    buffers = [
        _partial_sums(info, tiling.time_blocks) if summed else Buffer(info)
        for info, summed in zip(problem.outputs, is_sum, strict=True)
    ]
    signature = Signature(needs_64_bits([*inputs, *(buffer.info for buffer in buffers)]))
    body = tiling.locate(signature)
    x_view, *operands = (tiling.view(f"input{index}", 1 + index, signature) for index in range(len(inputs)))
    results = []
    for index, buffer in enumerate(buffers):
        name, tensor = f"output{index}", 1 + len(inputs) + index
        if is_sum[index]:
            strides = tiling.strides(tensor)
            share, kept = buffer.info.strides[0], strides.column if tiling.has_time_in_rows else strides.row
            start, batch = tiling.start(name, tensor, signature), tiling.batch_stride(tensor, signature)
            results.append(f"View({start}, {batch}, {signature.integer(share)}, {signature.integer(kept)})")
        else:
            results.append(tiling.view(name, tensor, signature))
    constants = [signature.real(value) for value in program.constants]
    arguments = [f"access.load_full({x_view}, at)", "at", *map(as_tuple, (operands, constants, results))]
    arguments += ["row_block" if tiling.has_time_in_rows else "column_block", signature.lengths(problem.is_ragged)[0]]
    body.append(f"epilogue({', '.join(arguments)})")

    language = language_for([info.dtype for info in outputs], target.is_nvidia)
    views = [tiling.strides(2 + slot) for slot in range(len(operands))]
    definitions = [
        "from snakefuse.backends.triton.device import tiles",
        *print_epilogue(language, program, views, tiling.has_time_in_rows, problem.is_ragged),
    ]
    return AudioPlan(signature.module("fused_pointwise", definitions, body), tiling.grid, signature.values, buffers)


def plan_adding_up(partials: TensorInfo) -> AudioPlan:
    """The partial sums' total. torch's sum takes two launches for it, and twice as long."""
    signature, size = Signature(is_wide=False), math.prod(partials.shape[1:])
    tensors = signature.tensor("partials"), signature.tensor("total")
    arguments = [*tensors, signature.integer(partials.shape[0]), signature.integer(size), "1024", "8"]
    body = [f"tiles.add_up({', '.join(arguments)})"]
    text = signature.module("fused_sum", ["from snakefuse.backends.triton.device import tiles"], body)
    return AudioPlan(text, ceil_div(size, 8), signature.values, [], warps=8)


def _tile_elements(program: Program, inputs: Sequence[TensorInfo]) -> int:
    """Triton spreads a program over all of a thread's elements at once, so a long one spills unless they are few."""
    signals = sum(info.shape[-1:] > (1,) for info in inputs[1:]) + 1
    if program.instructions(program.dependents([0])) > 24 or signals + len(program.outputs) > 3:
        return 1024
    # A larger tile makes fewer partial sums, and works out its many column values less often.
    if all(output.is_sum for output in program.outputs):
        return 8192 // signals
    return 4096 if len(inputs) - signals > 3 else 2048


def _partial_sums(total: TensorInfo, shares: int) -> Buffer:
    return Buffer(TensorInfo((shares, *total.shape), (math.prod(total.shape), *total.strides), torch.float32), 0)
