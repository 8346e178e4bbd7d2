"""Moments: one launch for those of each tile, and one that merges them."""

from snakefuse.backends.triton.audio.plan import AudioPlan, Buffer, needs_64_bits
from snakefuse.backends.triton.audio.tiling import Tiling
from snakefuse.backends.triton.blocks import Target
from snakefuse.backends.triton.source import Signature, as_tuple
from snakefuse.geometry import ceil_div
from snakefuse.ir.ops.moments import Moments
from snakefuse.ir.problem import Problem, TensorInfo

_IMPORTS = ["from snakefuse.backends.triton.device import moments, tiles"]
_PARTIALS = ("centres", "residues", "scatters")
_TILE_ELEMENTS = 8192
_MERGED_SHARES, _MERGED_COLUMNS = 1024, 4  # at a time, by one block


def plan_moments(operation: Moments, problem: Problem, target: Target) -> AudioPlan:
    x, tiling = problem.x, _tiling(problem)
    batch, channels, _ = x.shape
    partials = TensorInfo((tiling.time_blocks, batch, channels), (batch * channels, channels, 1), x.dtype)
    signature = Signature(needs_64_bits([x, partials]))
    body = tiling.locate(signature)
    x_view = tiling.view("x", 0, signature)
    signature.tensor("counts")  # the operand, which says what the lengths do
    strides = ", ".join(signature.integer(each, _multiple(channels)) for each in (channels, batch * channels))
    views = as_tuple(f"View({signature.tensor(name)}, {strides}, 1)" for name in _PARTIALS)
    lengths, _ = signature.lengths(is_ragged=True)
    body.append(f"moments.of_tile({x_view}, {views}, at, row_block, {lengths}, {tiling.height})")
    text = signature.module("fused_moments", _IMPORTS, body)
    return AudioPlan(text, tiling.grid, signature.values, [Buffer(partials, 0)] * len(_PARTIALS))


def plan_merging(problem: Problem) -> AudioPlan:
    """Its entry point takes `plan_moments`' buffers, the outputs and the lengths."""
    signature, (batch, channels, _) = Signature(is_wide=False), problem.x.shape
    arguments = [
        *map(signature.tensor, (*_PARTIALS, "total", "scatter", "lengths")),
        *(signature.integer(each, _multiple(channels)) for each in (channels, batch * channels)),
        *map(str, (_tiling(problem).height, _MERGED_SHARES, _MERGED_COLUMNS)),
    ]
    text = signature.module("fused_merge", _IMPORTS, [f"moments.merge({', '.join(arguments)})"])
    return AudioPlan(text, batch * ceil_div(channels, _MERGED_COLUMNS), signature.values, [], warps=8)


def _tiling(problem: Problem) -> Tiling:
    return Tiling(problem.x.shape, [problem.x], _TILE_ELEMENTS, keeps_time=True, is_ragged=True)


def _multiple(channels: int) -> int:
    return 1 if channels % 8 else 8
