"""Which chains the kernel takes, a problem's plan, and that bound to compiled code."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from snakefuse.backends.contraction import HALVES
from snakefuse.backends.cuda.driver import Grid
from snakefuse.backends.cuda.gpu import Gpu
from snakefuse.backends.cuda.launch import Plan, PlannedKernel
from snakefuse.backends.cuda.packing import settled
from snakefuse.backends.cuda.programs import Reader
from snakefuse.backends.cuda.strips import with_sums
from snakefuse.backends.hopper.chain import tiles
from snakefuse.backends.hopper.chain.operator import Chain
from snakefuse.backends.hopper.chain.source import chain_source, layers_of, variant_of
from snakefuse.ir.problem import Problem

_MAX_COLUMN_VALUES = 6  # of one program: a thread keeps them for eight channels


def obstacle(op: Chain, problem: Problem) -> str | None:
    """Why the kernel cannot do this work, or should not. The answer holds at every length that it can count."""
    (batch, channels, rows), spec = problem.shape, op.spec
    if problem.weights[0].dtype not in HALVES:
        return f"it takes float16 and bfloat16, got {problem.weights[0].dtype}"
    if spec.transposed or spec.stride > 1 or problem.x.shape[1] != channels or problem.x.shape[2] == 1:
        return "a chain's convolutions keep the rate and the width of a signal"
    if spec.groups > 1 and not (op.second and 32 % (channels // spec.groups) == 0):
        return "a group must lie within 32 channels, and a second convolution follow"
    variant = variant_of(op, problem)
    inner, programs = (variant.activation, variant.between), (variant.activation, variant.between, variant.epilogue)
    if variant.x.reader is not Reader.ALIGNED or any(each.operand_registers for each in inner):
        return "a chain reads aligned rows, and its activations no other signal"
    signals = (each for each in (problem.x, *problem.operands, *problem.outputs) if min(each.shape[1:]) > 1)
    if any(each.strides[2] != channels for each in signals):
        return "a chain's signals are no slices of wider ones"
    if any(not each.is_unrolled or len(each.column_values) > _MAX_COLUMN_VALUES for each in programs):
        return "its programs are too long"
    if any(each.is_sum for each in (*op.prologue.outputs, *op.epilogue.outputs)) or len(op.prologue.outputs) > 1:
        return "its programs have sums, or its activation several results"
    if op.measured is not None and problem.outputs[op.measured].dtype != torch.float32:
        return "it takes the moments only of what is stored unrounded"
    if batch * (rows + 1024 * spec.dilation) >= 2**30:
        return "it counts samples only up to 2³⁰"
    return None if tiles.is_worthwhile(layers_of(op, problem, variant)) else "separate kernels are faster here"


def plan_chain(op: Chain, problem: Problem, processors: int) -> Plan:
    (batch, channels, rows), variant = problem.shape, variant_of(op, problem)
    layers = layers_of(op, problem, variant)
    tile = tiles.pick(layers, batch, rows - problem.spare_rows, processors)
    row_tiles = tile.count(rows)
    grid = Grid(min(batch * row_tiles, processors), 128 * tile.warpgroups, tile.shared_bytes)
    numbers = [  # Params in kernels/chain_tile.cuh
        *(channels, tile.rows, tile.phases),
        *(layers.taps[0], op.spec.dilation // tile.phases, op.spec.left),
        *((layers.taps[1], op.second.dilation, op.second.left) if op.second else (1, 0, 0)),
        *(batch, rows, problem.x.shape[2], tile.warpgroups),
        *(layers.stages, tile.ring_stages, tiles.head_start(layers, tile)),
        *(tile.buffers_offset, tile.band_bytes, tile.column_values_offset),
    ]
    ladder = dict.fromkeys(each.form for each in tiles.ladder(layers, processors))
    plan = Plan(
        [(chain_source(variant, layers, *tile.form), grid)],
        numbers,
        [*op.prologue.constants, *op.between.constants, *op.epilogue.constants],
        spare_sources=[chain_source(variant, layers, *form) for form in ladder],
        is_reversible=True,
        tiling=f"{tile.warpgroups} warpgroups of {64 * tile.blocks} rows, {batch * row_tiles} tiles",
    )
    return plan if op.measured is None else with_sums(plan, problem, row_tiles, [True, True], are_moments=True)


class ChainKernel(PlannedKernel):
    weight_format = "chain.cu"

    def __init__(self, op: Chain, problem: Problem, gpu: Gpu) -> None:
        plan = plan_chain(op, problem, gpu.chip.processors)
        super().__init__(problem._replace(weights=problem.weights[:1]), plan, gpu)

    def pack(self, weights: Sequence[Tensor]) -> Tensor:
        return settled(torch.cat([_slabs(each).flatten() for each in weights]))


def _slabs(weight: Tensor) -> Tensor:
    """As [tap][band of channels][column][channel in the band], swizzled and permuted as pack.cu has a chunk."""
    columns, channels, taps = weight.shape
    if channels < columns:  # a column's group goes to its place in the column's own band, among zeros
        is_own = torch.arange(columns)[:, None] % 32 // channels == torch.arange(32) // channels
        weight = torch.where(is_own[..., None].to(weight.device), weight.repeat(1, 32 // channels, 1), 0)
    weight = F.pad(weight, (0, 0, 0, -weight.shape[1] % 32, 0, -columns % 32))
    # A column is (band, lane of a quad, pair, element), and a channel (band, octet, element)
    ordered = weight.view(len(weight) // 32, 4, 4, 2, -1, 4, 8, taps).permute(1, 5, 7, 4, 0, 2, 3, 6)
    lanes = torch.arange(4, device=weight.device)
    return ordered[lanes[:, None], lanes[:, None] ^ lanes].permute(2, 3, 4, 5, 0, 6, 1, 7)
