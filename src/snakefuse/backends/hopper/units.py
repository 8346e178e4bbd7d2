"""Which residual units run as one kernel. cuda/unit.cuh is how."""

from snakefuse.backends.contraction import HALVES, lower
from snakefuse.backends.hopper import plan
from snakefuse.backends.hopper.variant import Reader, variant_of
from snakefuse.backends.protocol import Problem, TensorInfo

# Taps times channels. Up to here, tensor cores multiply the zeros between groups sooner than a kernel of its own would
# write the first result and read it back.
_MAX_GROUPED_DEPTH = 1024


def is_worth_fusing(problem: Problem) -> bool:
    work = lower(ungrouped(problem))
    if work.x.dtype not in HALVES or plan.obstacle(work):
        return False
    if problem.operation.spec.groups > 1 and work.taps * work.channels > _MAX_GROUPED_DEPTH:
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
    operation, (columns, _, taps), channels = problem.operation, problem.weight.shape, problem.x.shape[1]
    weight = TensorInfo((columns, channels, taps), (channels * taps, taps, 1), problem.weight.dtype)
    return problem._replace(operation=operation._replace(spec=operation.spec._replace(groups=1)), weight=weight)
