"""pad1d: a copy that reads each sample from where the mode says."""

from snakefuse.backends.triton.audio.plan import AudioPlan, Buffer, needs_64_bits
from snakefuse.backends.triton.audio.tiling import Tiling
from snakefuse.backends.triton.blocks import Target
from snakefuse.backends.triton.source import Signature
from snakefuse.ir.ops.pad import Pad
from snakefuse.ir.problem import Problem


def plan_padding(pad: Pad, problem: Problem, target: Target) -> AudioPlan:
    x, (y,) = problem.x, problem.outputs
    is_time_adjacent = y.strides[-1] == 1 and not problem.is_ragged
    # Samples that are adjacent in time shift against their alignment, so each takes a load and an address of its own.
    elements = 1024 if is_time_adjacent else 8192 // x.dtype.itemsize
    tiling = Tiling(y.shape, [y, x], elements, keeps_time=True, is_ragged=problem.is_ragged)
    if is_time_adjacent:
        tiling.without_vectors()
    # A reflection doubles an index.
    signature = Signature(needs_64_bits([x, y]) or max(x.shape[-1], y.shape[-1]) >= 2**29)
    body = tiling.locate(signature)
    arguments = [
        *(tiling.view("x", 1, signature), tiling.view("y", 0, signature), "at", *signature.lengths(problem.is_ragged)),
        *(signature.integer(x.shape[-1]), signature.integer(pad.left), signature.real(pad.value)),
        *(str(pad.mode == mode) for mode in ("reflect", "replicate", "circular")),
        str(tiling.has_time_in_rows),
    ]
    body.append(f"tiles.pad({', '.join(arguments)})")
    text = signature.module("fused_pad", ["from snakefuse.backends.triton.device import tiles"], body)
    return AudioPlan(text, tiling.grid, signature.values, [Buffer(y)])
