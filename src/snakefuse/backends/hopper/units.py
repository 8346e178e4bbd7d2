"""The residual unit, which this back end claims: a convolution whose result goes only to one of one tap.

With the pair as one kernel, that result is never stored. At a narrow stage that is a third of the traffic.
cuda/unit.cuh is how.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from snakefuse.backends.contraction import HALVES, conv_of, lower
from snakefuse.backends.hopper import plan
from snakefuse.backends.hopper.variant import Reader, variant_of
from snakefuse.geometry import ConvSpec
from snakefuse.ir.graph import Node
from snakefuse.ir.ops.conv import Conv
from snakefuse.ir.problem import Problem, TensorInfo
from snakefuse.passes.claims import Claim

# Taps times channels. Up to here, tensor cores multiply the zeros between groups sooner than a kernel of its own would
# write the first result and read it back.
_MAX_GROUPED_DEPTH = 1024


@dataclass(frozen=True)
class ResidualUnit(Conv):
    """The first convolution, then `prologue`, then the second, its bias and `epilogue`. Both weights follow x."""

    weight_count = 2

    def compose(self, x: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        (wide, narrow, *rest), split = operands, self.prologue.operand_count
        (between,) = Conv(self.name, self.spec, epilogue=self.prologue).compose(x, [wide, *rest[:split]])
        return Conv(self.name, epilogue=self.epilogue, has_bias=self.has_bias).compose(between, [narrow, *rest[split:]])


def claim_unit(second: Node) -> Claim | None:
    if type(narrow := second.op) is not Conv or type(wide := second.inputs[0].op) is not Conv:
        return None
    between, square, *after = second.inputs
    x, weight, *before = between.inputs
    is_unit = (
        len(between.node.types) == 1
        and not wide.spec.transposed
        and narrow.spec._replace(right=0) == ConvSpec()
        and square.type.shape == (between.channels, between.channels, 1)
        and x.type.dtype == between.type.dtype
        and between.type.is_timed
        and second.length == between.length
    )
    if not is_unit:
        return None
    activation = wide.epilogue.after_bias() if wide.has_bias else wide.epilogue
    unit = ResidualUnit(wide.name, wide.spec, activation, narrow.epilogue, narrow.has_bias, extra_rows=wide.extra_rows)
    return Claim([between.node, second], unit, [x, weight, square, *before, *after])


def is_worth_fusing(problem: Problem) -> bool:
    """Whether one kernel beats two. The answer holds at every length and batch size that the kernel can count."""
    work = lower(ungrouped(problem))
    if work.x.dtype not in HALVES or plan.obstacle(work):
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
