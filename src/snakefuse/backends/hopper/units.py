"""Which residual units it takes: see cuda/units.py for what one is, and kernels/unit.cuh for how it runs here."""

from dataclasses import replace

from snakefuse.backends.contraction import HALVES, conv_of, lower
from snakefuse.backends.cuda.programs import Reader
from snakefuse.backends.hopper import plan
from snakefuse.backends.hopper.variant import variant_of
from snakefuse.ir.problem import Problem, TensorInfo

# Taps times channels. Up to here, tensor cores multiply the zeros between groups sooner than a kernel of its own would
# write the first result and read it back.
_MAX_GROUPED_DEPTH = 1024


def is_worth_fusing(problem: Problem) -> bool:
    """Whether one kernel beats two. The answer holds at every length and batch size that the kernel can count."""
    work = lower(ungrouped(problem))
    if problem.weights[1].shape[2] > 1 or work.x.dtype not in HALVES or plan.obstacle(work):
        return False
    if conv_of(problem).spec.groups > 1 and work.taps * work.channels > _MAX_GROUPED_DEPTH:
        return False
    variant = variant_of(work, weight_is_snapshot=True)
    prologue, epilogue = variant.prologue, variant.epilogue
    return (
        variant.gather is None
        and work.phases == 1
        and all(access.reader is Reader.COLUMN_VALUE for access in prologue.operands)
        and prologue.is_unrolled
        and epilogue.is_unrolled
        and bool(plan.candidates(variant, plan.layer_of(work, variant)))
    )


def ungrouped(problem: Problem) -> Problem:
    """The problem that the kernel itself is given: see packing.UnitPacker."""
    unit, (grouped, square), channels = conv_of(problem), problem.weights, problem.x.shape[1]
    columns, _, taps = grouped.shape
    dense = TensorInfo((columns, channels, taps), (channels * taps, taps, 1), grouped.dtype)
    return problem._replace(operation=replace(unit, spec=unit.spec._replace(groups=1)), weights=(dense, square))
